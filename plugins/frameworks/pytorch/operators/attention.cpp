#include <cmath>

#include "ir/library/calls.h"
#include "ir/library/layers.h"
#include "ir/library/random.h"
#include "plugins/frameworks/pytorch/library.h"
#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

Value usualScale(Call& c, Value query) { return 1 / sqrt(c.count(query.shape().back())); }

// Each group of query heads shares one head of keys and values. As a dimension of its own, the group costs no copy.
Value grouped(Call& c, Value x, const Size& groups) {
  if (x.rank() < 3) return x;
  Shape shape = x.shape();
  const auto heads = shape.end() - 3;
  const Size own = *heads == 1 ? 1 : groups;
  *heads = *heads / own;
  shape.insert(heads, own);
  return c.view(x, shape);
}

// As PyTorch computes what none of its fused kernels takes: two matmuls in at least float32, around a softmax.
Value attendByMatmuls(const std::vector<Value>& in, bool causal) {
  using enum ir::AttentionView::Operand;
  Value scores = libraryMatmul(in[kQuery], swapLastAxes(in[kKey])) * in[kScale] + in[kBias];
  const int keys = scores.rank() - 1;
  const Shape square(scores.shape().end() - 2, scores.shape().end());
  if (causal)
    scores = select(lessEqual(iota(*scores.graph, square, 1), iota(*scores.graph, square, 0)), scores, -HUGE_VAL);
  const Value seesNone = equal(reduce(Op::ReduceMax, detached(scores), {keys}), -HUGE_VAL);
  const Value weights = select(seesNone, 0, make(Op::Softmax, {select(seesNone, 0, scores)}, {keys}));
  return libraryMatmul(in.size() > kFactors ? weights * in[kFactors] : weights, in[kValue]);
}

Value attend(Call& c, std::vector<Value> operands, Value scale, Value bias) {
  Shape scores = c.commonShape({leading(operands[0]), leading(operands[1]), leading(operands[2])});
  for (Value& operand : operands) operand = withLeading(operand, scores);
  const size_t rows = scores.size();
  c.sizes.requireEqual(operands[0].shape().back(), operands[1].shape().back());
  c.sizes.requireEqual(operands[1].shape()[rows], operands[2].shape()[rows]);
  scores.insert(scores.end(), {operands[0].shape()[rows], operands[1].shape()[rows]});
  operands.insert(operands.end(), {scale, c.expand(bias, scores)});
  if (c.has("factors")) operands.push_back(c.view(c.promoted("factors"), scores));
  if (c.has("random_key")) operands.push_back(dropoutFactors(c.tensor("random_key"), scores, c.promoted("dropout_p")));
  const auto kind = c.flag("is_causal") ? ir::AttentionKind::Causal : ir::AttentionKind::Plain;
  if (c.libraries == Libraries::All && usesLibrary(c, operands)) return attendByMatmuls(operands, c.flag("is_causal"));
  return make(Op::Attention, operands, attributesOf(kind));
}

Value attention(Call& c) {
  if (c.has("kernel")) return attentionInLibrary(c);
  require(c.has("random_key") || !c.has("dropout_p") || (!c.is<Value>("dropout_p") && c.literal("dropout_p") == 0),
          "its dropout draws random numbers");
  const Value query = c.promoted("query");
  std::vector<Value> operands{query, c.promoted("key"), c.promoted("value")};
  const auto fromEnd = [](Value x, int axis) { return x.shape().at(x.rank() - axis); };
  const Value scale = c.has("scale") ? c.promoted("scale") : usualScale(c, query);
  Value bias = c.has("attn_mask") ? c.tensor("attn_mask") : number(query, 0);
  bias = bias.dtype() == DType::Bool ? select(bias, number(query, 0), -HUGE_VAL) : cast(bias, c.dtype);
  if (!c.flag("enable_gqa") || fromEnd(query, 3) == fromEnd(operands[1], 3)) return attend(c, operands, scale, bias);
  const Size groups = c.sizes.fix(fromEnd(operands[1], 3));
  c.sizes.requireEqual(groups, fromEnd(operands[2], 3));
  for (Value& operand : operands) operand = grouped(c, operand, groups);
  const Value result = attend(c, operands, scale, grouped(c, bias, groups));
  Shape shape = result.shape();
  *shape.erase(shape.end() - 4) = fromEnd(query, 3);
  return reshape(result, shape);
}

