#include "plugins/frameworks/common/fractions.h"

#include <algorithm>
#include <cmath>

namespace sol::frontend {
namespace {

// float32 holds every integer below this.
constexpr int64_t kExactIntegers = int64_t{1} << 24;
constexpr int64_t kLargestDivisor = int64_t{1} << 12;
// A scale is tried on all sizes up to this one.
constexpr int64_t kLargestScaled = int64_t{1} << 22;

std::optional<Fraction> ifSmall(Sizes& sizes, Fraction x) {
  const bool fits = x.divisor <= kLargestDivisor && sizes.less(requireShort(x.numerator), kExactIntegers) &&
                    sizes.less(-kExactIntegers, x.numerator);
  return fits ? std::optional(std::move(x)) : std::nullopt;
}

std::optional<Fraction> quotient(Sizes& sizes, const Fraction& a, const Fraction& b) {
  if (!b.numerator.isConstant() || b.numerator.constant() < 1) return std::nullopt;
  return ifSmall(sizes, {a.numerator * b.divisor, a.divisor * b.numerator.constant()});
}

Size truncated(Sizes& sizes, const Fraction& x) {
  return x.divisor > 1 && sizes.less(x.numerator, 0) ? x.numerator * -1 / x.divisor * -1 : x.numerator / x.divisor;
}

// The first size at which size * scale, rounded down, is not what the fraction gives. Both only grow, so it is enough
// to look on either side of the fraction's steps.
int64_t firstDeviation(float scale, int64_t numerator, int64_t divisor) {
  const auto agrees = [&](int64_t size) {
    return static_cast<int64_t>(scale * static_cast<float>(size)) == size * numerator / divisor;
  };
  int64_t size = 1;
  while (size < kLargestScaled && agrees(size)) {
    const int64_t step = ((size * numerator / divisor + 1) * divisor + numerator - 1) / numerator;
    if (!agrees(step - 1)) return size + 1;
    size = step;
  }
  return std::min(size, kLargestScaled);
}

}  // namespace

std::optional<Fraction> Fraction::of(double real) {
  for (int64_t divisor = 1; divisor <= kLargestDivisor; divisor *= 2) {
    const double scaled = real * static_cast<double>(divisor);
    if (!(std::abs(scaled) < kExactIntegers)) break;
    if (scaled == std::round(scaled)) return Fraction{static_cast<int64_t>(scaled), divisor};
  }
  return std::nullopt;
}

std::optional<Fraction> applyExactly(Sizes& sizes, Op op, DType result, std::span<const Fraction> operands) {
  const Fraction& a = operands.front();
  const Fraction& b = operands.back();
  // Rounding takes no quotient of small integers across an integer.
  if (op == Op::Neg) return Fraction{a.numerator * -1, a.divisor};
  if (op == Op::Floor) return Fraction{a.numerator / a.divisor};
  if (op == Op::Trunc || (op == Op::Cast && !isFloat(result) && result != DType::Bool))
    return Fraction{truncated(sizes, a)};
  if (!std::ranges::all_of(operands, &Fraction::isExact)) return std::nullopt;
  const int64_t common = std::max(a.divisor, b.divisor);
  const Size x = a.numerator * (common / a.divisor);
  const Size y = b.numerator * (common / b.divisor);
  switch (op) {
    case Op::Cast: return isFloat(result) ? ifSmall(sizes, a) : std::nullopt;
    case Op::Add: return ifSmall(sizes, {x + y, common});
    case Op::Sub: return ifSmall(sizes, {x - y, common});
    case Op::Mul: return ifSmall(sizes, {a.numerator * b.numerator, a.divisor * b.divisor});
    case Op::Div: return quotient(sizes, a, b);
    case Op::Max: return sizes.less(x, y) ? b : a;
    case Op::Min: return sizes.less(y, x) ? b : a;
    case Op::Less: return Fraction{sizes.less(x, y) ? 1 : 0};
    case Op::LessEqual: return Fraction{sizes.less(y, x) ? 0 : 1};
    case Op::Equal: return Fraction{sizes.equal(x, y) ? 1 : 0};
    default: return std::nullopt;
  }
}

Size scaledSize(Sizes& sizes, const Size& size, float scale) {
  if (scale == std::round(scale)) return size * countOf(scale);
  for (int64_t divisor = 2; divisor <= kLargestDivisor && !size.isConstant(); ++divisor) {
    const double numerator = std::round(double{scale} * static_cast<double>(divisor));
    if (static_cast<float>(numerator / static_cast<double>(divisor)) != scale) continue;
    if (sizes.less(size, firstDeviation(scale, countOf(numerator), divisor)))
      return size * countOf(numerator) / divisor;
    break;
  }
  return countOf(scale * static_cast<float>(sizes.fix(size)));
}

}  // namespace sol::frontend
