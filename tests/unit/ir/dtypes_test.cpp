// Exact arithmetic and conversions, in every dtype.
#include <cmath>

#include "ir/library/arrays.h"
#include "tests/unit/devices/cpu_suite.h"

namespace sol::ir {
namespace {

TEST(Scalar, IntegersAtTheirEdges) {
  const auto result = [](Op op, DType dtype, int64_t a, int64_t b) {
    return apply(op, dtype, dtype, std::array{Scalar{a}, Scalar{b}}).integer;
  };
  EXPECT_EQ(result(Op::Div, DType::I32, -7, 2), -3);
  EXPECT_EQ(result(Op::Rem, DType::I32, -7, 2), -1);
  EXPECT_EQ(result(Op::Div, DType::I32, 7, 0), 0);
  EXPECT_EQ(result(Op::Div, DType::I8, -128, -1), -128);
  EXPECT_EQ(result(Op::Rem, DType::I64, INT64_MIN, -1), 0);
  EXPECT_EQ(result(Op::Div, DType::U64, -1, 2), INT64_MAX);
  EXPECT_EQ(result(Op::ShiftLeft, DType::I8, 1, 7), -128);
  EXPECT_EQ(result(Op::ShiftLeft, DType::I8, 1, -1), 0);
  EXPECT_EQ(result(Op::ShiftRight, DType::I16, -5, 16), -1);
  EXPECT_EQ(result(Op::ShiftRight, DType::U64, -1, 63), 1);
}

TEST(Scalar, HalvesHaveTheirStandardBits) {
  const auto bits = [](DType dtype, double value) { return Scalar::ofReal(dtype, value).bits(dtype); };
  EXPECT_EQ(bits(DType::F16, -2), 0xc000);
  EXPECT_EQ(bits(DType::F16, 1 + 0x1p-11), 0x3c00);
  EXPECT_EQ(bits(DType::F16, 1 + 0x3p-11), 0x3c02);
  EXPECT_EQ(bits(DType::F16, 65519), 0x7bff);
  EXPECT_EQ(bits(DType::F16, 65520), 0x7c00);
  EXPECT_EQ(bits(DType::F16, 0x1p-24), 1);
  EXPECT_EQ(bits(DType::F16, -0x1p-25), 0x8000);
  EXPECT_EQ(bits(DType::F16, NAN), 0x7e00);
  EXPECT_EQ(bits(DType::BF16, 3.140625), 0x4049);
  EXPECT_EQ(bits(DType::BF16, 0x1p-133), 1);
  EXPECT_EQ(bits(DType::BF16, 0x1.ffp127), 0x7f80);
}

TEST_P(CpuLanes, ArithmeticIsExactAtTheEdges) {
  for (const DType dtype : allDTypes()) {
    const std::vector<Tensor> inputs = allPairs(edgeValues(dtype));
    if (computes(dtype)) expectIdentity(arithmetic(dtype), inputs, inputs[0].shape);
  }
}

TEST_P(CpuLanes, CastsBetweenAllDTypes) {
  for (const DType from : allDTypes()) {
    std::vector<Tensor> inputs;
    for (const DType to : allDTypes()) {
      for (Scalar& value : inputs.emplace_back(vectorTensor(edgeValues(from))).elements) {
        if (!converts(value, from, to)) value = {};
      }
    }
    expectIdentity(casts(from), inputs, inputs[0].shape);
  }
}

// Every 16-bit float, and the float32s at and beside each point halfway between two of them.
TEST_P(CpuLanes, HalvesWidenExactlyAndRoundToEven) {
  for (const DType half : {DType::F16, DType::BF16}) {
    std::vector<Scalar> patterns;
    std::vector<Scalar> singles;
    for (int bits = 0; bits <= UINT16_MAX; ++bits) {
      patterns.push_back({bits});
      const double value = Scalar::ofBits(half, bits).real;
      const double next = Scalar::ofBits(half, bits + 1).real;
      const double step = std::isinf(next) ? value - Scalar::ofBits(half, bits - 1).real : next - value;
      const auto tie = static_cast<float>(value + step / 2);
      for (const float x : {std::nextafter(tie, -HUGE_VALF), tie, std::nextafter(tie, HUGE_VALF)})
        singles.push_back({0, x});
    }
    Graph graph;
    addOutput(cast(bitcast(addInput(graph, DType::U16, {Size::symbol(0)}), half), DType::F32));
    addOutput(cast(addInput(graph, DType::F32, {Size::symbol(1)}), half));
    expectIdentity(graph, {vectorTensor(patterns), vectorTensor(singles)}, {std::ssize(patterns), std::ssize(singles)});
  }
}

TEST_P(CpuLanes, BitcastsKeepTheBits) {
  for (const DType from : allDTypes()) {
    if (from == DType::Bool) continue;
    Graph graph;
    const Value x = addInput(graph, from, {Size::symbol(0)});
    for (const DType to : allDTypes()) {
      if (to != DType::Bool && bytesOf(to) == bytesOf(from)) addOutput(bitcast(x, to));
    }
    const Tensor values = vectorTensor(edgeValues(from));
    expectIdentity(graph, {values}, values.shape);
  }
}

TEST_P(CpuLanes, EveryDTypeMoves) {
  for (const DType dtype : allDTypes()) {
    Graph graph;
    const Value x = addInput(graph, dtype, {Size::symbol(0), 37});
    const Value padded = padAxis(slice(x, 1, 0, 19, 2), 1, 2, 37, number(x, 1.5));
    const Value chosen = select(addInput(graph, DType::Bool, {37}), flip(x, 1), number(x, 3));
    addOutput(transpose(concat({padded, chosen}, 0), 0, 1));
    expectAgreement(graph, {GetParam()}, {{1}, {21}});
  }
}

// 64-bit lanes fill two registers, and the padding leaves nothing to read in one of them, in some rows or in all.
TEST_P(CpuLanes, PaddingOfWideElementsReadsNothing) {
  for (const DType dtype : {DType::I64, DType::F64}) {
    Graph graph;
    const Value filling = addInput(graph, dtype, {});
    for (int columns = 1; columns <= 8; ++columns) {
      const Value x = addInput(graph, dtype, {3, columns});
      for (const int before : {0, 8 - columns}) addOutput(make(Op::Pad, {x, filling}, {1, before}, {5, 8}));
    }
    expectAgreement(graph, {GetParam()}, {{}});
  }
}

TEST(CpuTargets, EveryDTypeCompilesAndLinks) {
  for (const DType dtype : allDTypes()) {
    for (const char* architecture : {"avx512", "neon"}) {
      expectToLink(casts(dtype), architecture);
      if (computes(dtype)) expectToLink(arithmetic(dtype), architecture);
    }
  }
}

}  // namespace
}  // namespace sol::ir
