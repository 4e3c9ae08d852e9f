#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

Value clamp(Value x, double low, double high) { return elementwise(Op::Clamp, {x, number(x, low), number(x, high)}); }

Value hardsigmoid(Value x) { return clamp(x + 3, 0, 6) / 6; }

Value elu(Value x, Value alpha, Value inputScale) { return select(less(0, x), x, expm1(x * inputScale) * alpha); }

Value prelu(Call& c) {
  const Value x = c.promoted();
  const Value weight = c.promoted("weight");
  const Value slope = product(weight.shape()) == 1 ? reshape(weight, {}) : along(weight, 1, x.rank());
  return select(less(0, x), x, c.elementwise(Op::Mul, {x, slope}));
}

Value glu(Call& c) {
  const Value x = c.promoted();
  const int axis = c.axis("dim", x.rank(), -1);
  const Size half = x.shape().at(axis) / 2;
  c.graph.assume(half * 2 - x.shape()[axis]);
  return slice(x, axis, 0, half) * sigmoid(slice(x, axis, half, half));
}

}  // namespace

void addActivations(Operators& table) {
  defineUnary(table, "relu", [](Value x) { return make(Op::Relu, {x}); });
  defineUnary(table, "sigmoid special_expit", ir::sigmoid);
  defineUnary(table, "silu", [](Value x) { return make(Op::Silu, {x}); });
  defineUnary(table, "relu6", [](Value x) { return clamp(x, 0, 6); });
  defineUnary(table, "hardsigmoid", hardsigmoid);
  defineUnary(table, "hardswish", [](Value x) { return x * hardsigmoid(x); });
  defineUnary(table, "mish", [](Value x) { return x * tanh(log1p(exp(x))); });
  defineUnary(table, "log_sigmoid", [](Value x) { return smaller(x, 0) - log1p(exp(-abs(x))); });
  defineUnary(table, "selu",
              [](Value x) { return elu(x, number(x, 1.6732632423543772), number(x, 1)) * 1.0507009873554805; });
  define(table, "gelu", [](Call& c) {
    return make(c.text("approximate", "none") == "tanh" ? Op::GeluTanh : Op::Gelu, {c.promoted()});
  });
  define(table, "hardtanh", [](Call& c) {
    return elementwise(Op::Clamp, {c.promoted(), c.promoted("min_val", -1), c.promoted("max_val", 1)});
  });
  define(table, "leaky_relu", [](Call& c) {
    return select(less(0, c.promoted()), c.promoted(), c.promoted() * c.promoted("negative_slope", 0.01));
  });
  define(table, "elu", [](Call& c) {
    return elu(c.promoted(), c.promoted("alpha", 1), c.promoted("input_scale", 1)) * c.promoted("scale", 1);
  });
  define(table, "celu", [](Call& c) { return elu(c.promoted(), c.promoted("alpha", 1), 1 / c.promoted("alpha", 1)); });
  define(table, "softplus", [](Call& c) {
    const Value scaled = c.promoted() * c.promoted("beta", 1);
    return select(less(c.promoted("threshold", 20), scaled), c.promoted(), log1p(exp(scaled)) / c.promoted("beta", 1));
  });
  define(table, "threshold", [](Call& c) {
    return select(lessEqual(c.promoted(), c.promoted("threshold")), c.promoted("value"), c.promoted());
  });
  define(table, "hardshrink",
         [](Call& c) { return select(lessEqual(abs(c.promoted()), c.promoted("lambd", 0.5)), 0, c.promoted()); });
  define(table, "softshrink",
         [](Call& c) { return copySign(larger(abs(c.promoted()) - c.promoted("lambd", 0.5), 0), c.promoted()); });
  define(table, "prelu", prelu);
  define(table, "glu", glu);
}

}  // namespace sol::pytorch
