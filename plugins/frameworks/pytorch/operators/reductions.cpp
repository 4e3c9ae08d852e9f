#include <algorithm>
#include <cmath>

#include "ir/library/layers.h"
#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

using Body = std::function<Value(Value, const Axes&)>;

// `body` keeps the reduced dimensions.
Value reduction(Call& c, Value x, const Body& body) {
  Axes axes = c.has("dim") ? c.axes("dim", x.rank()) : Axes{};
  if (axes.empty() || x.rank() == 0) axes = ir::axesBetween(0, x.rank());
  std::ranges::sort(axes);
  const Value result = body(x, axes);
  return c.flag("keepdim") ? result : withoutAxes(result, axes);
}

Value simple(Call& c, Op op, Value x) {
  if (x.dtype() == DType::Bool && op == Op::ReduceSum) op = Op::ReduceMax;
  if (x.dtype() == DType::Bool && op == Op::ReduceProduct) op = Op::ReduceMin;
  return reduction(c, x, [&](Value whole, const Axes& axes) { return reduce(op, whole, axes); });
}

// For these operators, an empty list of dimensions reduces none.
Value truth(Call& c, Op op) {
  const Value x = cast(c.tensor(), DType::Bool);
  c.ignore("keepdim");
  return cast(c.has("dim") && c.list("dim").empty() ? x : simple(c, op, x), c.dtype);
}

// PyTorch raises if there is no element.
Value extremeOf(Op op, Value x, const Axes& axes) {
  for (const int axis : axes) x.graph->assume(x.shape()[axis] - 1);
  return reduce(op, x, axes);
}

// The first position of the extreme, where NaN beats every number.
Value positionOf(Call& c, Op op) {
  return reduction(c, c.tensor(), [&](Value x, const Axes& axes) {
    const Value position =
        axes.size() == 1 ? iota(c.graph, x.shape(), axes[0]) : reshape(ramp(c.graph, product(x.shape())), x.shape());
    const Value found = equal(x, extremeOf(op, x, axes)) | isNan(x);
    return reduce(Op::ReduceMin, select(found, position, static_cast<double>(kMaxElements)), axes);
  });
}

Results extreme(Call& c, Op op, bool withPosition) {
  if (c.has("other")) return c.elementwise(combinerOf(op), {c.promoted(), c.promoted("other")});
  Results results = reduction(c, c.tensor(), [&](Value x, const Axes& axes) { return extremeOf(op, x, axes); });
  if (!withPosition) return results;
  results.push_back(positionOf(c, op));
  // The gradient goes to the position that it reports, and is not shared among ties.
  results[0] = customGradient(
      results[0], reduction(c, c.tensor(), [&](Value x, const Axes& axes) {
        return axes.empty() ? x
                            : gather(x, coordinatesAlong(reshape(results[1], reduce(op, x, axes).shape()), axes[0]));
      }));
  return results;
}

// PyTorch gives norms and deviations no slope at 0, where that of their formula is infinite.
Value levelAtZero(Value x, const std::function<Value(Value)>& function) {
  return function(customGradient(x, select(equal(x, 0), 0, x)));
}

// A power of two near the largest magnitude, by which dividing is exact.
Value unitOf(Value x, const Axes& axes) {
  if (x.dtype() != DType::F32) return number(x, 1);
  const Value peak = smaller(larger(reduce(Op::ReduceMax, abs(detached(x)), axes), 0x1p-126), 0x1p126);
  return bitcast(binary(Op::And, bitcast(peak, DType::I32), 0x7f800000), DType::F32);
}

// PyTorch takes these in float64. To do as well in float32, the squares are of numbers near 1, and of the distances
// from one element, so that they neither overflow nor cancel.
Value spreadOf(Call& c, bool squared) {
  return reduction(c, c.promoted(), [&](Value x, const Axes& axes) {
    const Value freedom =
        c.count(product(pick(x.shape(), axes))) - c.promoted("correction", c.flag("unbiased", true) ? 1 : 0);
    const auto variance = [&](Value of) {
      const Value shifted = of - detached(ir::firstAlong(of, axes));
      const Value centred = shifted - mean(shifted, axes);
      return reduce(Op::ReduceSum, centred * centred, axes) / larger(freedom, 0);
    };
    const Value unit = unitOf(x, axes);
    const Value scaled = variance(x * (1 / unit));
    return squared ? customGradient(scaled * unit * unit, variance(x)) : levelAtZero(scaled, ir::sqrt) * unit;
  });
}

Value vectorNorm(Value x, const Axes& axes, double p) {
  if (std::isinf(p))
    return p > 0 ? larger(reduce(Op::ReduceMax, abs(x), axes), 0) : reduce(Op::ReduceMin, abs(x), axes);
  if (p == 0 || p == 1) return reduce(Op::ReduceSum, p == 0 ? cast(~equal(x, 0), x.dtype()) : abs(x), axes);
  if (p == 2) return levelAtZero(reduce(Op::ReduceSum, x * x, axes), ir::sqrt);
  const Value powers = levelAtZero(abs(x), [&](Value size) { return binary(Op::Pow, size, p); });
  return levelAtZero(reduce(Op::ReduceSum, powers, axes), [&](Value sum) { return binary(Op::Pow, sum, 1 / p); });
}

