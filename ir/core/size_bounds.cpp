// What can be proved about the range of a size.
#include <algorithm>
#include <cmath>
#include <limits>

#include "ir/core/size.h"

namespace sol::ir {
namespace {

using Kind = Size::Atom::Kind;

// Wide enough to hold every int64_t exactly.
using Bound = long double;
constexpr Bound kInfinity = std::numeric_limits<Bound>::infinity();

struct Interval {
  Bound low;
  Bound high;
};

Interval operator*(Interval a, Interval b) {
  const auto times = [](Bound x, Bound y) { return x == 0 || y == 0 ? 0 : x * y; };
  const auto corners = {times(a.low, b.low), times(a.low, b.high), times(a.high, b.low), times(a.high, b.high)};
  return {std::min(corners), std::max(corners)};
}

Interval rangeOf(const Size& size);

Interval rangeOf(const Size::Atom& atom) {
  if (atom.kind == Kind::Symbol) return {1, kInfinity};
  const Interval a = rangeOf(atom.a);
  if (atom.kind == Kind::Index) return {0, std::max<Bound>(a.high - 1, 0)};
  const Interval b = rangeOf(atom.b);
  if (atom.kind == Kind::Min) return {std::min(a.low, b.low), std::min(a.high, b.high)};
  if (atom.kind == Kind::Max) return {std::max(a.low, b.low), std::max(a.high, b.high)};
  const Bound least = std::max<Bound>(b.low, 1);
  const Bound most = std::max<Bound>(b.high, 1);
  return {std::floor(a.low / (a.low < 0 ? least : most)), a.high < 0 ? -1 : std::floor(a.high / least)};
}

Interval rangeOf(const Size& size) {
  Interval sum{static_cast<Bound>(size.offset()), static_cast<Bound>(size.offset())};
  for (const Size::Term& term : size.terms()) {
    Interval product{static_cast<Bound>(term.coefficient), static_cast<Bound>(term.coefficient)};
    for (const Size::Factor& factor : term.factors) product = product * rangeOf(*factor);
    sum = {sum.low + product.low, sum.high + product.high};
  }
  return sum;
}

bool hasIndex(const Size& size) {
  return size.mentions([](const Size::Atom& atom) { return atom.kind == Kind::Index; });
}

// An upper or lower bound, with each index replaced by an end of its range. Unlike an interval it keeps the symbols,
// which can cancel.
Size extreme(const Size& size, bool highest) {
  Size sum = size.offset();
  for (const Size::Term& term : size.terms()) {
    const bool monotone = std::ranges::all_of(term.factors, [](auto& factor) { return rangeOf(*factor).low >= 0; });
    const bool up = highest == (term.coefficient > 0);
    Size product = term.coefficient;
    for (const Size::Factor& factor : term.factors) {
      Size bound(Size::Term{1, {factor}});
      if (monotone && factor->kind == Kind::Index) {
        bound = up ? extreme(factor->a, true) - 1 : 0;
      } else if (monotone && factor->kind == Kind::Div && hasIndex(factor->a) && !hasIndex(factor->b)) {
        bound = up ? extreme(factor->a, true) / factor->b : 0;
      }
      product = product * bound;
    }
    sum = sum + product;
  }
  return sum;
}

}  // namespace

bool provablyNonNegative(const Size& size) {
  if (size.isConstant()) return size.offset() >= 0;
  return rangeOf(size).low >= 0 || (hasIndex(size) && rangeOf(extreme(size, false)).low >= 0);
}

}  // namespace sol::ir
