#include <cmath>

#include "ir/core/text.h"
#include "tests/unit/devices/cpu_suite.h"
#include "tests/unit/failure.h"

namespace sol::ir {
namespace {

Graph linearLayer(DType stored, const Axes& order, const Axes& resultOrder = {0, 1}) {
  Graph graph;
  const Value x = addInput(graph, widened(stored), {Size::symbol(0), Size::symbol(1)});
  const Value weights{&graph, graph.addInput({stored, {Size::symbol(1), Size::symbol(2)}}, order, true)};
  graph.addOutput((make(Op::Matmul, {x, cast(weights, x.dtype())}) + addInput(graph, x.dtype(), {Size::symbol(2)})).id,
                  resultOrder);
  return graph;
}

TEST_P(Cpu, RandomGraphsMatchTheInterpreter) {
  const unsigned first = setting("SOL_TEST_SEED", 0);
  for (unsigned seed = first; seed < first + setting("SOL_TEST_GRAPHS", 150) && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    const Graph graph = randomGraph(seed);
    Build build{GetParam(), 1 + seed % 4, schedules()[seed % 3], {.layouts = static_cast<Layouts>(seed / 3 % 3)}};
    for (int i = 0; i < std::ssize(graph.inputs()) && seed % 2 == 1; ++i) {
      if ((i + seed / 2) % 3 != 0) build.options.frozen.insert(i);
    }
    expectAgreement(graph, build, {{1, 1}, {3, 9}, {17, 2}});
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
  for (unsigned i = 0; i < schedules().size(); ++i) {
    for (const Layouts layouts : {Layouts::Chosen, Layouts::Other})
      expectAgreement(graph, {GetParam(), 7 - 2 * i, schedules()[i], {.layouts = layouts}}, {{1}, {5}});
  }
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

// Up to three columns take a path of their own for each layout of the weights, and more take the tiles.
TEST_P(CpuLanes, ProductsWithFewColumns) {
  for (const DType dtype : {DType::F32, DType::F64, DType::BF16}) {
    for (const Axes& order : {Axes{0, 1}, Axes{1, 0}}) {
      expectAgreement(linearLayer(dtype, order), {GetParam(), 3},
                      {{1, 1, 1}, {2, 8, 16}, {3, 21, 37}, {4, 7, 5}, {1, 300, 531}});
    }
  }
}

// Weights that lie along long rows are copied, some strips at a time.
TEST_P(Cpu, ProductsWithCopiedWeights) {
  for (unsigned i = 0; i < schedules().size(); ++i) {
    for (const Axes& resultOrder : {Axes{0, 1}, Axes{1, 0}}) {
      expectAgreement(linearLayer(i == 1 ? DType::BF16 : DType::F32, {0, 1}, resultOrder),
                      {GetParam(), 1 + i, schedules()[i]}, {{5, 3, 7}, {19, 9, 531}, {66, 5, 97}, {4, 390, 101}});
    }
  }
}

// The last vector has one lane, which is narrower in memory than in its register.
TEST_P(CpuLanes, ANarrowStoreOfOneLane) {
  for (const DType dtype : {DType::BF16, DType::F16, DType::I16, DType::I8}) {
    Graph graph;
    const Value left = addInput(graph, DType::F32, {4, 3, 4});
    const Value right = transpose(addInput(graph, DType::F32, {4, 4, 1}), 0, 1);
    graph.addOutput(cast(make(Op::Matmul, {left, right}), dtype).id, {0, 2, 1});
    addOutput(cast(addInput(graph, DType::F32, {17}), dtype));
    std::vector<Tensor> inputs = randomInputs(graph, {}, 0);
    for (Tensor& input : inputs) {
      for (Scalar& element : input.elements) element.real = std::round(element.real * 4);
    }
    expectIdentity(graph, inputs, {});
  }
}

TEST_P(Cpu, LongSumsStayAccurate) {
  const Graph graph = fromText("%0 = input : f32[#0] %1 = reduce_sum %0 [0] : f32[1] output %1");
  const Tensor x{{1000003}, std::vector(1000003, Scalar::ofReal(DType::F32, 0.1))};
  const client::Executable executable(compileForCpu(graph, {GetParam()}));
  expectAgreement(executable, graph, {x}, x.shape);
}

TEST(CpuTargets, EveryArchitectureCompilesAndLinks) {
  for (const char* architecture : {"avx512", "avx2", "neon"}) {
    for (unsigned seed = 0; seed < 25; ++seed) expectToLink(randomGraph(seed), architecture);
    for (const DType dtype : {DType::F16, DType::F64}) expectToLink(linearLayer(dtype, {0, 1}), architecture);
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
