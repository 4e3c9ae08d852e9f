// The forms of a contraction with dequantized weights, by the kind of its other operand:
//
//   weights                      input: bytes     bytes in groups   floats
//   bytes, a scale per output    integer sums                       float sums of the codes, scaled afterwards
//   bytes, in groups                              GroupedMatmul     a prologue
//   4 bits, in groups                             GroupedMatmul     a prologue that unpacks
#include "ir/passes/quantization/products.h"

#include "ir/library/arrays.h"
#include "ir/library/integers.h"
#include "ir/passes/quantization/quantized.h"

namespace sol::ir {
namespace {

// Whether no sum has terms with different scales.
bool hasScalePerOutput(const Node& node, const Quantized& weights) {
  Axes outputs = axesBetween(0, weights.codes.rank());
  if (node.op == Op::Matmul) outputs.erase(outputs.end() - 2);
  return weights.hasBytes() && !weights.hasGroups() && weights.variesOnlyAlong(node.op == Op::Conv ? Axes{0} : outputs);
}

bool hasScalePerRow(const Node& node, const Quantized& x) {
  return x.hasBytes() && !x.hasGroups() &&
         x.variesOnlyAlong(axesBetween(0, node.op == Op::Conv ? 1 : x.codes.rank() - 1));
}

Value outputScales(const Node& node, const Quantized& weights) {
  return node.op == Op::Conv ? along(weights.scale, 1, node.type.rank()) : weights.scale;
}

Affine ofIntegers(const Node& node, const Quantized& x, const Quantized& weights) {
  const Centred a{x.codes, x.zero};
  const Centred b{weights.codes, weights.zero};
  const Value sums =
      cast(node.op == Op::Conv ? integerConvolution(a, b, node.attributes, node.type.shape) : integerMatmul(a, b),
           DType::F32);
  if (product(x.scale.shape()) == 1) return {{{sums, outputScales(node, weights) * reshape(x.scale, {})}}};
  return {{{sums * x.scale, outputScales(node, weights)}}};
}

Affine ofBytes(Graph& graph, Node node, const Quantized& weights) {
  const bool isSymmetric = isZeroConstant(asSigned(weights.zero));
  const Value codes =
      isSymmetric ? converted(asSigned(weights.codes)) : dequantize(weights.codes, std::nullopt, weights.zero);
  node.operands[1] = codes.id;
  return {{{{&graph, graph.add(node)}, outputScales(node, weights)}}};
}

// The scales as they are stored, which may be in 16 bits.
Value stored(Value scale) {
  Node node = scale.node();
  if (!isAlias(*scale.graph, node)) return scale;
  const Value source = stored({scale.graph, node.operands[0]});
  if (node.op == Op::Cast) return source;
  node.operands[0] = source.id;
  node.type.dtype = source.dtype();
  return {scale.graph, scale.graph->add(std::move(node))};
}

Value inBlocks(Value matrix) {
  constexpr int kBlock = GroupedMatmulView::kBlock;
  const Size blocks = ceilDiv(matrix.shape()[1], kBlock);
  const Value padded = padAxis(matrix, 1, 0, blocks * kBlock, number(matrix, 0));
  return transpose(reshape(padded, {matrix.shape()[0], blocks, kBlock}), 0, 1);
}

// The reverse, as a view.
Value fromBlocks(Value blocks, const Size& columns) {
  const Shape& shape = blocks.shape();
  return slice(reshape(transpose(blocks, 0, 1), {shape[1], shape[0] * shape[2]}), 1, 0, columns);
}

// A matmul's weights, with codes from 0 up and with whole groups.
struct Groups {
  explicit Groups(const Quantized& weights)
      : hasNibbles(weights.bits == 4),
        middle(hasNibbles ? GroupedMatmulView::kMiddle : GroupedMatmulView::kMiddleOfBytes),
        depth(weights.codes.shape()[0]) {
    const auto fromZero = [&](Value x) {
      const int shift = x.dtype() == DType::I8 ? middle : 0;
      if (const auto known = constantIn(x)) return constant(*x.graph, {DType::U8, {}}, {known->integer + shift});
      return hasNibbles ? cast(x + shift, DType::U8) : asUnsigned(x);
    };
    const Shape ofGroups{weights.scale.shape()[0], weights.codes.shape()[1]};
    group = ofGroups[0] == 1 ? ceilDiv(depth, kNibblesInWord) * kNibblesInWord : weights.groups[0];
    codes = broadcast(fromZero(weights.codes), weights.codes.shape());
    codes = padAxis(codes, 0, 0, group * ofGroups[0], number(codes, 0));
    scale = broadcast(stored(weights.scale), ofGroups);
    zero = broadcast(fromZero(weights.zero), ofGroups);
  }