// What nn.MultiheadAttention runs in eval mode, on [batch, token, feature]: the result and the weights. Unlike
// scaled_dot_product_attention, it hides a key for any mask that is not 0, and yields NaN if all are hidden.
std::pair<Value, Value> multiHead(Call& c, const std::vector<Value>& inputs, const Size& heads) {
  const Size width = c.size("embed_dim");
  std::vector<Value> operands;
  for (const Value x : inputs) {
    const Size first = width * std::ssize(operands);
    const Value projected = biasedProduct(c, x, transpose(slice(c.promoted("qkv_weight"), 0, first, width), 0, 1),
                                          slice(c.promoted("qkv_bias"), 0, first, width));
    operands.push_back(transpose(c.view(projected, {x.shape().at(0), x.shape().at(1), heads, width / heads}), 1, 2));
  }
  const Value scale = usualScale(c, operands[0]);
  Value bias = number(scale, 0);
  const bool perKey = c.integer("mask_type", 0) == 1;
  if (c.has("mask")) {
    const Value hidden = cast(c.tensor("mask"), DType::Bool);
    bias = select(perKey && hidden.rank() == 2 ? withAxis(withAxis(hidden, 1), 1) : hidden, -HUGE_VAL, bias);
  }
  Value mixed = attend(c, operands, scale, bias);
  if (c.has("mask")) mixed = select(equal(reduce(Op::ReduceMax, bias, {bias.rank() - 1}), 0), mixed, NAN);
  const Value weights =
      make(Op::Softmax, {matmul(c.sizes, operands[0], transpose(operands[1], 2, 3)) * scale + bias}, {3});
  return {linear(c, c.view(transpose(mixed, 1, 2), inputs[0].shape()), "proj_weight", "proj_bias"), weights};
}

Results multiHeadAttention(Call& c) {
  const auto [result, weights] =
      multiHead(c, {c.promoted("query"), c.promoted("key"), c.promoted("value")}, c.size("num_head"));
  const bool averaged = c.flag("average_attn_weights", true);
  if (!c.flag("need_weights", true)) return result;
  return {result, averaged ? take(mean(weights, {1}), 1, 0) : weights};
}

Value encoderLayer(Call& c) {
  const auto block = [&](Value x, const std::string& number, const std::function<Value(Value)>& body) {
    const auto norm = [&](Value y) {
      return make(Op::Normalize, {y, c.promoted("eps")}, {2}) * c.promoted("norm_weight_" + number) +
             c.promoted("norm_bias_" + number);
    };
    return c.flag("norm_first") ? x + body(norm(x)) : norm(x + body(x));
  };
  const Value attended =
      block(c.promoted("src"), "1", [&](Value x) { return multiHead(c, {x, x, x}, c.size("num_heads")).first; });
  return block(attended, "2", [&](Value x) {
    const Value hidden = make(c.flag("use_gelu") ? Op::Gelu : Op::Relu, {linear(c, x, "ffn_weight_1", "ffn_bias_1")});
    return linear(c, hidden, "ffn_weight_2", "ffn_bias_2");
  });
}

}  // namespace

void addAttention(Operators& table) {
  table.define("scaled_dot_product_attention", attention);
  table.define("_native_multi_head_attention", multiHeadAttention);
  table.define("_transformer_encoder_layer_fwd", encoderLayer);
}

}  // namespace sol::pytorch
