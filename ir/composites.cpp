// A new composite is a name in op.h, a row in op.cpp and a definition here.
#include "ir/composites.h"

#include <cmath>
#include <numbers>

#include "ir/value.h"
#include "sdk/error.h"

namespace sol::ir {
namespace {

Value onePlusExpOfMinus(Value x) { return make(Op::Exp, {make(Op::Neg, {x})}) + 1; }

Value softmax(Value x, const Axes& axes) {
  const Value weights = make(Op::Exp, {x - reduce(Op::ReduceMax, x, axes)});
  return weights / reduce(Op::ReduceSum, weights, axes);
}

Value normalize(Value x, Value epsilon, const Axes& axes) {
  const Value centred = x - mean(x, axes);
  return centred / make(Op::Sqrt, {mean(centred * centred, axes) + epsilon});
}

Value attention(Value query, Value key, Value value, Value scale, Value bias) {
  const int last = query.rank() - 1;
  const Value scores = make(Op::Matmul, {query, transpose(key, last - 1, last)}) * scale + bias;
  const Value masked = elementwise(Op::Equal, {reduce(Op::ReduceMax, scores, {last}), number(scores, -HUGE_VAL)});
  return make(Op::Matmul, {elementwise(Op::Select, {masked, number(scores, 0), softmax(scores, {last})}), value});
}

Value expand(const Node& node, const std::vector<Value>& in) {
  const Value x = in.front();
  switch (node.op) {
    case Op::Relu: return elementwise(Op::Max, {x, number(x, 0)});
    case Op::Clamp: return make(Op::Min, {make(Op::Max, {x, in[1]}), in[2]});
    case Op::Sigmoid: return elementwise(Op::Div, {number(x, 1), onePlusExpOfMinus(x)});
    case Op::Silu: return x / onePlusExpOfMinus(x);
    case Op::Gelu: return make(Op::Mul, {x * 0.5, make(Op::Erf, {x * std::sqrt(0.5)}) + 1});
    case Op::GeluTanh: {
      const Value inner = (x + x * x * x * 0.044715) * std::sqrt(2 / std::numbers::pi);
      return make(Op::Mul, {x * 0.5, make(Op::Tanh, {inner}) + 1});
    }
    case Op::Softmax: return softmax(x, axesOf(node.attributes));
    case Op::Normalize: return normalize(x, in[1], axesOf(node.attributes));
    case Op::Attention: return attention(x, in[1], in[2], in[3], in[4]);
    default: fail(SOL_INTERNAL, "{}: not a composite", infoOf(node.op).name);
  }
}

}  // namespace

NodeId expandComposite(Graph& graph, const Node& node) {
  std::vector<Value> operands;
  operands.reserve(node.operands.size());
  for (const NodeId id : node.operands) operands.push_back({&graph, id});
  return expand(node, operands).id;
}

}  // namespace sol::ir