  static bool fit(const Quantized& weights) {
    const Shape& shape = weights.codes.shape();
    const bool hasGroups = weights.bits == 4 || (weights.hasBytes() && weights.hasGroups());
    if (!hasGroups || shape.size() != 2 || weights.groups[1] != 1) return false;
    return product(shape).isConstant() && product(shape) != 0 &&
           (weights.scale.shape()[0] == 1 || weights.groups[0] % kNibblesInWord == 0);
  }

  bool isSymmetric() const { return constantIn(zero) == Scalar{middle}; }

  // As GroupedMatmulView::kWords.
  Value words() const {
    if (hasNibbles) return make(Op::Pack, {inBlocks(packedNibbles(codes, 0))});
    const Value blocks = inBlocks(codes);
    const Shape& shape = blocks.shape();
    return make(Op::Pack, {transpose(reshape(blocks, {shape[0], shape[1] / 4, 4, shape[2]}), 2, 3)});
  }
  Value scales() const { return cast(make(Op::Pack, {inBlocks(scale)}), DType::F32); }

  // For nibbles. Each row of the packed matrix has eight of K.
  Value dequantized() const {
    const Value unpacked = make(Op::Unpack, {make(Op::Pack, {packedNibbles(codes, 0)})}, {0});
    const auto spread = [&](Value x, DType dtype) {
      return repeated(cast(constantIn(x) ? x : make(Op::Pack, {x}), dtype), 0, group);
    };
    return slice(dequantize(unpacked, spread(scale, DType::F32), spread(zero, DType::U8)), 0, 0, depth);
  }

