// What the GPU plugins share, and the conformance suite's own eyesight.
#include <gtest/gtest.h>

#include <random>

#include "client/execution/heap.h"
#include "conformance/edges.h"
#include "conformance/suite.h"
#include "ir/core/text.h"
#include "plugins/devices/gpu/kinds.h"
#include "plugins/devices/gpu/lowering/lowering.h"
#include "tests/unit/failure.h"

namespace sol {
namespace {

using conformance::Harness;

std::filesystem::path besideCpu(const char* file) { return std::filesystem::path(CPU_PLUGIN).parent_path() / file; }

std::string texturesIn(const char* text, int width, int height) {
  const ir::Plan plan =
      ir::lower(ir::fromText(text), {.fusionLimit = 8, .textureWidth = width, .textureHeight = height});
  std::vector<std::string> launches;
  for (const ir::Step& step : plan.steps) {
    std::string& kinds = launches.emplace_back();
    for (const int buffer : step.buffers)
      kinds += plan.buffers[buffer].texture < 0 ? '-' : static_cast<char>('0' + plan.buffers[buffer].texture);
  }
  return fmt::format("{}", fmt::join(launches, " "));
}

// Each word is a launch, with the texture that each of its buffers lies in.
TEST(Textures, ImagesGetThemWithinTheLimitsAndShareThem) {
  const char* pools = R"(
%0 = input : f32[2, 6, 5, 7]
%1 = pool_max %0 [1, 1, 1, 1, 1, 1, 3, 3] : f32[2, 6, 5, 7]
%2 = pool_sum %1 [1, 1, 1, 1, 1, 1, 3, 3] : f32[2, 6, 5, 7]
%3 = pool_max %2 [1, 1, 1, 1, 1, 1, 3, 3] : f32[2, 6, 5, 7]
output %3
)";
  EXPECT_EQ(texturesIn(pools, 14, 10), "-0 01 10 0-");
  EXPECT_EQ(texturesIn(pools, 28, 9), "-0 01 10 0-");
  EXPECT_EQ(texturesIn(pools, 27, 9), "-- -- --");
  EXPECT_EQ(texturesIn(pools, 100, 4), "-- -- --");
}

TEST(GpuSchedules, ThoseThatDoNotFitAreRefusedByName) {
  const ir::Kernel kernel = ir::fromText("%0 = input : f32[64, 64] %1 = matmul %0 %0 : f32[64, 64] output %1");
  const auto failure = [&](const std::string& changes) {
    const std::string usual = "down=8 across=8 rows=4 vectors=1 width=4 depth=16 buffers=2 unroll=1 team=1 ";
    return failureOf([&] { gpu::lowerKernel(kernel, {{256, 16384, 0, 4}}, usual + changes); });
  };
  EXPECT_EQ(failure("down=64"), "the device lacks workgroups of 512 threads");
  EXPECT_EQ(failure("buffers=1 depth=64"), "the device lacks 17408 bytes of shared memory");
  EXPECT_EQ(failure("width=8"), "the device lacks vectors of 8 f32");
  EXPECT_EQ(failure("rows=17"), "\"rows=17\" is not from 0 to 16");
  EXPECT_EQ(failure("speed=11"), "\"speed=11\" sets no knob");
  EXPECT_EQ(failure("winograd=1"), "Winograd's method does not suit the kernel");
}

// Subnormal numbers and the last digit count here, which the suite lets a device round its own way.
TEST(GpuSchedules, IntegersStandInForFloat64Exactly) {
  const Harness harness({.plugin = besideCpu("sol_device_vulkan.so"), .compilerOptions = "no-float64"});
  std::vector<ir::Scalar> values = ir::edgeValues(DType::F64);
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int i = 0; i < 60; ++i) {
    values.push_back(ir::Scalar::ofBits(DType::F64, random()));
    values.push_back(ir::Scalar::ofBits(DType::F64, (random() >> 8U) + (uint64_t{0x3f} << 56U)));
  }
  ir::Graph graph;
  const ir::Value a = ir::addInput(graph, DType::F64, {ir::Size::symbol(0)});
  const ir::Value b = ir::addInput(graph, DType::F64, {ir::Size::symbol(0)});
  const ir::Value narrowed = bitcast(cast(a / b, DType::F32), DType::I32);
  for (const ir::Value x : {a + b, a - b, a * b, a / b, make(ir::Op::Sqrt, {a}), make(ir::Op::Floor, {a * b}),
                            less(a, b), select(equal(a / b, a / b), narrowed, 0)}) {
    ir::addOutput(x);
  }
  const std::vector<ir::Tensor> inputs = ir::allPairs(values);
  const conformance::Built built = harness.build(graph, {}, 0);
  EXPECT_EQ(difference(harness.run(built, harness.load(built), inputs, inputs[0].shape),
                       interpret(graph, inputs, inputs[0].shape), 0),
            "");
}

// The kernels are those of a graph that differs from the plan's.
TEST(Conformance, SeesAWrongResultAndAStrayWrite) {
  const Harness harness({.plugin = CPU_PLUGIN});
  const ir::Graph graph = ir::fromText("%0 = input : f32[5] %1 = neg %0 : f32[5] output %1");
  const std::vector<ir::Tensor> inputs = randomInputs(graph, {}, 0);
  const auto outcome = [&](const char* other) {
    const ir::Outputs got =
        harness.run(harness.build(graph, {}, 0), harness.load(harness.build(ir::fromText(other), {}, 0)), inputs, {});
    return difference(got, interpret(graph, inputs, {}), 1e-5);
  };
  EXPECT_EQ(outcome("%0 = input : f32[5] %1 = neg %0 : f32[5] output %1"), "");
  EXPECT_TRUE(outcome("%0 = input : f32[4] %1 = neg %0 : f32[4] output %1").starts_with("output 0 element 4 is"));
  EXPECT_EQ(failureOf([&] { outcome("%0 = input : f32[6] %1 = neg %0 : f32[6] output %1"); }),
            "a kernel has written past buffer 1");
}

TEST(Heap, PiecesNeverOverlapAndAllComeBack) {
  Queue queue(loadRuntime(besideCpu("sol_runtime_cpu.so")), 1);
  client::Heap heap(queue);
  const char* const first = heap.allocate(1).get();
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  std::map<std::shared_ptr<char>, size_t> held;
  for (int i = 0; i < 2000; ++i) {
    const size_t bytes = random() % 100000;
    const auto [piece, added] = held.emplace(heap.allocate(bytes), bytes);
    ASSERT_TRUE(added);
    ASSERT_TRUE(piece == held.begin() ||
                std::prev(piece)->first.get() + std::prev(piece)->second <= piece->first.get());
    ASSERT_TRUE(std::next(piece) == held.end() || piece->first.get() + bytes <= std::next(piece)->first.get());
    if (held.size() > 100) held.erase(std::next(held.begin(), static_cast<int64_t>(random() % held.size())));
  }
  held.clear();
  EXPECT_EQ(heap.allocate(64U << 20U).get(), first);
}

}  // namespace
}  // namespace sol
