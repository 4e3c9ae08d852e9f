// Reductions, and the normalisations that are built on them.
#include <algorithm>

#include "plugins/frameworks/pytorch/call.h"
#include "sdk/error.h"

namespace sol::pytorch {
namespace {

// `body` keeps the reduced dimensions.
Value reduction(Call& c, Value x, const std::function<Value(Value, const Axes&)>& body) {
  Axes axes = c.has("dim") ? c.axes("dim", x.rank()) : Axes{};
  if (axes.empty()) axes = ir::axesBetween(0, x.rank());
  std::ranges::sort(axes);
  const Value result = body(x, axes);
  Shape shape;
  for (int i = 0; i < x.rank(); ++i) {
    if (!std::ranges::binary_search(axes, i)) shape.push_back(x.shape()[i]);
  }
  return c.flag("keepdim") ? result : reshape(result, shape);
}

Value simple(Call& c, Op op, Value x) {
  return reduction(c, x, [&](Value whole, const Axes& axes) { return reduce(op, whole, axes); });
}

Value variance(Call& c) {
  return reduction(c, c.promoted(), [&](Value x, const Axes& axes) {
    const Value centred = x - mean(x, axes);
    const Value squares = reduce(Op::ReduceSum, centred * centred, axes);
    const Value count = cast(extent(c.graph, product(pick(x.shape(), axes))), c.dtype);
    const Value freedom = count - c.promoted("correction", c.flag("unbiased", true) ? 1 : 0);
    return squares / elementwise(Op::Max, {freedom, number(x, 0)});
  });
}

// The first position of the extreme, where NaN beats every number.
Value positionOf(Call& c, Op op) {
  if (!c.has("dim") && c.flag("keepdim")) fail(SOL_UNSUPPORTED, "keepdim is supported only with dim");
  return reduction(c, c.has("dim") ? c.tensor() : c.view(c.tensor(), {-1}), [&](Value x, const Axes& axes) {
    const Value found =
        make(Op::Or, {elementwise(Op::Equal, {x, reduce(op, x, axes)}), make(Op::Not, {make(Op::Equal, {x, x})})});
    const Value position = iota(c.graph, x.shape(), axes.at(0));
    return reduce(Op::ReduceMin, select(found, position, extent(c.graph, x.shape()[axes[0]])), axes);
  });
}

Results extreme(Call& c, Op op) {
  if (c.has("other")) return c.elementwise(combinerOf(op), {c.promoted(), c.promoted("other")});
  Results results = simple(c, op, c.tensor());
  if (c.results == 2) results.push_back(positionOf(c, op));
  return results;
}

Value logSoftmax(Call& c) {
  const Value x = c.promoted();
  const Axes axes{c.axis("dim", x.rank())};
  const Value shifted = x - reduce(Op::ReduceMax, x, axes);
  return shifted - make(Op::Log, {reduce(Op::ReduceSum, make(Op::Exp, {shifted}), axes)});
}

// One value for each channel, which is dimension 1 of `x`.
Value perChannel(Call& c, Value values, Value x) {
  Shape shape(x.rank() - 1, 1);
  shape.at(0) = x.shape()[1];
  return c.view(values, shape);
}

Value affine(Call& c, Value x, const std::function<Value(Value)>& shaped) {
  if (c.has("weight")) x = c.elementwise(Op::Mul, {x, shaped(c.tensor("weight"))});
  return c.has("bias") ? c.elementwise(Op::Add, {x, shaped(c.tensor("bias"))}) : x;
}

Axes normalizedAxes(Call& c, Value x) {
  const Shape shape = c.shape("normalized_shape");
  Axes axes = ir::axesBetween(x.rank() - static_cast<int>(shape.size()), x.rank());
  for (size_t i = 0; i < axes.size(); ++i) c.sizes.requireEqual(shape[i], x.shape().at(axes[i]));
  return axes;
}

Value layerNorm(Call& c) {
  const Value x = c.tensor("input");
  const Axes axes = normalizedAxes(c, x);
  return affine(c, make(Op::Normalize, {x, c.promoted("eps", 1e-5)}, {axes.begin(), axes.end()}), std::identity());
}

Value rmsNorm(Call& c) {
  const Value x = c.tensor("input");
  const Value power = mean(x * x, normalizedAxes(c, x));
  return affine(c, x / make(Op::Sqrt, {power + c.promoted("eps", 0x1p-23)}), std::identity());
}

Value groupNorm(Call& c) {
  const Value x = c.tensor("input");
  const int64_t groups = c.integer("num_groups", 1);
  Shape grouped = x.shape();
  grouped.at(1) = grouped.at(1) / groups;
  grouped.insert(grouped.begin() + 1, groups);
  const Axes axes = ir::axesBetween(2, x.rank() + 1);
  const Value normal = make(Op::Normalize, {c.view(x, grouped), c.promoted("eps", 1e-5)}, {axes.begin(), axes.end()});
  return affine(c, reshape(normal, x.shape()), [&](Value values) { return perChannel(c, values, x); });
}

// The factor is worked out once for each channel, so a convolution's epilogue gets three cheap steps.
Value batchNorm(Call& c) {
  if (c.flag("training")) fail(SOL_UNSUPPORTED, "it uses the batch's own statistics, as in training mode");
  c.ignore("momentum");
  const Value x = c.tensor("input");
  const Value spread = c.tensor("running_var");
  const Value deviation = make(Op::Sqrt, {spread + c.promoted("eps")});
  const Value factor = c.promoted("weight", 1) / deviation;
  const Value centred = x - perChannel(c, c.tensor("running_mean"), x);
  const Value scaled = centred * perChannel(c, factor, x);
  return c.has("bias") ? scaled + perChannel(c, c.tensor("bias"), x) : scaled;
}

}  // namespace

void addReductions(Operators& table) {
  table["sum"] = {
      [](Call& c) { return simple(c, c.dtype == DType::Bool ? Op::ReduceMax : Op::ReduceSum, c.promoted()); }};
  table["mean"] = {[](Call& c) { return reduction(c, c.promoted(), ir::mean); }};
  table["amax"] = table["max"] = {[](Call& c) { return extreme(c, Op::ReduceMax); }};
  table["amin"] = table["min"] = {[](Call& c) { return extreme(c, Op::ReduceMin); }};
  table["argmax"] = {[](Call& c) { return positionOf(c, Op::ReduceMax); }};
  table["argmin"] = {[](Call& c) { return positionOf(c, Op::ReduceMin); }};
  table["any"] = {[](Call& c) { return cast(simple(c, Op::ReduceMax, cast(c.tensor(), DType::Bool)), c.dtype); }};
  table["all"] = {[](Call& c) { return cast(simple(c, Op::ReduceMin, cast(c.tensor(), DType::Bool)), c.dtype); }};
  table["var"] = {variance};
  table["std"] = {[](Call& c) { return make(Op::Sqrt, {variance(c)}); }};
  table["softmax"] = {[](Call& c) { return make(Op::Softmax, {c.promoted()}, {c.axis("dim", c.tensor().rank())}); }};
  table["log_softmax"] = {logSoftmax};
  table["layer_norm"] = {layerNorm};
  table["rms_norm"] = {rmsNorm};
  table["group_norm"] = {groupNorm};
  table["batch_norm"] = {batchNorm};
}

}  // namespace sol::pytorch
