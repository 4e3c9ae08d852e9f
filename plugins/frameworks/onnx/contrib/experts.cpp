// MoE: a mixture of experts, each of which is two linear layers around an activation.
#include <cmath>

#include "ir/library/layers.h"
#include "plugins/frameworks/onnx/contrib/contrib.h"

namespace sol::onnx {
namespace {

// The layer whose weights, of [expert, output, input], are at that position, with its optional bias after them. Each
// row of x has its own expert.
Value linear(Call& c, Value x, Value experts, size_t weights) {
  require(c.raw(weights).rank() == 3, "its weights need three dimensions");
  c.sizes.requireEqual(c.raw(weights).shape()[0], c.raw(1).shape()[1]);
  const Value result = take(matmul(c.sizes, withAxis(x, 1), swapLastAxes(lookUp(c[weights], 0, experts))), 1, 0);
  return c.given(weights + 1) ? c.binary(Op::Add, result, lookUp(c[weights + 1], 0, experts)) : result;
}

// The gates and the linear terms alternate if swiglu_fusion is 1, and are the two halves if it is 2.
Value swiglu(Call& c, Value x) {
  const int64_t fusion = c.integer("swiglu_fusion", 0);
  require(fusion == 1 || fusion == 2, "swiglu needs a swiglu_fusion of 1 or 2");
  const Size half = x.shape()[1] / 2;
  Value gate = slice(x, 1, 0, half, fusion == 1 ? 2 : 1);
  Value term = fusion == 1 ? slice(x, 1, 1, half, 2) : slice(x, 1, half, half);
  if (c.has("swiglu_limit")) {
    const Value limit = c.scalar("swiglu_limit", 0, x);
    gate = smaller(gate, limit);
    term = limited(term, -limit, limit);
  }
  return gate * sigmoid(gate * c.real("activation_alpha", 1)) * (term + c.real("activation_beta", 0));
}

Value activated(Call& c, Value x) {
  const std::string activation = c.choice("activation_type", "relu gelu silu swiglu identity");
  if (activation == "swiglu") return swiglu(c, x);
  c.ignore({"activation_alpha", "activation_beta", "swiglu_fusion", "swiglu_limit"});
  if (activation == "identity") return x;
  return make(activation == "relu" ? Op::Relu : activation == "gelu" ? Op::GeluTanh : Op::Silu, {x});
}

// The second operand has the router's logits, as [token, expert].
Value mixture(Call& c) {
  require(!c.flag("use_sparse_mixer"), "use_sparse_mixer is not supported");
  require(!c.flag("swiglu_limit_after_activation"), "swiglu_limit_after_activation is not supported");
  require(!c.given(6), "a third layer is not supported");
  require(c.raw(0).rank() >= 2 && c.raw(1).rank() == 2, "its input or its router's has too few dimensions");
  const int64_t k = c.integer("k", 1);
  require(k > 0 && !c.sizes.less(c.raw(1).shape()[1], k), "its k must be from 1 to the number of experts");
  const Size tokens = c.raw(1).shape()[0];
  const Size width = c.raw(0).shape().back();
  const std::vector<Value> best = firstInOrder(c, softmax(c[1], 1), 1, k, true);
  const Value shares = c.flag("normalize_routing_weights") ? best[0] / reduce(Op::ReduceSum, best[0], {1}) : best[0];
  const Value experts = reshape(best[1], {tokens * k});
  const Value rows =
      reshape(broadcast(c.sizes.view(c[0], {tokens, 1, width}), {tokens, k, width}), {tokens * k, width});
  const Value outputs = linear(c, activated(c, linear(c, rows, experts, 2)), experts, 4);
  const Value weighted = c.sizes.view(outputs, {tokens, k, width}) * withAxis(shares, 2);
  return c.sizes.view(reduce(Op::ReduceSum, weighted, {1}), c.raw(0).shape());
}

}  // namespace

void addContribExperts(Operators& table) { defineContrib(table, "MoE", mixture); }

}  // namespace sol::onnx
