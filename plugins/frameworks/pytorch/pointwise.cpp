#include <cmath>

#include "plugins/frameworks/pytorch/call.h"
#include "sdk/error.h"

namespace sol::pytorch {
namespace {

Value reciprocal(Value x) { return elementwise(Op::Div, {number(x, 1), x}); }

Value clamp(Value x, double low, double high) { return elementwise(Op::Clamp, {x, number(x, low), number(x, high)}); }

Value hardsigmoid(Value x) { return elementwise(Op::Div, {clamp(x + 3, 0, 6), number(x, 6)}); }

// a op alpha * b. On booleans, PyTorch adds with "or" and multiplies with "and".
Value arithmetic(Call& c, Op op, const std::string& a, const std::string& b) {
  const Value left = c.promoted(a);
  Value right = c.promoted(b);
  if (c.dtype == DType::Bool) return c.elementwise(op == Op::Mul ? Op::And : Op::Or, {left, right});
  if (c.has("alpha")) right = right * c.promoted("alpha");
  return c.elementwise(op, {left, right});
}

// Among integers, a tensor with dimensions sets the dtype before one without, and that before a Python number.
Value compare(Call& c, Op op, const std::string& a, const std::string& b) {
  const auto standing = [&](const std::string& name) {
    const Value x = c.tensor(name);
    const bool number = !std::holds_alternative<Value>(c.argument(name).value);
    return std::tuple(isFloat(x.dtype()), x.dtype() != DType::Bool, x.rank() > 0, !number, x.dtype());
  };
  const DType common = std::get<DType>(std::max(standing(a), standing(b)));
  return c.elementwise(op, {cast(c.tensor(a), common), cast(c.tensor(b), common)});
}

Value power(Call& c) {
  const Value x = c.promoted();
  const double exponent = c.literal("exponent");
  if (std::fabs(exponent) == 0.5) return exponent > 0 ? make(Op::Sqrt, {x}) : reciprocal(make(Op::Sqrt, {x}));
  if (exponent != std::round(exponent) || std::fabs(exponent) > 4) {
    fail(SOL_UNSUPPORTED, "the exponent {} is not supported", exponent);
  }
  Value result = broadcast(number(x, 1), x.shape());
  for (int i = 0; i < std::abs(static_cast<int>(exponent)); ++i) result = result * x;
  return exponent < 0 ? reciprocal(result) : result;
}

Value limit(Call& c) {
  const Value x = c.promoted();
  if (c.has("min") && c.has("max")) return c.elementwise(Op::Clamp, {x, c.promoted("min"), c.promoted("max")});
  return c.has("min") ? c.elementwise(Op::Max, {x, c.promoted("min")}) : c.elementwise(Op::Min, {x, c.promoted("max")});
}

Value leakyRelu(Call& c) {
  const Value x = c.promoted();
  const Value positive = elementwise(Op::Less, {number(x, 0), x});
  return select(positive, x, x * c.promoted("negative_slope", 0.01));
}

}  // namespace

void addPointwise(Operators& table) {
  using Named = std::initializer_list<std::pair<const char*, Op>>;
  for (const auto& [name, op] : Named{{"neg", Op::Neg},
                                      {"abs", Op::Abs},
                                      {"bitwise_not", Op::Not},
                                      {"sqrt", Op::Sqrt},
                                      {"exp", Op::Exp},
                                      {"log", Op::Log},
                                      {"tanh", Op::Tanh},
                                      {"erf", Op::Erf},
                                      {"relu", Op::Relu},
                                      {"sigmoid", Op::Sigmoid},
                                      {"silu", Op::Silu}}) {
    table[name] = {[op](Call& c) { return make(op, {c.promoted()}); }};
  }
  for (const auto& [name, op] : Named{{"maximum", Op::Max},
                                      {"minimum", Op::Min},
                                      {"bitwise_and", Op::And},
                                      {"bitwise_or", Op::Or},
                                      {"bitwise_xor", Op::Xor},
                                      {"__and__", Op::And},
                                      {"__or__", Op::Or},
                                      {"__xor__", Op::Xor},
                                      {"__iand__", Op::And},
                                      {"__ior__", Op::Or},
                                      {"__ixor__", Op::Xor},
                                      {"div", Op::Div},
                                      {"true_divide", Op::Div}}) {
    table[name] = {[op](Call& c) { return c.elementwise(op, {c.promoted(), c.promoted("other")}); }};
  }
  // Their in-place forms keep the operand's dtype.
  for (const auto& [name, op] : Named{{"logical_and", Op::And}, {"logical_or", Op::Or}, {"logical_xor", Op::Xor}}) {
    table[name] = {[op](Call& c) {
      return c.elementwise(op, {cast(c.tensor(), DType::Bool), cast(c.tensor("other"), DType::Bool)});
    }};
  }
  table["logical_not"] = {[](Call& c) { return make(Op::Not, {cast(c.tensor(), DType::Bool)}); }};
  for (const auto& [name, op] : Named{{"add", Op::Add}, {"sub", Op::Sub}, {"mul", Op::Mul}}) {
    table[name] = {[op](Call& c) { return arithmetic(c, op, "self", "other"); }};
  }
  table["rsub"] = {[](Call& c) { return arithmetic(c, Op::Sub, "other", "self"); }};

  table["eq"] = {[](Call& c) { return compare(c, Op::Equal, "self", "other"); }};
  table["ne"] = {[](Call& c) { return make(Op::Not, {compare(c, Op::Equal, "self", "other")}); }};
  table["lt"] = {[](Call& c) { return compare(c, Op::Less, "self", "other"); }};
  table["le"] = {[](Call& c) { return compare(c, Op::LessEqual, "self", "other"); }};
  table["gt"] = {[](Call& c) { return compare(c, Op::Less, "other", "self"); }};
  table["ge"] = {[](Call& c) { return compare(c, Op::LessEqual, "other", "self"); }};
  table["isnan"] = {[](Call& c) { return make(Op::Not, {compare(c, Op::Equal, "self", "self")}); }};
  table["where"] = {[](Call& c) {
    return c.elementwise(Op::Select, {cast(c.tensor("condition"), DType::Bool), c.promoted(), c.promoted("other")});
  }};
  table["masked_fill"] = {
      [](Call& c) { return c.elementwise(Op::Select, {c.tensor("mask"), c.promoted("value"), c.promoted()}); }};

  table["floor"] = {[](Call& c) { return isFloat(c.dtype) ? make(Op::Floor, {c.tensor()}) : c.tensor(); }};
  table["reciprocal"] = {[](Call& c) { return reciprocal(c.promoted()); }};
  table["rsqrt"] = {[](Call& c) { return reciprocal(make(Op::Sqrt, {c.promoted()})); }};
  table["square"] = {[](Call& c) { return make(Op::Mul, {c.promoted(), c.promoted()}); }};
  table["pow"] = {power};
  table["clamp"] = table["clip"] = table["clamp_min"] = table["clamp_max"] = {limit};
  table["hardtanh"] = {[](Call& c) {
    return elementwise(Op::Clamp, {c.promoted(), c.promoted("min_val", -1), c.promoted("max_val", 1)});
  }};
  table["relu6"] = {[](Call& c) { return clamp(c.promoted(), 0, 6); }};
  table["hardsigmoid"] = {[](Call& c) { return hardsigmoid(c.promoted()); }};
  table["hardswish"] = {[](Call& c) { return make(Op::Mul, {c.promoted(), hardsigmoid(c.promoted())}); }};
  table["leaky_relu"] = {leakyRelu};
  table["gelu"] = {
      [](Call& c) { return make(c.text("approximate", "none") == "tanh" ? Op::GeluTanh : Op::Gelu, {c.promoted()}); }};
}

}  // namespace sol::pytorch
