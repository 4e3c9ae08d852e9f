// Elementwise arithmetic, comparisons and logic.
#include <cmath>

#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

// a op alpha * b. On booleans, PyTorch adds with "or" and multiplies with "and".
Value arithmetic(Call& c, Op op, const std::string& a, const std::string& b) {
  auto [left, right] = c.pair(a, b);
  if (c.dtype == DType::Bool) {
    if (c.has("alpha")) right = right & c.promoted("alpha");
    return op == Op::Mul ? left & right : left | right;
  }
  if (c.has("alpha")) right = right * c.promoted("alpha");
  return binary(op, left, right);
}

std::pair<Value, Value> division(Call& c) {
  const auto operands = c.pair();
  if (!isFloat(c.dtype) && product(operands.first.shape()) != 0) c.check(~equal(c.promoted("other"), 0));
  return operands;
}

Value divide(Call& c, const std::string& rounding) {
  const auto [a, b] = division(c);
  // PyTorch rounds each step of these to 16 bits, which can change the whole number that comes out.
  require(rounding.empty() || !isHalf(c.stored), "rounded division of 16-bit floats is not supported");
  // They have no slope even where the quotient's is infinite.
  if (rounding == "floor") return detached(floorDivide(a, b));
  return rounding == "trunc" && isFloat(c.dtype) ? detached(make(Op::Trunc, {a / b})) : a / b;
}

Value compare(Call& c, Op op, const std::string& a, const std::string& b) {
  const DType common = c.commonType(a, b);
  const auto operand = [&](const std::string& name) { return cast(cast(c.tensor(name), common), widened(common)); };
  return c.elementwise(op, {operand(a), operand(b)});
}

Value power(Call& c) {
  if (!c.is<Value>("exponent")) {
    const Value x = c.promoted();
    const double exponent = c.literal("exponent");
    if (exponent == 0.5) return sqrt(x);
    if (exponent == -0.5) {
      const Value result = 1 / sqrt(x);
      return withSlope(result, x, abs(result) * result * result * -0.5);
    }
    if (exponent == std::round(exponent) && std::fabs(exponent) <= 4) {
      Value result = broadcast(number(x, 1), x.shape());
      for (int i = 0; i < std::abs(static_cast<int>(exponent)); ++i) result = result * x;
      return exponent < 0 ? withSlope(1 / result, x, exponent / (result * x)) : result;
    }
  }
  const auto [base, exponent] = c.pair("self", "exponent");
  return isFloat(c.dtype) ? binary(Op::Pow, base, exponent) : integerPower(base, exponent);
}

// As older releases of PyTorch differentiate a clamp: at a bound, the whole slope goes to x.
Value clampWithSlopeAtBounds(const Call& c, Value x, Value low, Value high) {
  if (!c.has("max")) return select(lessEqual(low, x), x, select(less(x, low), low, 0));
  if (!c.has("min")) return select(lessEqual(x, high), x, select(less(high, x), high, 0));
  const Value outside = select(less(high, x) | less(high, low), high, select(less(x, low) & less(low, high), low, 0));
  return select(lessEqual(low, x) & lessEqual(x, high), x, outside);
}

// At a bound that is a number, PyTorch gives no slope. With a bound that is a tensor, it shares the slope.
Value limit(Call& c) {
  const Value x = c.promoted();
  const Value low = c.promoted(c.which({"min", "max"}));
  const Value high = c.promoted(c.which({"max", "min"}));
  const bool both = c.has("min") && c.has("max");
  const Value result =
      both ? c.elementwise(Op::Clamp, {x, low, high}) : c.elementwise(c.has("min") ? Op::Max : Op::Min, {x, low});
  const std::string bound = c.which({"min", "max"});
  const bool isNumber = !c.is<Value>(bound) || c.argument(bound).number;
  const bool slopeAtNumbers = c.flag("slope_at_number_bound");
  const bool slopeAtTensors = c.flag("slope_at_tensor_bound");
  if (isNumber ? slopeAtNumbers : slopeAtTensors)
    return customGradient(result, clampWithSlopeAtBounds(c, x, low, high));
  if (isNumber) {
    const Value inside = both ? less(low, x) & less(x, high) : c.has("min") ? less(low, x) : less(x, high);
    return customGradient(result, select(inside, x, 0));
  }
  if (!both) return result;
  const Value pinched = select(less(x, low), low, select(less(high, x), high, x));
  const Value usual = select(less(low, high), smaller(larger(x, low), high), select(equal(low, high), pinched, high));
  return customGradient(result, select(isNan(result), 0, usual));
}

// fmax and fmin. At a tie the operands share the gradient, or in older releases of PyTorch the first gets all of it.
Value extremeOfNumbers(Call& c, Op extreme) {
  const auto [a, b] = c.pair();
  const Value result = select(isNan(b), a, select(isNan(a), b, c.elementwise(extreme, {a, b})));
  if (!c.flag("first_wins_ties")) return result;
  const Value firstWins = extreme == Op::Max ? lessEqual(b, a) : lessEqual(a, b);
  return customGradient(result, select(firstWins | isNan(b), a, b));
}

Value interpolate(Call& c) {
  const auto [start, end] = c.pair("self", "end");
  const Value weight = c.promoted("weight");
  c.commonShape({start.shape(), weight.shape()});
  return select(less(abs(weight), 0.5), start + weight * (end - start), end - (end - start) * (1 - weight));
}

