// The forms of a contraction with dequantized weights, by the kind of its other operand:
//
//   weights                      input: bytes     bytes in groups   floats
//   bytes, a scale per output    integer sums                       float sums of the codes, scaled afterwards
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

// A matmul's 4-bit weights, with codes from 0 to 15 and with whole groups.
struct Nibbles {
  explicit Nibbles(const Quantized& weights) : depth(weights.codes.shape()[0]) {
    const auto fromZero = [](Value x) {
      const int shift = x.dtype() == DType::I8 ? GroupedMatmulView::kMiddle : 0;
      if (const auto known = constantIn(x)) return constant(*x.graph, {DType::U8, {}}, {known->integer + shift});
      return cast(x + shift, DType::U8);
    };
    const Shape ofGroups{weights.scale.shape()[0], weights.codes.shape()[1]};
    group = ofGroups[0] == 1 ? ceilDiv(depth, kNibblesInWord) * kNibblesInWord : weights.groups[0];
    const Value codes = broadcast(fromZero(weights.codes), weights.codes.shape());
    words = packedNibbles(padAxis(codes, 0, 0, group * ofGroups[0], number(codes, 0)), 0);
    scale = broadcast(stored(weights.scale), ofGroups);
    zero = broadcast(fromZero(weights.zero), ofGroups);
  }

  static bool fit(const Node& node, const Quantized& weights) {
    const Shape& shape = weights.codes.shape();
    if (node.op != Op::Matmul || weights.bits != 4 || shape.size() != 2 || weights.groups[1] != 1) return false;
    return product(shape).isConstant() && product(shape) != 0 &&
           (weights.scale.shape()[0] == 1 || weights.groups[0] % kNibblesInWord == 0);
  }

  bool isSymmetric() const { return constantIn(zero) == Scalar{GroupedMatmulView::kMiddle}; }

  // Each row of the packed matrix has eight of K.
  Value dequantized() const {
    const Value codes = make(Op::Unpack, {make(Op::Pack, {words})}, {0});
    const auto spread = [&](Value x, DType dtype) {
      return repeated(cast(constantIn(x) ? x : make(Op::Pack, {x}), dtype), 0, group);
    };
    return slice(dequantize(codes, spread(scale, DType::F32), spread(zero, DType::U8)), 0, 0, depth);
  }

  Size depth;
  Size group;
  Value words;
  Value scale;
  Value zero;
};

Value inBlocks(Value matrix) {
  constexpr int kBlock = GroupedMatmulView::kBlock;
  const Size blocks = ceilDiv(matrix.shape()[1], kBlock);
  const Value padded = padAxis(matrix, 1, 0, blocks * kBlock, number(matrix, 0));
  return make(Op::Pack, {transpose(reshape(padded, {matrix.shape()[0], blocks, kBlock}), 0, 1)});
}

bool hasGroupsOf(const Quantized& x, const Nibbles& weights) {
  const int last = x.codes.rank() - 1;
  const Size group = x.scale.shape()[last] == 1 ? weights.depth : x.groups[last];
  return x.hasBytes() && isZeroConstant(asSigned(x.zero)) && product(x.groups) == x.groups[last] &&
         group == weights.group && group % GroupedMatmulView::kGroupUnit == 0 && weights.depth % group == 0;
}

Value ofGroups(const Node& node, const Quantized& x, const Nibbles& weights) {
  constexpr int kMiddle = GroupedMatmulView::kMiddle;
  Shape perGroup = x.codes.shape();
  perGroup.back() = weights.depth / weights.group;
  Shape split = perGroup;
  split.push_back(weights.group);
  // In the shape of their scales' reduction, so that one kernel makes all three.
  Value grouped = x.codes;
  if (grouped.node().op == Op::Reshape) grouped.id = grouped.node().operands[0];
  grouped = asSigned(reshape(grouped, split));
  const Value corrections = reduce(Op::ReduceSum, cast(grouped, DType::I32), {x.codes.rank()}) * -kMiddle;
  std::vector operands{reshape(grouped, x.codes.shape()), broadcast(x.scale, perGroup), reshape(corrections, perGroup),
                       inBlocks(weights.words), cast(inBlocks(weights.scale), DType::F32)};
  if (!weights.isSymmetric())
    operands.push_back(inBlocks((kMiddle - cast(weights.zero, DType::F32)) * cast(weights.scale, DType::F32)));
  return make(Op::GroupedMatmul, operands, {}, node.type.shape);
}

}  // namespace

std::optional<Affine> quantizedProduct(Graph& graph, const Node& node, bool hasFrozenWeights,
                                       const DeviceTraits& device) {
  const std::optional<Quantized> weights = Quantized::of({&graph, node.operands[1]});
  if (!weights || node.type.dtype != DType::F32) return std::nullopt;
  const std::optional<Quantized> x = Quantized::of({&graph, node.operands[0]});
  if (hasFrozenWeights && Nibbles::fit(node, *weights)) {
    const Nibbles nibbles(*weights);
    if (x && device.composites.contains(Op::GroupedMatmul) && hasGroupsOf(*x, nibbles))
      return Affine::of(ofGroups(node, *x, nibbles));
    return Affine::of(make(Op::Matmul, {{&graph, node.operands[0]}, nibbles.dequantized()}));
  }
  if (!hasScalePerOutput(node, *weights)) return std::nullopt;
  if (x && device.composites.contains(Op::IntegerMatmul) && hasScalePerRow(node, *x))
    return ofIntegers(node, *x, *weights);
  return ofBytes(graph, node, *weights);
}

}  // namespace sol::ir
