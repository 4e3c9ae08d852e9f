// Scans, sorts, scatters and recurrences.
#include <algorithm>
#include <cmath>

#include "ir/core/text.h"
#include "ir/library/arrays.h"
#include "tests/unit/devices/cpu_suite.h"

namespace sol::ir {
namespace {

constexpr auto kTried =
    std::to_array({DType::Bool, DType::I8, DType::U16, DType::I32, DType::U64, DType::F32, DType::F64});

TEST_P(CpuLanes, ScansMatchTheInterpreter) {
  for (const DType dtype : kTried) expectAgreement(scans(dtype), {GetParam(), 3}, {{1, 1}, {3, 37}, {90, 50}});
}

TEST_P(CpuLanes, RunningExtremesKeepNan) {
  Graph graph;
  const Value x = addInput(graph, DType::F32, matrix());
  addOutput(make(Op::ScanMax, {x}, {0}));
  addOutput(make(Op::ScanMin, {x}, {1}));
  expectIdentity(graph, {edgeMatrix(DType::F32, 19, 23)}, {19, 23});
}

TEST_P(CpuLanes, SortsMatchTheInterpreter) {
  for (const DType dtype : kTried) {
    const Graph graph = sorts(dtype);
    const client::Executable executable(compileForCpu(graph, {GetParam(), 3}));
    for (const std::vector<int64_t>& sizes : {std::vector<int64_t>{1, 1}, {2, 16}, {33, 7}, {3, 100}}) {
      expectAgreement(executable, graph, {edgeMatrix(dtype, sizes[0], sizes[1])}, sizes);
    }
  }
}

// Rows enough for several threads, against an order that owes nothing to the keys that the kernels sort by.
TEST_P(CpuLanes, SortsAreStableWithNanLargestAndZerosEqual) {
  constexpr int64_t kRows = 9;
  constexpr int64_t kLength = 1500;
  for (const DType dtype : {DType::F32, DType::F64}) {
    for (const bool descending : {false, true}) {
      Graph graph;
      addOutput(sortedPositions(addInput(graph, dtype, {kRows, kLength}), 1, descending, kLength));
      const Tensor x = edgeMatrix(dtype, kRows, kLength);
      Tensor wanted{x.shape, std::vector<Scalar>(x.elements.size())};
      for (int64_t start = 0; start < kRows * kLength; start += kLength) {
        const auto row = std::span(wanted.elements).subspan(start, kLength);
        for (int64_t i = 0; i < kLength; ++i) row[i] = {i};
        std::ranges::stable_sort(row, [&](Scalar i, Scalar j) {
          const double a = x.elements[start + (descending ? j : i).integer].real;
          const double b = x.elements[start + (descending ? i : j).integer].real;
          return !std::isnan(a) && (a < b || std::isnan(b));
        });
      }
      const client::Executable executable(compileForCpu(graph, {GetParam(), 4}));
      EXPECT_EQ(difference(runCompiled(executable, graph, {&x, 1}), std::vector{wanted}, 0), "");
    }
  }
}

TEST_P(CpuLanes, ScattersMatchTheInterpreter) {
  for (const DType dtype : kTried) expectAgreement(scatters(dtype), {GetParam(), 3}, {{1, 1}, {3, 37}, {40, 16}});
}

TEST_P(CpuLanes, ScattersOfUnusualShapes) {
  expectAgreement(fromText(R"(
%0 = input : bf16[#0]
%1 = input : bf16[]
%2 = input : i64[]
%3 = scatter_set %0 %1 %2 : bf16[#0]
%4 = input : f32[#0 - 1, 5] order [1, 0]
%5 = input : f32[#1]
%6 = slice %5 [1, 1] : f32[#1 - 1]
%7 = input : i64[#1 - 1]
%8 = scatter_sum %4 %6 %7 %7 : f32[#0 - 1, 5]
%9 = tanh %8 : f32[#0 - 1, 5]
%10 = scatter_max %9 %6 %7 %7 : f32[#0 - 1, 5]
output %3
output %10 order [1, 0]
output %10
)"),
                  {GetParam()}, {{1, 4}, {4, 1}, {21, 50}});
}

// The loop has temporaries of its own, reads one from outside, and has operands that are not row-major. It
// may have no rows.
TEST_P(CpuLanes, RecurrencesMatchTheInterpreter) {
  const Graph graph = fromText(R"(
%0 = input : f32[#1, 19] order [1, 0]
%1 = input : f32[#0 - 1, #1, 19] order [1, 0, 2]
%2 = parameter : f32[19, 19]
%3 = softmax %2 [0] : f32[19, 19]
%4 = scan %0 %1 %3 [#0 - 1, 1, 1, 0] {
  %0 = input : f32[#1, 19]
  %1 = input : f32[#1, 19]
  %2 = input : f32[19, 19]
  %3 = matmul %0 %2 : f32[#1, 19]
  %4 = softmax %3 [1] : f32[#1, 19]
  %5 = matmul %4 %2 : f32[#1, 19]
  %6 = matmul %5 %2 : f32[#1, 19]
  %7 = add %6 %1 : f32[#1, 19]
  output %7
  output %7
}
%5 = result %4 [1] : f32[#0 - 1, #1, 19]
%6 = reduce_sum %5 [0] : f32[1, #1, 19]
%7 = input : f32[#0]
output %5 order [2, 1, 0]
output %6
)");
  expectAgreement(graph, {GetParam()}, {{1, 2}, {2, 1}, {12, 7}});
}

TEST_P(CpuLanes, RecurrencesNest) {
  const Graph graph = fromText(R"(
%0 = constant 1 : i32[#1]
%1 = input : i32[#0, 3, #1]
%2 = scan %0 %1 [#0, 1, 1, 0] {
  %0 = input : i32[#1]
  %1 = input : i32[3, #1]
  %2 = neg %0 : i32[#1]
  %3 = scan %0 %1 %2 [3, 1, 1, 0] {
    %0 = input : i32[#1]
    %1 = input : i32[#1]
    %2 = input : i32[#1]
    %3 = scan_sum %0 [0] : i32[#1]
    %4 = scan_max %3 [0] : i32[#1]
    %5 = mul %4 %1 : i32[#1]
    %6 = xor %5 %2 : i32[#1]
    output %6
    output %6
  }
  %4 = result %3 [1] : i32[3, #1]
  %5 = reduce_sum %4 [0] : i32[1, #1]
  %6 = reshape %5 : i32[#1]
  output %6
  output %6
}
%3 = result %2 [1] : i32[#0, #1]
%4 = scan %0 %3 [#0, 1, 1, 0] {
  %0 = input : i32[#1]
  %1 = input : i32[#1]
  output %1
  output %1
}
%5 = result %4 [1] : i32[#0, #1]
output %5
)");
  expectAgreement(graph, {GetParam()}, {{1, 1}, {5, 21}});
}

TEST(CpuTargets, SerialKernelsCompileAndLink) {
  for (const char* architecture : {"avx512", "neon"}) {
    for (const DType dtype : {DType::I8, DType::F64}) {
      for (const Graph& graph : {scans(dtype), sorts(dtype), scatters(dtype)}) expectToLink(graph, architecture);
    }
  }
}

}  // namespace
}  // namespace sol::ir
