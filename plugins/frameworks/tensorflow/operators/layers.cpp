// Convolutions, pools, batch norm and resizing.
#include "plugins/frameworks/common/operators/resizing.h"
#include "plugins/frameworks/common/operators/windows.h"
#include "plugins/frameworks/tensorflow/table.h"

namespace sol::tensorflow {
namespace {

// An image's dimensions in the IR's order: batch, channel, and the others.
Axes orderOf(Call& c, int rank) {
  require(rank > 1, "its input has too few dimensions");
  Axes order = ir::axesBetween(0, rank);
  if (c.choice("data_format", "NHWC NDHWC NCHW NCDHW").ends_with('C'))
    std::rotate(order.begin() + 1, order.end() - 1, order.end());
  return order;
}

Value onImage(Call& c, Value x, const std::function<Value(Value)>& body) {
  const Axes order = orderOf(c, x.rank());
  return permute(body(permute(x, order)), inverse(order));
}

Shape spatialOf(Call& c, const char* name, int rank) {
  const Shape all = pick(c.perDimension(name, rank, 1), orderOf(c, rank));
  if (all[0] != 1 || all[1] != 1) fail(SOL_UNSUPPORTED, "its {} must be 1 for the batch and the channels", name);
  return between(all, 2, rank);
}

Sweep sweepOf(Call& c, const Shape& extents) {
  const int rank = static_cast<int>(extents.size()) + 2;
  const Shape pads = c.perDimension("explicit_paddings", 2 * rank, 0);
  Sweep sweep{{extents, spatialOf(c, "strides", rank), spatialOf(c, "dilations", rank)}};
  const Axes order = orderOf(c, rank);
  for (int i = 2; i < rank; ++i) {
    sweep.padding.push_back(pads[2 * order[i]]);
    sweep.after.push_back(pads[2 * order[i] + 1]);
  }
  if (c.choice("padding", "VALID SAME EXPLICIT") == "SAME") sweep.fit = Sweep::Fit::SameUpper;
  return sweep;
}

// From [taps..., inputs, outputs] to [outputs, inputs, taps...].
Value filtersOf(Value weights) {
  Axes order = ir::axesBetween(0, weights.rank() - 2);
  order.insert(order.begin(), {weights.rank() - 1, weights.rank() - 2});
  return permute(weights, order);
}

Value convolution(Call& c, Value weights) {
  const Value filters = filtersOf(weights);
  return onImage(c, c[0], [&](Value x) {
    const int64_t groups = c.sizes.fix(x.shape()[1]) / std::max<int64_t>(c.sizes.fix(filters.shape()[1]), 1);
    return convolved(c, x, filters, sweepOf(c, between(filters.shape(), 2, filters.rank())), groups);
  });
}

Value depthwise(Call& c) {
  const Shape& s = c[1].shape();
  return convolution(c, reshape(c[1], {s[0], s[1], 1, s[2] * s[3]}));
}

Value transposed(Call& c) {
  const Value filters = filtersOf(c[1]);
  for (const Size& size : filters.shape()) c.sizes.fix(size);
  const Shape wanted = pick(usable(c, c.sizesIn(0)), orderOf(c, filters.rank()));
  Sweep sweep = sweepOf(c, between(filters.shape(), 2, filters.rank()));
  const Shape shape = sweep.settle(c, wanted);
  c.sizes.requireEqual(wanted[1], filters.shape()[1]);
  return onImage(c, c[2], [&](Value x) {
    for (int axis = 0; axis < x.rank(); ++axis)
      c.sizes.requireEqual(x.shape()[axis], axis == 1 ? filters.shape()[0] : shape[axis]);
    return transposedConvolution(x, filters, sweep, 1, between(wanted, 2, x.rank()));
  });
}

Value pool(Call& c, bool averages) {
  return onImage(c, c[0], [&](Value x) {
    const Sweep sweep = sweepOf(c, spatialOf(c, "ksize", x.rank()));
    return averages ? averaged(c, x, sweep, false) : pooled(c, Op::PoolMax, x, sweep);
  });
}

Results batchNorm(Call& c) {
  c.narrows = false;
  const Value x = c[0];
  const int axis = orderOf(c, x.rank())[1];
  const Value epsilon = c.scalar("epsilon", 1e-4, x);
  const double share = c.real("exponential_avg_factor", 1);
  if (!c.flag("is_training", true))
    return {cast(standardized(c, x, axis, c[1], c[2], {c[3], c[4]}, epsilon), c.raw(0).dtype()), c[3], c[4]};
  Axes others = ir::axesBetween(0, x.rank());
  others.erase(others.begin() + axis);
  const auto [middle, variance, scale, scaledVariance] = momentsOf(x, others);
  const Value count = c.count(product(pick(x.shape(), others)), x.dtype());
  const auto blended = [&](size_t i, Value seen) {
    seen = detached(withoutAxes(seen, others));
    return share == 1 ? seen : c.binary(Op::Add, c[i] * (1 - share), seen * share);
  };
  const Value normal = make(Op::Normalize, {x, epsilon}, {others.begin(), others.end()});
  const Value result =
      c.binary(Op::Add, c.binary(Op::Mul, normal, along(c[1], axis, x.rank())), along(c[2], axis, x.rank()));
  return {cast(result, c.raw(0).dtype()), blended(3, middle), blended(4, variance * (count / larger(count - 1, 1)))};
}

Value resize(Call& c, bool nearest) {
  c.narrows = false;
  const Shape sizes = usable(c, c.sizesIn(1));
  const bool corners = c.flag("align_corners");
  const bool centres = c.flag("half_pixel_centers");
  return onImage(c, nearest ? c.raw(0) : cast(c[0], DType::F32), [&](Value x) {
    for (const int axis : {2, 3}) {
      const Value from = c.count(x.shape()[axis], DType::F32);
      const Value to = c.count(sizes[axis - 2], DType::F32);
      const Value scale = corners ? select(less(1, to), (from - 1) / (to - 1), from / to) : from / to;
      const Value at = (cast(ramp(c.graph, sizes[axis - 2]), DType::F32) + (centres ? 0.5 : 0)) * scale;
      x = nearest ? picked(x, axis, floor(corners ? at + 0.5 : at))
                  : interpolated(x, axis, at - (centres ? 0.5 : 0), {});
    }
    return x;
  });
}

}  // namespace

void addLayers(Operators& table) {
  table.define("Conv2D Conv3D", [](Call& c) { return convolution(c, c[1]); });
  table.define("DepthwiseConv2dNative", depthwise);
  table.define("Conv2DBackpropInput Conv3DBackpropInputV2", transposed, {.needs = {0}});
  table.define("MaxPool MaxPool3D", [](Call& c) { return pool(c, false); });
  table.define("AvgPool AvgPool3D", [](Call& c) { return pool(c, true); });
  table.define("BiasAdd",
               [](Call& c) { return c.binary(Op::Add, c[0], along(c[1], orderOf(c, c[0].rank())[1], c[0].rank())); });
  table.define("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", batchNorm);
  table.define("ResizeNearestNeighbor", [](Call& c) { return resize(c, true); }, {.needs = {1}});
  table.define("ResizeBilinear", [](Call& c) { return resize(c, false); }, {.needs = {1}});
}

}  // namespace sol::tensorflow
