#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

// Unlike clamp, it has no slope at its bounds. That is told from the result, which the next layer saves anyway.
Value hardtanh(Value x, Value low, Value high, bool slopeAtNan) {
  if (slopeAtNan && isFloat(x.dtype())) return limited(x, low, high);
  const Value y = elementwise(Op::Clamp, {x, low, high});
  return customGradient(y, select(less(low, y) & less(y, high), x, 0));
}

Value relu6(Value x, bool slopeAtNan = false) { return hardtanh(x, number(x, 0), number(x, 6), slopeAtNan); }

Value hardsigmoid(Value x) { return relu6(x + 3) / 6; }

// A result of hardshrink or softshrink, with a slope of 1 outside the band around zero that they flatten.
Value shrunk(Call& c, Value result) {
  const Value x = c.promoted();
  const Value width = c.promoted("lambd", 0.5);
  return customGradient(
      result, c.flag("slope_at_nan") ? select(lessEqual(abs(x), width), 0, x) : select(less(width, abs(x)), x, 0));
}

// At its kinks it has the slope of the straight side, or in older releases of PyTorch that of the curve between them.
Value hardswish(Call& c) {
  const Value x = c.promoted();
  const Value y = x * hardsigmoid(x);
  const bool curvedAtLow = c.flag("curved_at_low_kink");
  const bool curvedAtHigh = c.flag("curved_at_high_kink");
  if (!curvedAtLow && !curvedAtHigh) return y;
  const Value below = curvedAtLow ? less(x, -3) : lessEqual(x, -3);
  const Value above = curvedAtHigh ? less(3, x) : lessEqual(3, x);
  return withSlope(y, x, select(below, 0, select(above, 1, x / 3 + 0.5)));
}

// For the side of a selection that is not chosen at large x, where an infinite slope would turn its cotangent of 0 to
// NaN.
Value unless(Value condition, Value x) { return customGradient(x, select(condition, 0, x)); }

Value softplus(Value x) { return withSlope(log1p(exp(x)), x, sigmoid(x)); }

Value elu(Value x, Value alpha, Value inputScale) {
  return select(less(0, x), x, expm1(unless(less(0, x), x) * inputScale) * alpha);
}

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
  table.unary("relu", [](Value x) { return make(Op::Relu, {x}); });
  table.define("relu6", [](Call& c) { return relu6(c.promoted(), c.flag("slope_at_nan")); });
  table.unary("hardsigmoid", [](Value x) {
    return customGradient(hardsigmoid(x), relu6(x + 3) * (1.0F / 6));  // PyTorch's slope is a float32 in every dtype.
  });
  table.define("hardswish", hardswish);
  table.unary("mish", [](Value x) { return x * tanh(softplus(x)); });
  table.unary("log_sigmoid", ir::logSigmoid);
  table.unary("selu", [](Value x) { return elu(x, number(x, 1.6732632423543772), number(x, 1)) * 1.0507009873554805; });
  table.define("gelu", [](Call& c) {
    return make(c.text("approximate", "none") == "tanh" ? Op::GeluTanh : Op::Gelu, {c.promoted()});
  });
  table.define("hardtanh", [](Call& c) {
    return hardtanh(c.promoted(), c.promoted("min_val", -1), c.promoted("max_val", 1), c.flag("slope_at_nan"));
  });
  table.define("leaky_relu", [](Call& c) {
    return select(less(0, c.promoted()), c.promoted(), c.promoted() * c.promoted("negative_slope", 0.01));
  });
  table.define("elu", [](Call& c) {
    return elu(c.promoted(), c.promoted("alpha", 1), c.promoted("input_scale", 1)) * c.promoted("scale", 1);
  });
  table.define("celu", [](Call& c) { return elu(c.promoted(), c.promoted("alpha", 1), 1 / c.promoted("alpha", 1)); });
  table.define("softplus", [](Call& c) {
    const Value scaled = c.promoted() * c.promoted("beta", 1);
    return select(less(c.promoted("threshold", 20), scaled), c.promoted(), softplus(scaled) / c.promoted("beta", 1));
  });
  table.define("threshold", [](Call& c) {
    return select(lessEqual(c.promoted(), c.promoted("threshold")), c.promoted("value"), c.promoted());
  });
  table.define("hardshrink", [](Call& c) {
    return shrunk(c, select(lessEqual(abs(c.promoted()), c.promoted("lambd", 0.5)), 0, c.promoted()));
  });
  table.define("softshrink", [](Call& c) {
    const Value excess = abs(c.promoted()) - c.promoted("lambd", 0.5);
    return shrunk(c, copySign(larger(excess, 0), c.promoted()));
  });
  table.define("prelu", prelu);
  table.define("glu", glu);
}

}  // namespace sol::pytorch