Value norm(Call& c, Value whole) {
  const double p = c.literal(c.which({"ord", "p"}), 2);
  require(!c.tracked || p != 0, "PyTorch tracks the norm of order 0, and then gives it no gradient");
  return reduction(c, whole, [&](Value x, const Axes& axes) { return vectorNorm(x, axes, p); });
}

// By |a|^2 + |b|^2 - 2 a b, which is a matmul. A distance of 0 passes on no gradient.
Value euclideanDistances(Call& c, Value a, Value b) {
  const auto squares = [](Value x) { return reduce(Op::ReduceSum, x * x, {x.rank() - 1}); };
  const Value products = matmul(c.sizes, a, swapLastAxes(b));
  const Value sum =
      c.elementwise(Op::Add, {c.elementwise(Op::Add, {products * -2, squares(a)}), swapLastAxes(squares(b))});
  const Value lengths = sqrt(larger(sum, 0));
  return withSlope(lengths, sum, select(equal(lengths, 0), 0, 0.5 / lengths));
}

Value distances(Call& c) {
  constexpr int64_t kMostDirectPoints = 25;  // With more, PyTorch takes the matmul unless the caller chooses.
  const int64_t mode = c.integer("compute_mode", 0);
  const Value a = c.tensor("x1");
  const Value b = c.tensor("x2");
  const auto hasMany = [&](Value x) { return c.sizes.less(kMostDirectPoints, x.shape().at(x.rank() - 2)); };
  if (c.literal("p", 2) == 2 && (mode == 1 || (mode == 0 && (hasMany(a) || hasMany(b)))))
    return euclideanDistances(c, a, b);
  const Value gaps = c.elementwise(Op::Sub, {withAxis(a, a.rank() - 1), withAxis(b, b.rank() - 2)});
  const Axes last{gaps.rank() - 1};
  const Value lengths = vectorNorm(gaps, last, c.literal("p", 2));
  if (!std::isinf(c.literal("p", 2))) return withoutAxes(lengths, last);
  // Unlike in a norm, each of several largest gaps gets the whole gradient.
  const Value largest = select(equal(abs(gaps), lengths), abs(gaps), 0);
  return withoutAxes(customGradient(lengths, reduce(Op::ReduceSum, largest, last)), last);
}

Value cosineSimilarity(Call& c) {
  const auto [a, b] = c.pair("x1", "x2");
  require(a.rank() > 0, "scalars are not supported");
  const Axes axes{c.axis("dim", a.rank(), 1)};
  const auto unit = [&](Value x) {
    const Value length = vectorNorm(x, axes, 2);
    return x / customGradient(larger(length, c.promoted("eps", 1e-8)), length);  // Autograd does not see the bound.
  };
  return withoutAxes(reduce(Op::ReduceSum, unit(a) * unit(b), axes), axes);
}

}  // namespace

void addReductions(Operators& table) {
  table.define("sum", [](Call& c) { return simple(c, Op::ReduceSum, c.promoted()); });
  table.define("nansum", [](Call& c) { return simple(c, Op::ReduceSum, select(isNan(c.tensor()), 0, c.promoted())); });
  table.define("prod", [](Call& c) { return simple(c, Op::ReduceProduct, c.promoted()); });
  table.define("count_nonzero", [](Call& c) { return simple(c, Op::ReduceSum, cast(~equal(c.tensor(), 0), c.dtype)); });
  table.define("mean", [](Call& c) { return reduction(c, c.promoted(), ir::mean); });
  table.define("amax max", [](Call& c) { return extreme(c, Op::ReduceMax, c.results == 2); });
  table.define("amin min", [](Call& c) { return extreme(c, Op::ReduceMin, c.results == 2); });
  table.define("aminmax", [](Call& c) {
    return Results{extreme(c, Op::ReduceMin, false)[0], extreme(c, Op::ReduceMax, false)[0]};
  });
  table.define("argmax", [](Call& c) { return positionOf(c, Op::ReduceMax); });
  table.define("argmin", [](Call& c) { return positionOf(c, Op::ReduceMin); });
  table.define("any _is_any_true", [](Call& c) { return truth(c, Op::ReduceMax); });
  table.define("all _is_all_true", [](Call& c) { return truth(c, Op::ReduceMin); });
  table.define("var", [](Call& c) { return spreadOf(c, true); });
  table.define("std", [](Call& c) { return spreadOf(c, false); });
  table.define("var_mean", [](Call& c) { return Results{spreadOf(c, true), reduction(c, c.promoted(), ir::mean)}; });
  table.define("std_mean", [](Call& c) { return Results{spreadOf(c, false), reduction(c, c.promoted(), ir::mean)}; });
  table.define("logsumexp", [](Call& c) { return reduction(c, c.promoted(), logSumExp); });
  table.define("linalg_vector_norm norm", [](Call& c) { return norm(c, c.promoted()); });
  table.define("cdist _cdist_forward", distances);
  table.define("cosine_similarity", cosineSimilarity);
  table.define("dist", [](Call& c) {
    const auto [a, b] = c.pair();
    return norm(c, a - b);
  });
  table.define("_weight_norm", [](Call& c) {
    const Value v = c.tensor("v");
    Axes axes = ir::axesBetween(0, v.rank());
    if (c.integer("dim", 0) != -1) std::erase(axes, c.axis("dim", v.rank()));
    return v * (c.tensor("g") / vectorNorm(v, axes, 2));
  });
}

}  // namespace sol::pytorch
