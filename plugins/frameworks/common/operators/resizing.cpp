#include "plugins/frameworks/common/operators/resizing.h"

#include <cmath>

namespace sol::frontend {
namespace {

constexpr double kMostTaps = 256;

Value weightAt(Value d, const Interpolation& how) {
  if (!how.cubic) return larger(1 - d, 0);
  const double a = how.slope;
  return select(less(d, 1), (d * (a + 2) - (a + 3)) * d * d + 1,
                select(less(d, 2), ((d * a - 5 * a) * d + 8 * a) * d - 4 * a, 0));
}

}  // namespace

// Converts through i32, which processors can do a vector at a time.
Value picked(Value x, int axis, Value positions) {
  return lookUp(x, axis, cast(cast(positions, DType::I32), DType::I64));
}

Value interpolated(Value x, int axis, Value positions, const Interpolation& how) {
  const double support = std::ceil((how.cubic ? 2 : 1) * how.stretch);
  require(support >= 1 && 2 * support <= kMostTaps, "it shrinks too much at once");
  const Value size = cast(extent(*x.graph, x.shape()[axis]), positions.dtype());
  std::vector<std::pair<Value, Value>> taps;
  Value total = number(positions, 0);
  for (int offset = 1 - static_cast<int>(support); offset <= support; ++offset) {
    const Value place = floor(positions) + offset;
    Value weight = weightAt(abs(place - positions) / how.variableStretch.value_or(number(positions, how.stretch)), how);
    if (how.staysInside) weight = select(lessEqual(0, place) & less(place, size), weight, 0);
    taps.emplace_back(place, weight);
    total = total + weight;
  }
  std::optional<Value> sum;
  for (auto [place, weight] : taps) {
    if (how.staysInside || how.stretch != 1) weight = weight / select(equal(total, 0), 1, total);
    // Zero times an infinity would be NaN.
    const Value factor = along(cast(weight, x.dtype()), axis, x.rank());
    const Value term = select(equal(factor, 0), 0, picked(x, axis, place) * factor);
    sum = sum ? *sum + term : term;
  }
  return sum.value_or(x);
}

}  // namespace sol::frontend