Value isClose(Call& c) {
  const DType dtype = widened(c.commonType("self", "other"));
  require(isFloat(dtype), "only floating point is supported");
  c.setResultType(dtype);
  const auto [a, b] = c.pair();
  const Value error = abs(a - b);
  const Value near =
      less(error, HUGE_VAL) & lessEqual(error, c.promoted("atol", 1e-8) + abs(c.promoted("rtol", 1e-5) * b));
  return c.flag("equal_nan") ? near | equal(a, b) | (isNan(a) & isNan(b)) : near | equal(a, b);
}

using Named = std::initializer_list<std::pair<const char*, Op>>;

void addLogic(Operators& table) {
  for (const auto& [names, op] : Named{{"bitwise_and __and__ __iand__", Op::And},
                                       {"bitwise_or __or__ __ior__", Op::Or},
                                       {"bitwise_xor __xor__ __ixor__", Op::Xor},
                                       {"bitwise_left_shift __lshift__ __ilshift__", Op::ShiftLeft},
                                       {"bitwise_right_shift __rshift__ __irshift__", Op::ShiftRight},
                                       {"maximum", Op::Max},
                                       {"minimum", Op::Min}}) {
    table.define(names, [op](Call& c) { return c.elementwise(op, {c.promoted(), c.promoted("other")}); });
  }
  for (const auto& [name, op] : Named{{"logical_and", Op::And}, {"logical_or", Op::Or}, {"logical_xor", Op::Xor}}) {
    table.define(name, [op](Call& c) {
      return c.elementwise(op, {cast(c.tensor(), DType::Bool), cast(c.tensor("other"), DType::Bool)});
    });
  }
  table.define("logical_not", [](Call& c) { return ~cast(c.tensor(), DType::Bool); });

  table.define("eq", [](Call& c) { return compare(c, Op::Equal, "self", "other"); });
  table.define("ne not_equal", [](Call& c) { return ~compare(c, Op::Equal, "self", "other"); });
  table.define("lt less", [](Call& c) { return compare(c, Op::Less, "self", "other"); });
  table.define("le less_equal", [](Call& c) { return compare(c, Op::LessEqual, "self", "other"); });
  table.define("gt greater", [](Call& c) { return compare(c, Op::Less, "other", "self"); });
  table.define("ge greater_equal", [](Call& c) { return compare(c, Op::LessEqual, "other", "self"); });
  table.define("isclose", isClose);
  table.define("isnan", [](Call& c) { return isNan(c.tensor()); });
  table.define("isinf", [](Call& c) { return isInfinite(c.tensor()); });
  table.define("isfinite", [](Call& c) { return isFinite(c.tensor()); });
  table.define("isposinf", [](Call& c) { return isInfinite(c.tensor()) & less(0, c.tensor()); });
  table.define("isneginf", [](Call& c) { return isInfinite(c.tensor()) & less(c.tensor(), 0); });
  table.define("signbit", [](Call& c) { return signBit(c.tensor()); });
  table.define("where", [](Call& c) {
    require(c.has("self"), "its sizes depend on values");
    return c.elementwise(Op::Select, {cast(c.tensor("condition"), DType::Bool), c.promoted(), c.promoted("other")});
  });
  table.define("masked_fill", [](Call& c) {
    return c.elementwise(Op::Select, {c.tensor("mask"), c.promoted("value"), c.promoted()});
  });
  table.define("_assert_async", [](Call& c) {
    c.ignore("assert_msg");
    c.check(c.tensor());
    return Results();
  });
}

}  // namespace

void addArithmetic(Operators& table) {
  addLogic(table);
  for (const auto& [names, op] : Named{{"add", Op::Add}, {"sub subtract", Op::Sub}, {"mul multiply", Op::Mul}}) {
    table.define(names, [op](Call& c) { return arithmetic(c, op, "self", "other"); });
  }
  table.define("rsub", [](Call& c) { return arithmetic(c, Op::Sub, "other", "self"); });
  table.define("div divide true_divide", [](Call& c) { return divide(c, c.text("rounding_mode", "")); });
  table.define("floor_divide", [](Call& c) { return divide(c, "floor"); });
  // Unlike most operators, these round a number to a 16-bit operand's dtype.
  for (const bool floors : {true, false}) {
    table.define(floors ? "remainder" : "fmod", [=](Call& c) {
      const auto [a, b] = division(c);
      const Value divisor = cast(cast(b, c.stored), c.dtype);
      const Value numerator = cast(cast(a, c.stored), c.dtype);
      return floors ? floorRemainder(numerator, divisor) : binary(Op::Rem, numerator, divisor);
    });
  }
  for (const auto& [name, op] : Named{{"addcmul", Op::Mul}, {"addcdiv", Op::Div}}) {
    table.define(name, [op](Call& c) {
      const auto [a, b] = c.pair("tensor1", "tensor2");
      return c.elementwise(Op::Add, {c.promoted(), binary(op, a * c.promoted("value", 1), b)});
    });
  }
  table.define("pow", power);
  table.define("clamp clip clamp_min clamp_max", limit);
  table.define("lerp", interpolate);
  table.unary("sign sgn", [](Value x) { return select(less(x, 0), -1, cast(less(0, x), x.dtype())); });
  table.define("fmax", [](Call& c) { return extremeOfNumbers(c, Op::Max); });
  table.define("fmin", [](Call& c) { return extremeOfNumbers(c, Op::Min); });
  table.define("heaviside", [](Call& c) {
    const auto [x, atZero] = c.pair("self", "values");
    return select(equal(x, 0), atZero, cast(less(0, x), c.dtype));
  });
}

}  // namespace sol::pytorch