  bool hasNibbles;
  int middle;
  Size depth;
  Size group;
  Value codes;
  Value scale;
  Value zero;
};

bool hasGroupsOf(const Quantized& x, const Groups& weights) {
  const int last = x.codes.rank() - 1;
  const Size group = x.scale.shape()[last] == 1 ? weights.depth : x.groups[last];
  return x.hasBytes() && isZeroConstant(asSigned(x.zero)) && product(x.groups) == x.groups[last] &&
         group == weights.group && group % GroupedMatmulView::kGroupUnit == 0 && weights.depth % group == 0;
}

Value ofGroups(const Node& node, const Quantized& x, const Groups& weights, std::optional<Value> choices) {
  constexpr int64_t kMostExactTerms = 1 << 16;  // In float32, which the kernel that makes the codes works in.
  Shape perGroup = x.codes.shape();
  perGroup.back() = weights.depth / weights.group;
  Shape split = perGroup;
  split.push_back(weights.group);
  // In the shape of their scales' reduction, so that one kernel makes all three.
  Value grouped = x.codes;
  if (grouped.node().op == Op::Reshape) grouped.id = grouped.node().operands[0];
  grouped = asSigned(reshape(grouped, split));
  const Value terms = cast(grouped, provablyLess(weights.group, kMostExactTerms) ? DType::F32 : DType::I32);
  const Value corrections = cast(reduce(Op::ReduceSum, terms, {x.codes.rank()}), DType::I32) * -weights.middle;
  std::vector operands{reshape(grouped, x.codes.shape()), broadcast(x.scale, perGroup), reshape(corrections, perGroup),
                       weights.words(), weights.scales()};
  if (!weights.isSymmetric()) {
    const Value offsets = (weights.middle - cast(weights.zero, DType::F32)) * cast(weights.scale, DType::F32);
    operands.push_back(make(Op::Pack, {inBlocks(offsets)}));
  }
  if (choices) operands.push_back(*choices);
  return make(Op::GroupedMatmul, operands, {}, node.type.shape);
}

// A stack of matrices as one, in which each starts a block of columns.
Quantized sideBySide(Quantized stack) {
  const Shape shape = stack.codes.shape();
  const Size columns = ceilDiv(shape[2], GroupedMatmulView::kBlock) * GroupedMatmulView::kBlock;
  for (Value* x : {&stack.codes, &stack.scale, &stack.zero}) {
    const Size rows = x->shape()[1];
    if (const std::optional<Scalar> known = constantIn(*x)) {
      *x = constant(*x->graph, {x->dtype(), {rows, shape[0] * columns}}, *known);
      continue;
    }
    const Value narrow = x == &stack.scale ? stored(*x) : *x;
    const Value padded = padAxis(broadcast(narrow, {shape[0], rows, shape[2]}), 2, 0, columns, number(narrow, 0));
    *x = cast(reshape(transpose(padded, 0, 1), {rows, shape[0] * columns}), x->dtype());
  }
  stack.groups = {stack.groups[1], stack.groups[0] * stack.groups[2]};
  return stack;
}

// With `choices`, the weights are several matrices side by side.
std::optional<Value> inGroups(Graph& graph, const Node& node, const Quantized& weights, std::optional<Value> choices,
                              const DeviceTraits& device) {
  if (node.op != Op::Matmul || !Groups::fit(weights)) return std::nullopt;
  const Groups groups(weights);
  const Value input{&graph, node.operands[0]};
  const std::optional<Quantized> x = Quantized::of(input);
  if (x && device.composites.contains(Op::GroupedMatmul) && hasGroupsOf(*x, groups))
    return ofGroups(node, *x, groups, choices);
  if (!groups.hasNibbles) return std::nullopt;
  if (!choices) return make(Op::Matmul, {input, groups.dequantized()});
  const Size columns = ceilDiv(node.type.shape[2], GroupedMatmulView::kBlock) * GroupedMatmulView::kBlock;
  const Value stack = reshape(groups.dequantized(), {groups.depth, groups.codes.shape()[1] / columns, columns});
  return make(Op::Matmul, {input, lookUp(slice(transpose(stack, 0, 1), 2, 0, node.type.shape[2]), 0, *choices)});
}

}  // namespace

std::optional<Affine> quantizedProduct(Graph& graph, const Node& node, bool hasFrozenWeights,
                                       const DeviceTraits& device) {
  const Value given{&graph, node.operands[1]};
  const bool picks = picksWholeMatrices(graph, given.node());
  const std::optional<Quantized> weights = Quantized::of(picks ? Value{&graph, given.node().operands[0]} : given);
  if (!weights || node.type.dtype != DType::F32) return std::nullopt;
  if (hasFrozenWeights) {
    const std::optional<Value> product = picks ? inGroups(graph, node, sideBySide(*weights), choicesOf(given), device)
                                               : inGroups(graph, node, *weights, std::nullopt, device);
    if (product) return Affine::of(*product);
  }
  if (picks || !hasScalePerOutput(node, *weights)) return std::nullopt;
  const std::optional<Quantized> x = Quantized::of({&graph, node.operands[0]});
  if (x && device.composites.contains(Op::IntegerMatmul) && hasScalePerRow(node, *x))
    return ofIntegers(node, *x, *weights);
  return ofBytes(graph, node, *weights);
}

std::optional<Value> fromGroupedCopy(Value matrix) {
  const std::optional<Quantized> weights = Quantized::of(matrix);
  if (!weights || !Groups::fit(*weights)) return std::nullopt;
  const Groups groups(*weights);
  if (groups.hasNibbles || !groups.isSymmetric() || groups.depth % groups.group != 0) return std::nullopt;
  const Value words = groups.words();
  const Value blocks = reshape(transpose(words, 2, 3), {words.shape()[0], groups.depth, words.shape()[2]});
  const Size& columns = matrix.shape()[1];
  return dequantize(fromBlocks(blocks, columns), repeated(fromBlocks(groups.scales(), columns), 0, groups.group),
                    number(blocks, groups.middle));
}

}  // namespace sol::ir
