#include "plugins/frameworks/common/operators/arithmetic.h"

#include <algorithm>
#include <cmath>

namespace sol::frontend {
namespace {

Value operandOf(Value x, size_t i) { return {x.graph, x.node().operands.at(i)}; }

// Looks through broadcasts and reshapes.
Value unstretched(Value x) {
  while (x.node().op == Op::Broadcast || x.node().op == Op::Reshape) x = operandOf(x, 0);
  return x;
}

// Exporters spell layer norm out as (x - mean(x)) / sqrt(mean((x - mean(x))^2) + epsilon). Nodes are interned, so this
// guesses the parts, builds that formula from them, and compares.
std::optional<Value> normalization(Value a, Value b) {
  if (a.node().op != Op::Sub || b.node().op != Op::Sqrt || operandOf(b, 0).node().op != Op::Add) return std::nullopt;
  const Value x = operandOf(a, 0);
  const Value epsilon = operandOf(operandOf(b, 0), 1);
  const Value scalar = epsilon.node().op == Op::Constant ? number(x, epsilon.node().value.real) : unstretched(epsilon);
  if (product(scalar.shape()) != 1 || x.rank() == 0 || x.dtype() != b.dtype() || scalar.rank() > x.rank())
    return std::nullopt;
  const Axes axes{x.rank() - 1};
  const Value centred = x - mean(x, axes);
  if (centred.id != a.id || sqrt(mean(centred * centred, axes) + scalar).id != b.id) return std::nullopt;
  return make(Op::Normalize, {x, reshape(scalar, {})}, {axes[0]});
}

}  // namespace

Value tangent(Value x) { return sine(x) / cosine(x); }

Value sign(Value x) {
  const Value usual = cast(less(0, x), x.dtype()) - cast(less(x, 0), x.dtype());
  return isFloat(x.dtype()) ? detached(select(isNan(x), x, usual)) : usual;
}

Value elu(Value x, Value alpha) { return select(less(0, x), x, expm1(select(less(0, x), 0, x)) * alpha); }

Value limited(Value x, Value low, Value high) {
  if (!isFloat(x.dtype())) return smaller(larger(x, low), high);
  const Value y = elementwise(Op::Clamp, {x, low, high});
  return customGradient(y, select(lessEqual(y, low) | lessEqual(high, y), 0, x));
}

Value power(Call& c, Value base, Value exponent) {
  const Shape shape = c.sizes.commonShape({base.shape(), exponent.shape()});
  base = broadcast(base, shape);
  if (!isFloat(base.dtype())) {
    if (!isFloat(exponent.dtype())) return integerPower(base, broadcast(cast(exponent, base.dtype()), shape));
    return cast(binary(Op::Pow, cast(base, DType::F64), cast(exponent, DType::F64)), base.dtype());
  }
  exponent = cast(exponent, base.dtype());
  if (product(exponent.shape()) != 1 || !c.folding.knows(exponent)) return binary(Op::Pow, base, exponent);
  const double value = c.folding.realsOf(exponent).front();
  if (value == 0.5) return sqrt(base);
  if (value == -0.5) return 1 / sqrt(base);
  if (value != std::round(value) || value == 0 || std::abs(value) > 4) return binary(Op::Pow, base, exponent);
  Value result = base;
  for (int i = 1; i < std::abs(value); ++i) result = result * base;
  return value < 0 ? 1 / result : result;
}

Value folded(Call& c, Op op) {
  Value result = c[0];
  for (size_t i = 1; i < c.operands.size(); ++i) result = c.binary(op, result, c[i]);
  return result;
}

Value quotient(Call& c, Value a, Value b) {
  const std::optional<Value> whole = normalization(a, b);
  return whole ? *whole : c.binary(Op::Div, a, b);
}

Axes settled(Axes axes) {
  std::ranges::sort(axes);
  axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
  return axes;
}

Value total(Op op, Value x, const Axes& axes) { return axes.empty() || x.rank() == 0 ? x : reduce(op, x, axes); }

Value average(Value x, const Axes& axes) { return axes.empty() || x.rank() == 0 ? x : mean(x, axes); }

Value logSumExp(Value x, const Axes& axes) {
  const Value largest = total(Op::ReduceMax, x, axes);
  const Value shift = detached(select(isInfinite(largest), 0, largest));
  return log(total(Op::ReduceSum, exp(x - shift), axes)) + shift;
}

Value placeOfExtreme(Value x, int axis, bool largest, bool last) {
  const Value found = equal(x, reduce(largest ? Op::ReduceMax : Op::ReduceMin, x, {axis})) | isNan(x);
  const Value places = select(found, iota(*x.graph, x.shape(), axis), last ? 0 : kMaxElements);
  return reduce(last ? Op::ReduceMax : Op::ReduceMin, places, {axis});
}

Value carefulLog(Value x) {
  const auto bare = [&](Value y) {
    while (y.node().op == Op::Cast && isFloat(operandOf(y, 0).dtype())) y = operandOf(y, 0);
    return y;
  };
  const Value sum = bare(x);
  if (sum.node().op != Op::ReduceSum || bare(operandOf(sum, 0)).node().op != Op::Exp) return log(x);
  const Value terms = bare(operandOf(sum, 0));
  const Value isOne = equal(operandOf(terms, 0), 0);
  const Axes axes = axesOf(sum.node());
  const Value ones = reduce(Op::ReduceSum, cast(isOne, terms.dtype()), axes);
  const Value rest = reduce(Op::ReduceSum, select(isOne, 0, terms), axes);
  return customGradient(cast(select(less(0, ones), log1p(rest + (ones - 1)), log(rest)), x.dtype()), log(x));
}

Value logSoftmax(Value x, int axis) {
  const Value shifted = x - detached(reduce(Op::ReduceMax, x, {axis}));
  return shifted - carefulLog(reduce(Op::ReduceSum, exp(shifted), {axis}));
}

Value running(Op op, Value x, int axis, bool exclusive, bool reverse) {
  if (x.shape()[axis] == 0) return x;
  if (reverse) return flip(running(op, flip(x, axis), axis, exclusive, false), axis);
  if (exclusive) x = padAxis(x, axis, 1, x.shape()[axis], number(x, op == Op::ScanProduct ? 1 : 0));
  return make(op, {x}, {axis});
}

std::vector<Value> firstInOrder(Call& c, Value x, int axis, const Size& count, bool descending) {
  require(!c.sizes.less(count, 0) && !c.sizes.less(x.shape()[axis], count), "it asks for more elements than there are");
  const Value places = sortedPositions(x, axis, descending, count);
  return {gather(x, coordinatesAlong(places, axis)), places};
}

}  // namespace sol::frontend
