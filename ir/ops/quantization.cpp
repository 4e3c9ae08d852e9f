// The operators between floats and small integers, and the matmul with scales for each group.
#include "ir/library/arrays.h"
#include "ir/library/integers.h"
#include "ir/ops/rows.h"

namespace sol::ir {
namespace {

void requireOneShape(const Signature& s) {
  s.require(s.shape(1) == s.shape(0) && s.shape(2) == s.shape(0), "the shapes differ");
  s.require(s.type(1).dtype == DType::F32, "needs a scale of f32");
}

Type inferMultiplyAdd(const Signature& s) {
  s.require(s.type(0).dtype == DType::F32, "needs f32");
  return inferElementwise(s);
}

Type inferQuantize(const Signature& s) {
  s.requireAttributes(0);
  requireOneShape(s);
  s.require(s.type(0).dtype == DType::F32 && s.type(2).dtype == DType::U8, "makes u8 of f32");
  return s.type(2);
}

Type inferDequantize(const Signature& s) {
  s.require(s.node.attributes.empty() || s.node.attributes == Shape{4}, "codes have 4 bits, or all of their dtype's");
  requireOneShape(s);
  s.require(s.type(2).dtype == s.type(0).dtype, "the zero point must have the codes' dtype");
  return s.type(1);
}

Type inferUnpack(const Signature& s) {
  s.requireAttributes(1);
  s.require(s.type(0).dtype == DType::I32, "needs i32");
  Type result{DType::U8, s.shape(0)};
  Size& size = result.shape[s.axes(s.rank()).front()];
  size = size * kNibblesInWord;
  return result;
}

Type inferGroupedMatmul(const Signature& s) {
  using enum GroupedMatmulView::Operand;
  constexpr int kBlock = GroupedMatmulView::kBlock;
  const GroupedMatmulView view{s.graph, s.node};
  s.requireAttributes(0);
  const int matrices = s.operands() - (view.hasChoices() ? 1 : 0);
  s.require(matrices == kOffsets || matrices == kOffsets + 1, "wrong number of operands");
  s.require(s.rank() >= 2 && s.type(kCodes).dtype == DType::I8 && s.type(kScales).rank() == s.rank() &&
                s.type(kWeightScales).rank() == 3,
            "needs rows of i8");
  Type result{DType::F32, s.shape(kCodes)};
  result.shape.back() = s.declared().back();
  const int64_t depth = s.shape(kCodes).back().constant();
  const int64_t groups = s.shape(kScales).back().constant();
  const int64_t each = ceilDiv(result.shape.back(), kBlock).constant();
  const int64_t blocks = view.hasChoices() ? s.shape(kWeightScales)[0].constant() : each;
  s.require(groups > 0 && depth > 0 && each > 0 && blocks > 0 && blocks % each == 0 && depth % groups == 0 &&
                depth / groups % GroupedMatmulView::kGroupUnit == 0,
            "the groups do not fit");
  Shape ofGroups = result.shape;
  ofGroups.back() = groups;
  const Type ofWeights{DType::F32, {blocks, groups, kBlock}};
  const Type words = view.hasBytes() ? Type{DType::U8, {blocks, depth / 4, kBlock, 4}}
                                     : Type{DType::I32, {blocks, depth / kNibblesInWord, kBlock}};
  s.require(s.type(kScales) == Type{DType::F32, ofGroups} && s.type(kCorrections) == Type{DType::I32, ofGroups} &&
                s.type(kWords) == words && s.type(kWeightScales) == ofWeights && s.type(matrices - 1) == ofWeights,
            "an operand does not fit the codes");
  s.require(!view.hasChoices() || (s.rank() == 3 && s.shape(matrices) == Shape{result.shape[0]}),
            "needs a choice for each of a batch of matrices");
  return result;
}

Type inferCalibrated(const Signature& s) {
  s.requireAttributes(1);
  const Type& table = s.type(1);
  s.require(table.dtype == DType::F32 && table.rank() == 2 && table.shape[0] == kStatistics,
            "needs a table of statistics");
  return s.type(0);
}

Value centredCodes(const std::vector<Value>& in) { return cast(in[0], DType::F32) - cast(in[2], DType::F32); }

// The product of two float32 is exact in float64.
Value multiplyAddInDoubles(const Node& /*node*/, const std::vector<Value>& in) {
  const auto wide = mapped(in, [](Value x) { return cast(x, DType::F64); });
  return cast(wide[0] * wide[1] + wide[2], DType::F32);
}

Value quantizeByRounding(const Node& /*node*/, const std::vector<Value>& in) {
  return saturatedByte(in[0] / in[1] + kRounder + cast(in[2], DType::F32));
}

Value unpackByShifts(const Node& node, const std::vector<Value>& in) {
  const int axis = axisOf(node);
  const Value words = withAxis(in[0], axis + 1);
  const Value shifts = nibbleShifts(*words.graph, axis + 1, words.rank());
  return reshape(cast(binary(Op::And, binary(Op::ShiftRight, words, shifts), 15), DType::U8), node.type.shape);
}

Value groupedMatmulInFloats(const Node& node, const std::vector<Value>& in) {
  using enum GroupedMatmulView::Operand;
  constexpr int kBlock = GroupedMatmulView::kBlock;
  const GroupedMatmulView view{*in[0].graph, node};
  const auto matrix = [&](Value blocks) {
    const Size each = ceilDiv(node.type.shape.back(), kBlock);
    const Size count = blocks.shape()[0] / each;
    const Size depth = blocks.shape()[1];
    const Value turned = transpose(reshape(blocks, {count, each, depth, kBlock}), 1, 2);
    const Value stack = slice(reshape(turned, {count, depth, each * kBlock}), 2, 0, node.type.shape.back());
    return view.hasChoices() ? lookUp(stack, 0, in.back()) : take(stack, 0, 0);
  };
  const int last = node.type.rank() - 1;
  const Size depth = in[kCodes].shape().back();
  const Size group = depth / in[kScales].shape().back();
  const Value x = converted(in[kCodes]) * repeated(in[kScales], last, group);
  const Value codes = view.hasBytes() ? reshape(transpose(in[kWords], 2, 3), {in[kWords].shape()[0], depth, kBlock})
                                      : make(Op::Unpack, {in[kWords]}, {1});
  const Value weights = matrix((converted(codes) - view.middle()) * repeated(in[kWeightScales], 1, group));
  const Value product = make(Op::Matmul, {x, weights});
  if (!view.hasOffsets()) return product;
  const Value sums = cast(in[kCorrections], DType::F32) * in[kScales] / -view.middle();
  return product + make(Op::Matmul, {sums, matrix(in[kOffsets])});
}

using In = const std::vector<Value>&;
using P = const Pullback&;

constexpr OpInfo takingHalves(OpInfo row) {
  row.takesHalves = true;
  return row;
}

constexpr auto kRows = std::to_array<OpInfo>({
    {Op::MultiplyAdd, "multiply_add", Family::Elementwise, 3, Float, Exempt, inferMultiplyAdd,
     [](P p, size_t i) { return i == 2 ? p.gradient : p.gradient * p.in[1 - i]; }, multiplyAddInDoubles},
    {Op::Quantize, "quantize", Family::Elementwise, 3, Float, Exempt, inferQuantize, nullptr, quantizeByRounding},
    {Op::Dequantize, "dequantize", Family::Elementwise, 3, Integer, Exempt, inferDequantize,
     [](P p, size_t) { return p.gradient * centredCodes(p.in); },
     [](const Node&, In in) { return centredCodes(in) * in[1]; }},
    {Op::Unpack, "unpack", Family::Assembly, 1, Integer, Exempt, inferUnpack, nullptr, unpackByShifts},
    {Op::GroupedMatmul, "grouped_matmul", Family::Contraction, -1, Integer, Exempt, inferGroupedMatmul, nullptr,
     groupedMatmulInFloats,
     [](const Graph& graph, const Node& node) { return graph[node.operands[0]].type.shape.back() * 2; },
     LayoutRule::RowMajor},
    takingHalves({Op::Calibrated, "calibrated", Family::Assembly, 2, Float, Exempt, inferCalibrated, nullptr,
                  [](const Node&, In in) { return in[0]; }}),
});

}  // namespace

std::span<const OpInfo> quantizationRows() { return kRows; }

}  // namespace sol::ir
