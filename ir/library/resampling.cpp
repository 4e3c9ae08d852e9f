#include "ir/library/resampling.h"

#include <cmath>

#include "ir/library/arrays.h"
#include "ir/library/functions.h"

namespace sol::ir {
namespace {

struct Tap {
  Value position;
  Value weight;
};

// Keys's kernel, at a distance from 0 to 1 and from 1 to 2.
Value cubicNear(Value d, double a) { return (d * (a + 2) - (a + 3)) * d * d + 1; }
Value cubicFar(Value d, double a) { return ((d * a - 5 * a) * d + 8 * a) * d - 4 * a; }

std::vector<Tap> tapsAround(Value position, Filter filter) {
  if (filter == Filter::Nearest) return {{make(Op::Round, {position}), number(position, 1)}};
  const Value below = floor(position);
  const Value t = position - below;
  if (filter == Filter::Linear) return {{below, 1 - t}, {below + 1, t}};
  constexpr double kSlope = -0.75;
  return {{below - 1, cubicFar(t + 1, kSlope)},
          {below, cubicNear(t, kSlope)},
          {below + 1, cubicNear(1 - t, kSlope)},
          {below + 2, cubicFar(2 - t, kSlope)}};
}

// Through 32 bits, which processors convert a vector at a time.
Value indexOf(Value position) { return cast(cast(position, DType::I32), DType::I64); }

Value sumOf(const std::vector<Tap>& taps, const std::function<Value(const Tap&)>& term) {
  Value sum = term(taps.front());
  for (size_t i = 1; i < taps.size(); ++i) sum = sum + term(taps[i]);
  return sum;
}

}  // namespace

Value resample(Value x, int axis, Value positions, Filter filter) {
  return sumOf(tapsAround(positions, filter), [&](const Tap& tap) {
    return lookUp(x, axis, indexOf(tap.position)) * along(tap.weight, axis, x.rank());
  });
}

Value resampleSmoothly(Value x, int axis, const Size& size, double step, Filter filter) {
  Graph& graph = *x.graph;
  const double stretch = std::max(step, 1.0);
  const double support = (filter == Filter::Cubic ? 2 : 1) * stretch;
  const Value centre = (cast(ramp(graph, size, 1, 2), x.dtype()) + 0.5) * step;
  const Value tap = cast(ramp(graph, static_cast<int64_t>(std::ceil(support)) * 2 + 1, 0, 2), x.dtype());
  const Value position = larger(floor(centre - support + 0.5), 0) + tap;
  const Value d = abs(position - centre + 0.5) / stretch;
  Value weight = larger(1 - d, 0);
  if (filter == Filter::Cubic)
    weight = select(less(d, 1), cubicNear(d, -0.5), select(less(d, 2), cubicFar(d, -0.5), 0));
  weight = select(less(position, cast(extent(graph, x.shape()[axis]), x.dtype())), weight, 0);
  Shape shape = weight.shape();
  shape.resize(x.rank() + 1 - axis, 1);
  const Value total = reduce(Op::ReduceSum, weight, {0});  // 0 where a scale reaches past the image.
  // The taps are as many as the widest filter has. Zero times an infinity in the others would be NaN.
  const Value end = smaller(floor(centre + support + 0.5), cast(extent(graph, x.shape()[axis]), x.dtype()));
  const Value read = select(reshape(less(position, end), shape), lookUp(x, axis, indexOf(position)), 0);
  const Value terms = read * reshape(weight / select(equal(total, 0), 1, total), shape);
  return withoutAxes(reduce(Op::ReduceSum, terms, {axis}), {axis});
}

Value sampleAt(Value x, const std::vector<Value>& positions, Filter filter,
               const std::function<Value(Value position, int axis)>& bound) {
  Shape shape = positions.at(0).shape();
  shape[1] = x.shape()[1];
  std::vector coordinates{iota(*x.graph, shape, 0), iota(*x.graph, shape, 1)};
  coordinates.resize(x.rank());
  const std::function<Value(int)> from = [&](int axis) {
    if (axis == x.rank()) return gather(x, coordinates);
    return sumOf(tapsAround(positions.at(axis - 2), filter), [&](const Tap& tap) {
      const Value position = bound(tap.position, axis);
      const Value inside = lessEqual(0, position) & less(position, cast(extent(*x.graph, x.shape()[axis]), x.dtype()));
      coordinates[axis] = broadcast(indexOf(position), shape);
      return select(inside, from(axis + 1), 0) * tap.weight;
    });
  };
  return from(2);
}

}  // namespace sol::ir
