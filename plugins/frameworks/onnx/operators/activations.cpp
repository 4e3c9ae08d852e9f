#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {
namespace {

Value gelu(Call& c) { return make(c.choice("approximate", "none tanh") == "tanh" ? Op::GeluTanh : Op::Gelu, {c[0]}); }

Value swish(Call& c) {
  const double alpha = c.real("alpha", 1);
  return alpha == 1 ? make(Op::Silu, {c[0]}) : c[0] * sigmoid(c[0] * alpha);
}

Value hardSigmoid(Value x, double alpha, double beta) { return limited(x * alpha + beta, number(x, 0), number(x, 1)); }

// Before opset 13, these work on all dimensions from the axis on, as on one.
Value overRows(Call& c, Value (*function)(Value, int)) {
  const Value x = c[0];
  const int axis = c.axis("axis", x.rank(), c.version < 13 ? 1 : -1);
  if (c.version >= 13 || axis == x.rank() - 1) return function(x, axis);
  Shape shape = between(x.shape(), 0, axis);
  shape.push_back(product(between(x.shape(), axis, x.rank())));
  return reshape(function(reshape(x, shape), axis), x.shape());
}

Value hardmax(Value x, int axis) {
  return cast(equal(iota(*x.graph, x.shape(), axis), placeOfExtreme(x, axis, true)), x.dtype());
}

}  // namespace

void addActivations(Operators& table) {
  table.unary("Mish", [](Value x) { return x * tanh(softplus(x)); });
  table.unary("HardSwish", [](Value x) { return x * hardSigmoid(x, 1.0 / 6, 0.5); });
  table.define("HardSigmoid", [](Call& c) { return hardSigmoid(c[0], c.real("alpha", 0.2), c.real("beta", 0.5)); });
  table.define("Gelu", gelu);
  table.define("GeGLU", [](Call& c) { return c.binary(Op::Mul, gelu(c), c[1]); });
  table.define("Swish", swish);
  table.define("SwiGLU", [](Call& c) { return c.binary(Op::Mul, swish(c), c[1]); });
  table.define("LeakyRelu", [](Call& c) { return select(less(0, c[0]), c[0], c[0] * c.real("alpha", 0.01)); });
  table.binary("PRelu", [](Value x, Value slope) { return select(less(0, x), x, x * slope); });
  table.define("ThresholdedRelu", [](Call& c) { return select(less(c.real("alpha", 1), c[0]), c[0], 0); });
  table.define("Elu", [](Call& c) { return elu(c[0], c.scalar("alpha", 1, c[0])); });
  table.define("Celu", [](Call& c) {
    const double alpha = c.real("alpha", 1);
    return select(less(0, c[0]), c[0], expm1(smaller(c[0], 0) / alpha) * alpha);
  });
  table.define("Selu", [](Call& c) {
    return elu(c[0], c.scalar("alpha", 1.67326319217681884765625, c[0])) * c.real("gamma", 1.05070102214813232421875);
  });
  table.define("Shrink", [](Call& c) {
    const Value x = isFloat(c[0].dtype()) ? c[0] : cast(c[0], DType::F64);
    const auto [bias, bound] = std::pair(c.real("bias", 0), c.real("lambd", 0.5));
    return cast(select(less(x, -bound), x + bias, select(less(bound, x), x - bias, 0)), c[0].dtype());
  });
  table.define("Softmax", [](Call& c) { return overRows(c, softmax); });
  table.define("LogSoftmax", [](Call& c) { return overRows(c, logSoftmax); });
  table.define("Hardmax", [](Call& c) { return overRows(c, hardmax); });
}

}  // namespace sol::onnx
