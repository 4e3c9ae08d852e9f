// The channels-last GEMM's ways of reading and packing a matmul's operands.
#include <algorithm>
#include <cmath>
#include <random>

#include "ir/core/text.h"
#include "tests/unit/devices/cpu_suite.h"

namespace sol::ir {
namespace {

constexpr std::array kOrders{"[0, 1]", "[1, 0]"};

struct Matmul {
  std::string m = "#0";
  std::string k = "#1";
  std::string n = "#2";
  std::string orderOfA = kOrders[0];
  std::string orderOfB = kOrders[0];
  bool narrow = true;  // Whether the operands are bfloat16.

  // The last input makes each symbol the size of a dimension.
  Graph graph() const {
    return fromText(
        fmt::format("%0 = input : {5}[{0}, {1}] order {3} %1 = parameter : {5}[{1}, {2}] order {4} "
                    "%2 = input : u8[#0, #1, #2, 0] %3 = cast %0 : f32[{0}, {1}] %4 = cast %1 : f32[{1}, {2}] "
                    "%5 = matmul %3 %4 : f32[{0}, {2}] output %5",
                    m, k, n, orderOfA, orderOfB, narrow ? "bf16" : "f32"));
  }
};

Build withPairs(const std::string& architecture, unsigned threads, const std::string& schedule) {
  return {.architecture = architecture,
          .threads = threads,
          .schedule = schedule,
          .pairs = architecture != "avx512" || hostHasPairs()};
}

// Their sums are exact in any order.
std::vector<Tensor> smallIntegers(const Graph& graph, const std::vector<int64_t>& sizes) {
  std::vector<Tensor> inputs = randomInputs(graph, sizes, 0);
  std::mt19937 random(graph.size());
  for (Tensor& tensor : inputs) {
    for (Scalar& element : tensor.elements) element.real = static_cast<double>(random() % 9) - 4;
  }
  return inputs;
}

void expectSums(const Graph& graph, const Build& build, const std::vector<std::vector<int64_t>>& allSizes) {
  SCOPED_TRACE(build.schedule);
  const client::Executable executable(compileForCpu(graph, build));
  for (const auto& sizes : allSizes) expectAgreement(executable, graph, smallIntegers(graph, sizes), sizes);
}

TEST_P(CpuLanes, PairsInEveryLayoutWithVariableSizes) {
  for (unsigned i = 0; i < 4; ++i) {
    const Graph graph = Matmul{.orderOfA = kOrders[i / 2], .orderOfB = kOrders[i % 2]}.graph();
    expectSums(graph, withPairs(GetParam(), 1 + i, schedules()[i % 3]),
               {{1, 1, 1}, {4, 1, 1}, {19, 2, 33}, {9, 33, 210}, {37, 64, 17}, {6, 131, 5}});
  }
}

TEST_P(CpuLanes, PairsInEveryLayoutWithAFixedK) {
  for (unsigned i = 0; i < 8; ++i) {
    const Matmul matmul{.k = std::array{"1", "64", "37", "70"}[(i + i / 4) % 4],
                        .n = i < 4 ? "208" : "21",
                        .orderOfA = kOrders[i / 2 % 2],
                        .orderOfB = kOrders[i % 2]};
    Build build = withPairs(GetParam(), 2, schedules()[i % 3]);
    if (i % 3 == 2) build.options.frozen = {1};
    expectSums(matmul.graph(), build, {{4, 1, 1}, {27, 1, 1}});
  }
}

TEST_P(CpuLanes, PairsOfEmptyOperands) {
  for (const char* order : kOrders) {
    for (const Matmul& matmul : {Matmul{.m = "0", .orderOfA = order}, Matmul{.k = "0", .orderOfA = order},
                                 Matmul{.n = "0", .orderOfA = order}})
      expectSums(matmul.graph(), withPairs(GetParam(), 2, ""), {{5, 3, 3}});
  }
}

// A task keeps only its first blocks of a packed A, and packs the others again for each cache block of B.
TEST_P(CpuLanes, APackedAWithMoreBlocksThanATaskKeeps) {
  for (const auto& [order, narrow] : {std::pair(0, true), std::pair(1, true), std::pair(1, false)}) {
    const int64_t words = narrow ? 2 : 1;
    expectSums(Matmul{.orderOfA = kOrders[order], .narrow = narrow}.graph(),
               withPairs(GetParam(), 1, "rows=4 vectors=1 depth=512 block=512 share=1"),
               {{5, 4096 * words, 66}, {5, 4097 * words + 1, 66}});
  }
  expectSums(Matmul{.k = "8403"}.graph(), withPairs(GetParam(), 1, "rows=4 vectors=1 depth=512 block=512 share=1"),
             {{5, 1, 131}});
}

// The zero that completes the last pair must meet neither an infinity nor whatever follows the row in memory.
TEST_P(CpuLanes, HalfAPairSpreadsNoInfinityAndNoNaN) {
  for (unsigned i = 0; i < 4; ++i) {
    const Graph graph = fromText(
        fmt::format("%0 = input : bf16[6, 6] order {} %1 = parameter : bf16[6, 16] order {} %2 = slice %0 [0, 0, 1, 1] "
                    ": bf16[6, 5] "
                    "%3 = slice %1 [0, 0, 1, 1] : bf16[5, 16] %4 = cast %2 : f32[6, 5] %5 = cast %3 : f32[5, 16] "
                    "%6 = matmul %4 %5 : f32[6, 16] output %6",
                    kOrders[i / 2], kOrders[i % 2]));
    const client::Executable executable(compileForCpu(graph, withPairs(GetParam(), 1, "")));
    for (const double special : {HUGE_VAL, std::nan("")}) {
      for (const size_t channel : {3, 4, 5}) {
        std::vector<Tensor> inputs = smallIntegers(graph, {});
        inputs[0].elements[6 + channel].real = inputs[1].elements[channel * 16 + 2].real = special;
        expectAgreement(executable, graph, inputs, {});
      }
    }
  }
}

TEST_P(Cpu, WeightsThatLieAlongN) {
  for (unsigned i = 0; i < schedules().size(); ++i) {
    const Matmul matmul{.n = i == 1 ? "80" : "272", .orderOfA = kOrders[i / 2], .narrow = false};
    expectSums(matmul.graph(), {GetParam(), 1 + i, schedules()[i]}, {{4, 1, 1}, {21, 19, 1}, {9, 300, 1}});
  }
}

// The counts of rows go to the GEMV, to the skinny GEMM and to the tiles.
TEST_P(CpuLanes, AFewRowsWithLargeWeightsThatLieAlongN) {
  expectSums(Matmul{.k = "48", .n = "1632", .narrow = false}.graph(), {GetParam(), 1},
             {{3, 1, 1}, {4, 1, 1}, {64, 1, 1}, {65, 1, 1}});
  expectSums(Matmul{.k = "3088", .n = "416", .orderOfA = kOrders[1], .narrow = false}.graph(), {GetParam(), 3},
             {{5, 1, 1}});
}

TEST_P(CpuLanes, AFewRowsSpreadNoInfinityAndNoNaN) {
  const Graph graph = Matmul{.k = "256", .n = "256", .narrow = false}.graph();
  std::vector<Tensor> inputs = smallIntegers(graph, {5, 1, 1});
  inputs[0].elements[300].real = HUGE_VAL;
  inputs[1].elements[777].real = std::nan("");
  expectAgreement(client::Executable(compileForCpu(graph, {GetParam()})), graph, inputs, {5, 1, 1});
}

TEST(CpuMatmuls, RowsOfWholeCacheLinesAreNotCopied) {
  const auto usesScratch = [](const char* n) {
    const Graph graph = Matmul{.m = "8", .k = "64", .n = n, .narrow = false}.graph();
    return sourcesOf(graph, {"avx512", 1, "rows=8 vectors=3 depth=1024 block=64 share=1"}).back().find("scratch") !=
           std::string::npos;
  };
  EXPECT_FALSE(usesScratch("288"));
  EXPECT_TRUE(usesScratch("289"));
}

TEST(CpuMatmuls, PairsUseTheirInstructionInEveryLayout) {
  for (unsigned i = 0; i < 8; ++i) {
    const Graph graph =
        Matmul{.k = i < 4 ? "#1" : "37", .orderOfA = kOrders[i / 2 % 2], .orderOfB = kOrders[i % 2]}.graph();
    EXPECT_NE(sourcesOf(graph, {.architecture = "avx512", .pairs = true}).back().find("= dot "), std::string::npos)
        << i;
  }
}

TEST(CpuMatmuls, BothGradientsOfA16BitLayerHave16BitOperands) {
  const Graph graph = fromText(
      "%0 = input : bf16[#0, 24] differentiable %1 = parameter : bf16[24, 37] differentiable "
      "%2 = cast %0 : f32[#0, 24] %3 = cast %1 : f32[24, 37] %4 = matmul %2 %3 : f32[#0, 37] "
      "%5 = cast %4 : bf16[#0, 37] %6 = cast %5 : f32[#0, 37] %7 = exp %6 : f32[#0, 37] output %7 differentiable");
  for (const bool pairs : {false, true}) {
    const Graph derivative = differentiate(graph, {.pairsBFloat = pairs}).graph;
    const auto isPaired = [&](NodeId id) {
      const auto isNarrow = [&](NodeId operand) { return holdsBFloat(derivative, operand); };
      return derivative[id].op == Op::Matmul && std::ranges::all_of(derivative[id].operands, isNarrow);
    };
    EXPECT_EQ(std::ranges::count_if(axesBetween(0, derivative.size()), isPaired), pairs ? 3 : 1);
  }
}

TEST(CpuMatmuls, SplitKTakesOnlyLongSumsWithFewResults) {
  const auto split = [](const char* m, const char* k, const char* n) {
    return toText(removeDeadCode(splitK(Matmul{m, k, n, kOrders[1]}.graph())));
  };
  EXPECT_NE(split("96", "3136*#1", "384").find(": f32[16, 96, 384]"), std::string::npos);
  EXPECT_NE(split("8", "3076", "8").find(": f32[4, 8, 8]"), std::string::npos);
  for (const std::string& whole : {split("96", "512*#1", "384"), split("768", "8192", "768"), split("8", "30001", "8"),
                                   split("#0", "8192", "8"), split("0", "8192", "8")})
    EXPECT_EQ(whole.find("reduce_sum"), std::string::npos) << whole;
}

TEST_P(CpuLanes, SplitKKeepsTheSums) {
  for (const bool narrow : {false, true}) {
    const Graph graph = Matmul{"5", "772*#1", "19", kOrders[1], kOrders[0], narrow}.graph();
    const client::Executable executable(compileForCpu(removeDeadCode(splitK(graph)), withPairs(GetParam(), 3, "")));
    for (const int64_t batch : {1, 2})
      expectAgreement(executable, graph, smallIntegers(graph, {1, batch, 1}), {1, batch, 1});
  }
}

TEST_P(CpuLanes, NoScheduleChangesTheBitsOfPairs) {
  const std::vector<int64_t> sizes{9, 6301, 70};
  for (const char* order : kOrders) {
    const Graph graph = Matmul{.orderOfA = order}.graph();
    const std::vector<Tensor> inputs = randomInputs(graph, sizes, 0);
    const auto results = mapped(schedules(), [&](const std::string& schedule) {
      const client::Executable executable(compileForCpu(graph, withPairs(GetParam(), 2, schedule)));
      return runCompiled(executable, graph, inputs).value_or(std::vector<Tensor>(1)).front().elements;
    });
    EXPECT_EQ(std::ssize(results.front()), 9 * 70);
    EXPECT_EQ(std::ranges::count(results, results.front()), std::ssize(results));
  }
}

}  // namespace
}  // namespace sol::ir
