// Elementwise rounding and transcendental functions.
#include <cmath>
#include <numbers>

#include "plugins/frameworks/common/operators/elementwise.h"
#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

Value roundTo(Call& c) {
  const int64_t decimals = c.integer("decimals", 0);
  const double scale = std::pow(10.0, std::abs(decimals));
  const Value x = c.promoted();
  require(decimals == 0 || isFloat(c.dtype), "decimals need floating point");
  return decimals < 0 ? rounded(x / scale) * scale : rounded(x * scale) / scale;
}

Value withoutNan(Call& c) {
  const Value x = c.promoted();
  if (!isFloat(c.dtype)) {
    for (const char* name : {"nan", "posinf", "neginf"}) c.ignore(name);
    return x;
  }
  const double largest = ir::Scalar::ofBits(c.stored, ir::Scalar{0, HUGE_VAL}.bits(c.stored) - 1).real;
  const Value bound = select(less(x, 0), c.promoted("neginf", -largest), c.promoted("posinf", largest));
  return select(isNan(x), c.promoted("nan", 0), select(isInfinite(x), bound, x));
}

Value logit(Call& c) {
  Value x = c.promoted();
  const bool flatAtNan = c.flag("flat_at_nan");
  if (c.has("eps")) {
    const Value eps = c.promoted("eps");
    x = select(less(eps, 0), x, select(less(x, eps), eps, select(less(1 - eps, x), 1 - eps, x)));
    if (flatAtNan) x = customGradient(x, select(isNan(x) & ~less(eps, 0), 0, x));
  }
  return withSlope(log(x / (1 - x)), x, select(less(x, 0) | less(1, x), NAN, 1 / (x * (1 - x))));
}

Value angleOfReal(Call& c) {
  const Value x = c.promoted();
  const Value negative = c.flag("zero_has_no_sign") ? less(x, 0) : signBit(x);
  return select(isNan(x), NAN, cast(negative, x.dtype()) * std::numbers::pi);
}

// At the origin its gradient is 0, or in older releases of PyTorch what the formula gives.
Value angleOfPoint(Call& c) {
  const auto [y, x] = c.pair();
  const Value angle = binary(Op::Atan2, y, x);
  if (!c.flag("nan_at_origin")) return angle;
  const Value inverse = 1 / (y * y + x * x);
  return customGradient(angle, y * detached(x * inverse) - x * detached(y * inverse));
}

// x * logarithm, and 0 where x is, unless y is NaN.
Value weighted(Value x, Value y, Value logarithm) { return select(equal(x, 0) & ~isNan(y), 0, x * logarithm); }

// The same, where `logarithm` is that of y. The result is 0 along x = 0, and still has a slope across that line.
Value timesLogarithm(Value x, Value y, Value logarithm) {
  const Value sloping = select(equal(x, 0) & lessEqual(y, 0), 0, x);
  // The slope is -inf at y = 0 and NaN below, but a masked element, whose gradient is 0, has to keep that. So infinity
  // is two finite factors, which overflow any other gradient, and NaN is the sum of -inf and inf.
  const Value huge = number(y, y.dtype() == DType::F64 ? 1e308 : 3e38);
  const Value infinite = (select(less(y, 0), sloping, 0) - select(lessEqual(y, 0), sloping, 0)) *
                         detached(select(lessEqual(y, 0), huge, 1));
  const Value along = sloping * detached(select(lessEqual(y, 0), 0, logarithm)) + infinite * huge;
  return customGradient(weighted(x, y, logarithm), along + y * detached(x / y));
}

// Near 0 the terms of its slope's formula cancel, so there it is a series.
Value sinc(Value x) {
  const Value angle = x * std::numbers::pi;
  const Value y = select(equal(x, 0), 1, make(Op::Sin, {angle}) / angle);
  const Value square = angle * angle;
  const Value series = angle * (-std::numbers::pi / 3) * (1 - square / 10 * (1 - square / 28 * (1 - square / 54)));
  return withSlope(y, x, select(less(square, 0.01), series, (make(Op::Cos, {angle}) - y) / x));
}

Value entropy(Value x) { return withSlope(select(less(x, 0), -HUGE_VAL, weighted(-x, x, log(x))), x, -1 - log(x)); }

// Rounded correctly, as PyTorch's nearly always is: models turn logarithms into bucket numbers.
Value exactLog(Value x) { return customGradient(cast(log(cast(x, DType::F64)), x.dtype()), log(x)); }

}  // namespace

void addFunctions(Operators& table) {
  addElementwise(table, &Names::pytorch);
  table.unary("ceil", [](Value x) { return -roundedBy(Op::Floor, -x); });
  table.unary("frac", [](Value x) { return x - roundedBy(Op::Trunc, x); });
  table.define("round", roundTo);
  table.define("nan_to_num", withoutNan);

  table.unary("log", exactLog);
  table.define("angle", angleOfReal);
  table.unary("sinc", sinc);
  table.unary("special_entr", entropy);
  table.define("logit", logit);

  table.define("atan2 arctan2", angleOfPoint);
  table.binary("xlogy", [](Value a, Value b) { return timesLogarithm(a, b, log(b)); });
  table.binary("special_xlog1py", [](Value a, Value b) { return timesLogarithm(a, b + 1, log1p(b)); });
  table.binary("ldexp", [](Value a, Value b) {
    return cast(cast(a, DType::F64) * binary(Op::Pow, 2, cast(b, DType::F64)), a.dtype());
  });
  table.binary("logaddexp2", [](Value a, Value b) {
    return logAddExp(a * std::numbers::ln2, b * std::numbers::ln2) * std::numbers::log2e;
  });
}

}  // namespace sol::pytorch
