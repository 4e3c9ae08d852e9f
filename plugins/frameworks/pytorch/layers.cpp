// Matrix products, convolution, pooling and attention.
#include <cmath>

#include "plugins/frameworks/pytorch/call.h"
#include "sdk/error.h"

namespace sol::pytorch {
namespace {

Shape leading(Value x) { return {x.shape().begin(), x.shape().end() - std::min(x.rank(), 2)}; }

Value withLeading(Value x, Shape shape) {
  shape.insert(shape.end(), x.shape().end() - 2, x.shape().end());
  return broadcast(x, shape);
}

Value matmul(Call& c, Value a, Value b) {
  Value left = a.rank() == 1 ? reshape(a, {1, a.shape()[0]}) : a;
  Value right = b.rank() == 1 ? reshape(b, {b.shape()[0], 1}) : b;
  c.sizes.requireEqual(left.shape().at(left.rank() - 1), right.shape().at(right.rank() - 2));
  if (right.rank() > 2) {
    const Shape batch = c.commonShape({leading(left), leading(right)});
    left = withLeading(left, batch);
    right = withLeading(right, batch);
  }
  if (!isFloat(a.dtype())) fail(SOL_UNSUPPORTED, "only floating-point products are supported");
  const Value result = make(Op::Matmul, {left, right});
  Shape shape = result.shape();
  if (a.rank() == 1) shape.erase(shape.end() - 2);
  if (b.rank() == 1) shape.pop_back();
  return reshape(result, shape);
}

Value linear(Call& c) {
  const Value weight = c.tensor("weight");
  const Value result = matmul(c, c.tensor("input"), transpose(weight, 0, weight.rank() - 1));
  return c.has("bias") ? c.elementwise(Op::Add, {result, c.tensor("bias")}) : result;
}

// Runs `body` on a tensor with a batch dimension, which PyTorch's layers may lack.
Value batched(Value x, int spatial, const std::function<Value(Value)>& body) {
  if (x.rank() == spatial + 2) return body(x);
  Shape shape = x.shape();
  shape.insert(shape.begin(), 1);
  const Value result = body(reshape(x, shape));
  return reshape(result, {result.shape().begin() + 1, result.shape().end()});
}

Shape attributesOf(const ir::Window& window, const Shape& last) {
  Shape attributes;
  for (const Shape& part : {window.strides, window.dilations, window.padding, last}) {
    attributes.insert(attributes.end(), part.begin(), part.end());
  }
  return attributes;
}

Size reachOf(const ir::Window& window, size_t i) { return (window.extents[i] - 1) * window.dilations[i]; }

Shape windowedShape(Call& c, Value x, const ir::Window& window, bool roundUp) {
  Shape shape = x.shape();
  for (size_t i = 0; i < window.extents.size(); ++i) {
    Size& size = shape.at(i + 2);
    const Size room = size + window.padding[i] * 2 - reachOf(window, i) - 1;
    // When rounding up, the last window must still start before the far padding.
    size = roundUp ? min(ceilDiv(room, window.strides[i]) + 1, ceilDiv(size + window.padding[i], window.strides[i]))
                   : room / window.strides[i] + 1;
    c.graph.assume(size - 1);
  }
  return shape;
}

Value convolve(Call& c, int spatial) {
  return batched(c.tensor("input"), spatial, [&](Value x) {
    const Value weight = c.tensor("weight");
    if (!isFloat(x.dtype())) fail(SOL_UNSUPPORTED, "only floating-point convolution is supported");
    const int64_t groups = c.integer("groups", 1);
    c.sizes.requireEqual(x.shape().at(1), weight.shape().at(1) * groups);
    for (const Size& size : weight.shape()) c.sizes.fix(size);
    const bool named = c.has("padding") && std::holds_alternative<std::string>(c.argument("padding").value);
    ir::Window window{{weight.shape().begin() + 2, weight.shape().end()},
                      c.perDimension("stride", spatial, 1),
                      c.perDimension("dilation", spatial, 1),
                      named ? Shape(spatial, 0) : c.perDimension("padding", spatial, 0)};
    const bool same = named && c.text("padding", "") == "same";
    for (int i = 0; i < spatial && same; ++i) window.padding[i] = reachOf(window, i) / 2;
    const Shape shape = same ? x.shape() : windowedShape(c, x, window, false);
    const Value result = make(Op::Conv, {x, weight}, attributesOf(window, {groups}), shape);
    if (!c.has("bias")) return result;
    Shape perChannel(spatial + 1, 1);
    perChannel[0] = weight.shape()[0];
    return result + reshape(c.tensor("bias"), perChannel);
  });
}

Value pool(Op op, Value x, const ir::Window& window, const Shape& shape) {
  if (!isFloat(x.dtype())) fail(SOL_UNSUPPORTED, "only floating-point pooling is supported");
  return make(op, {x}, attributesOf(window, window.extents), shape);
}

ir::Window poolWindow(Call& c, int spatial) {
  const Shape extents = c.perDimension("kernel_size", spatial, 1);
  const bool strided = c.has("stride") && !c.list("stride").empty();
  return {extents, strided ? c.perDimension("stride", spatial, 1) : extents, c.perDimension("dilation", spatial, 1),
          c.perDimension("padding", spatial, 0)};
}

Value maxPool(Call& c, int spatial) {
  return batched(c.tensor(), spatial, [&](Value x) {
    const ir::Window window = poolWindow(c, spatial);
    return pool(Op::PoolMax, x, window, windowedShape(c, x, window, c.flag("ceil_mode")));
  });
}

Value averagePool(Call& c, int spatial) {
  return batched(c.tensor(), spatial, [&](Value x) {
    ir::Window window = poolWindow(c, spatial);
    const Shape shape = windowedShape(c, x, window, c.flag("ceil_mode"));
    const Value sum = pool(Op::PoolSum, x, window, shape);
    const bool countsPadding = c.flag("count_include_pad", true);
    if (c.has("divisor_override") || (countsPadding && !c.flag("ceil_mode"))) {
      return sum / cast(extent(c.graph, c.size("divisor_override", product(window.extents))), c.dtype);
    }
    // Windows at the edges are smaller: count their elements by pooling ones.
    Shape counted{1, 1};
    for (int i = 0; i < spatial; ++i) counted.push_back(x.shape()[i + 2] + window.padding[i] * (countsPadding ? 2 : 0));
    if (countsPadding) window.padding = Shape(spatial, 0);
    return sum / pool(Op::PoolSum, broadcast(number(x, 1), counted), window, shape);
  });
}

Value adaptivePool(Call& c, int spatial) {
  Value x = c.tensor();
  const Shape wanted = c.shape("output_size");
  if (product(wanted) == 1) return mean(x, ir::axesBetween(x.rank() - spatial, x.rank()));
  for (int i = 0; i < spatial; ++i) {
    const int axis = x.rank() - spatial + i;
    const Size extent = x.shape().at(axis);
    if (wanted.at(i) == extent) continue;
    const int64_t bins = c.sizes.fix(wanted[i]);
    std::vector<Value> parts;
    for (int64_t bin = 0; bin < bins; ++bin) {
      const Size start = extent * bin / bins;
      parts.push_back(mean(slice(x, axis, start, ceilDiv(extent * (bin + 1), bins) - start), {axis}));
    }
    x = make(Op::Concat, parts, {axis});
  }
  return x;
}

Value attention(Call& c) {
  if (c.has("dropout_p") && !std::holds_alternative<double>(c.argument("dropout_p").value)) {
    fail(SOL_UNSUPPORTED, "its dropout draws random numbers");
  }
  if (c.flag("enable_gqa")) fail(SOL_UNSUPPORTED, "grouped heads (enable_gqa) are not supported");
  std::vector<Value> operands{c.tensor("query"), c.tensor("key"), c.tensor("value")};
  Shape scores = c.commonShape({leading(operands[0]), leading(operands[1]), leading(operands[2])});
  for (Value& operand : operands) operand = withLeading(operand, scores);
  const Value query = operands[0];
  const size_t rows = scores.size();
  c.sizes.requireEqual(query.shape().back(), operands[1].shape().back());
  c.sizes.requireEqual(operands[1].shape()[rows], operands[2].shape()[rows]);
  scores.insert(scores.end(), {query.shape()[rows], operands[1].shape()[rows]});

  const Value width = cast(extent(c.graph, query.shape().back()), c.dtype);
  operands.push_back(c.has("scale") ? c.promoted("scale")
                                    : elementwise(Op::Div, {number(width, 1), make(Op::Sqrt, {width})}));
  Value bias = c.has("attn_mask") ? c.tensor("attn_mask") : number(query, 0);
  const Value never = number(query, -HUGE_VAL);
  if (bias.dtype() == DType::Bool) bias = select(bias, number(query, 0), never);
  if (c.flag("is_causal")) {
    const Shape square{scores[rows], scores[rows + 1]};
    bias = c.elementwise(Op::Select,
                         {make(Op::LessEqual, {iota(c.graph, square, 1), iota(c.graph, square, 0)}), bias, never});
  }
  operands.push_back(c.expand(bias, scores));
  return make(Op::Attention, operands);
}

}  // namespace

void addLayers(Operators& table) {
  table["linear"] = {linear};
  table["matmul"] = table["mm"] = table["bmm"] = {[](Call& c) {
    const Value left = c.tensor();
    return matmul(c, left, c.tensor(c.has("mat2") ? "mat2" : "other"));
  }};
  table["addmm"] = {
      [](Call& c) { return c.elementwise(Op::Add, {matmul(c, c.tensor("mat1"), c.tensor("mat2")), c.tensor()}); }};
  table["scaled_dot_product_attention"] = {attention};
  for (const int spatial : {1, 2, 3}) {
    table[fmt::format("conv{}d", spatial)] = {[=](Call& c) { return convolve(c, spatial); }};
    table[fmt::format("max_pool{}d", spatial)] = {[=](Call& c) { return maxPool(c, spatial); }};
    table[fmt::format("avg_pool{}d", spatial)] = {[=](Call& c) { return averagePool(c, spatial); }};
    table[fmt::format("adaptive_avg_pool{}d", spatial)] = {[=](Call& c) { return adaptivePool(c, spatial); }};
  }
}

}  // namespace sol::pytorch
