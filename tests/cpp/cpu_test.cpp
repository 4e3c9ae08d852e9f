#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "ir/text.h"
#include "sdk/installation.h"
#include "sdk/schemas/plan.capnp.h"
#include "sdk/wire.h"
#include "tests/cpp/compiled.h"
#include "tests/cpp/failure.h"

namespace sol::ir {
namespace {

constexpr double kTolerance = 2e-5;

// Small blocks, so that small graphs take every path: several passes, several blocks, narrow tiles.
const std::vector<std::string>& schedules() {
  static const std::vector<std::string> all{"", "rows=4 vectors=3 depth=5 block=1 share=1",
                                            "rows=5 vectors=2 depth=16 block=2 share=1000"};
  return all;
}

void expectAgreement(const Graph& graph, const Build& build, const std::vector<std::vector<int64_t>>& sizes) {
  const client::Executable executable(compileForCpu(graph, build));
  for (size_t i = 0; i < sizes.size(); ++i) {
    const std::vector<Tensor> inputs = randomInputs(graph, sizes[i], i);
    const Outputs wanted = interpret(graph, inputs, sizes[i]);
    ASSERT_TRUE(wanted.has_value());
    for (const bool fenceAtEnd : {true, false}) {
      ASSERT_EQ(difference(runCompiled(executable, graph, inputs, fenceAtEnd), wanted, kTolerance), "")
          << fmt::format("sizes {}, schedule \"{}\"\n", fmt::join(sizes[i], " "), build.schedule) << toText(graph);
    }
  }
}

unsigned setting(const char* name, unsigned fallback) {
  return environment(name).empty() ? fallback : std::stoul(environment(name));
}

class Cpu : public testing::TestWithParam<std::string> {};

TEST_P(Cpu, RandomGraphsMatchTheInterpreter) {
  const unsigned first = setting("SOL_TEST_SEED", 0);
  for (unsigned seed = first; seed < first + setting("SOL_TEST_GRAPHS", 150) && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    expectAgreement(randomGraph(seed), {GetParam(), 1 + seed % 4, schedules()[seed % 3]}, {{1, 1}, {3, 9}, {17, 2}});
  }
}

// Large enough to be divided among threads.
TEST_P(Cpu, ThreadsAndSchedulesAgree) {
  const Graph graph = fromText(R"(
%0 = input : f32[#0, 20, 19, 17]
%1 = parameter : f32[26, 10, 3, 3]
%2 = conv %0 %1 [1, 1, 1, 1, 1, 1, 2] : f32[#0, 26, 19, 17]
%3 = tanh %2 : f32[#0, 26, 19, 17]
%4 = pool_max %3 [2, 2, 1, 1, 1, 1, 3, 3] : f32[#0, 26, 10, 9]
%5 = reshape %4 : f32[#0, 2340]
%6 = parameter : f32[2340, 131] order [1, 0]
%7 = matmul %5 %6 : f32[#0, 131]
%8 = constant 0.1 : f32[]
%9 = constant 0 : f32[#0, 26, 19, 19]
%10 = attention %3 %3 %3 %8 %9 : f32[#0, 26, 19, 17]
%11 = normalize %10 %8 [1] : f32[#0, 26, 19, 17]
output %7
output %11
)");
  for (unsigned i = 0; i < schedules().size(); ++i)
    expectAgreement(graph, {GetParam(), 7 - 2 * i, schedules()[i]}, {{1}, {5}});
}

TEST_P(Cpu, EmptyTensors) {
  expectAgreement(fromText(R"(
%0 = input : f32[#0, 0]
%1 = input : f32[0, 5]
%2 = matmul %0 %1 : f32[#0, 5]
%3 = reduce_sum %0 [1] : f32[#0, 1]
%4 = concat %0 %2 [1] : f32[#0, 5]
%5 = slice %2 [1, 0, 1, 1] : f32[#0 - 1, 5]
%6 = softmax %5 [0] : f32[#0 - 1, 5]
%7 = parameter : f32[5, 7]
%8 = matmul %6 %7 : f32[#0 - 1, 7]
output %3
output %4
output %8
output %1
)"),
                  {GetParam()}, {{1}, {6}});
}

TEST_P(Cpu, MathIsAccurateEverywhere) {
  Tensor x{{}, {{0, 0.0}, {0, -0.0}, {0, HUGE_VAL}, {0, -HUGE_VAL}, {0, NAN}}};
  for (int i = -149 * 64; i < 128 * 64; ++i) {
    for (const double sign : {1, -1}) x.elements.push_back(Scalar::ofReal(DType::F32, sign * std::exp2(i / 64.0)));
  }
  for (int i = -110000; i < 90000; i += 7) x.elements.push_back(Scalar::ofReal(DType::F32, i / 1000.0));
  x.shape = {std::ssize(x.elements)};
  for (const char* name : {"exp", "log", "tanh", "erf"}) {
    const Graph graph = fromText(fmt::format("%0 = input : f32[#0] %1 = {} %0 : f32[#0] output %1", name));
    const auto got = runCompiled(client::Executable(compileForCpu(graph, {GetParam()})), graph, {&x, 1});
    const auto wanted = interpret(graph, {&x, 1}, x.shape);
    if (!got || !wanted) FAIL() << name << " has no result";
    for (size_t i = 0; i < x.elements.size(); ++i) {
      const double a = got->front().elements[i].real;
      const double b = wanted->front().elements[i].real;
      const bool close = std::isfinite(b) && std::fabs(a - b) <= 5e-7 * std::fabs(b) + 0x1p-149;
      ASSERT_TRUE(a == b || close || (std::isnan(a) && std::isnan(b)))
          << name << "(" << x.elements[i].real << ") is " << a << ", not " << b;
    }
  }
}

TEST_P(Cpu, LongSumsStayAccurate) {
  const Graph graph = fromText("%0 = input : f32[#0] %1 = reduce_sum %0 [0] : f32[1] output %1");
  const Tensor x{{1000003}, std::vector(1000003, Scalar::ofReal(DType::F32, 0.1))};
  const client::Executable executable(compileForCpu(graph, {GetParam()}));
  EXPECT_EQ(difference(runCompiled(executable, graph, {&x, 1}), interpret(graph, {&x, 1}, x.shape), kTolerance), "");
}

INSTANTIATE_TEST_SUITE_P(Host, Cpu, testing::ValuesIn(hostArchitectures()), [](const auto& info) {
  std::string name = info.param;
  std::ranges::replace(name, '-', '_');
  return name;
});

// The linker refuses an undefined symbol, so this also shows that no kernel calls into a library.
TEST(CpuTargets, EveryArchitectureCompilesAndLinks) {
  for (const char* architecture : {"avx512", "avx2", "neon"}) {
    for (unsigned seed = 0; seed < 25; ++seed) {
      const Decoded<wire::Executable> executable(compileForCpu(randomGraph(seed), {architecture}));
      ASSERT_TRUE(viewOf(executable->getImage()).starts_with("\177ELF")) << architecture << " seed " << seed;
    }
  }
}

TEST(CpuTargets, BadRequestsAreNamed) {
  const Graph graph = fromText("%0 = input : f32[4, 4] %1 = matmul %0 %0 : f32[4, 4] output %1");
  EXPECT_EQ(failureOf([&] { compileForCpu(graph, {"z80"}); }), "the CPU plugin knows no architecture \"z80\"");
  EXPECT_EQ(failureOf([&] { compileForCpu(graph, {"avx2", 1, "rows=0"}); }),
            "the schedule \"rows=0\" needs rows= from 1 to 16");
}

TEST(Executor, RefusesCallsThatThePlanDoesNotHoldFor) {
  const Graph graph = fromText(
      "%0 = input : f32[#0, 2] %1 = input : bool[] %2 = neg %0 : f32[#0, 2] "
      "assume 4 - #0 check %1 output %2");
  const client::Executable executable(compileForCpu(graph, {hostArchitectures().front()}));
  const auto runs = [&](int64_t rows, int64_t columns, int64_t flag) {
    const std::vector<Tensor> inputs{{{rows, columns}, std::vector<Scalar>(rows * columns)}, {{}, {{flag}}}};
    return runCompiled(executable, graph, inputs).has_value();
  };
  EXPECT_TRUE(runs(4, 2, 1));
  EXPECT_FALSE(runs(4, 2, 0));
  EXPECT_FALSE(runs(5, 2, 1));
  EXPECT_FALSE(runs(0, 2, 1));
  EXPECT_FALSE(runs(4, 3, 1));
}

}  // namespace
}  // namespace sol::ir
