#include "ir/library/layers.h"
#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

Value affine(Call& c, Value x, const std::function<Value(Value)>& shaped) {
  if (c.has("weight")) x = c.elementwise(Op::Mul, {x, shaped(c.tensor("weight"))});
  return c.has("bias") ? c.elementwise(Op::Add, {x, shaped(c.tensor("bias"))}) : x;
}

// One value for each channel, which is dimension 1 of `x`.
Value perChannel(Call& c, Value values, Value x) {
  c.sizes.requireEqual(product(values.shape()), x.shape().at(1));
  return along(values, 1, x.rank());
}

Value affinePerChannel(Call& c, Value x) {
  return affine(c, x, [&](Value values) { return perChannel(c, values, x); });
}

Value normalize(Call& c, Value x, const Axes& axes) {
  return make(Op::Normalize, {x, c.promoted("eps", 1e-5)}, {axes.begin(), axes.end()});
}

// The "native" forms also return the mean and the inverse of the deviation.
Results withStatistics(Call& c, Value result, Value x, const Axes& axes, const std::function<Value(Value)>& shaped) {
  if (c.results == 1) return result;
  const ir::Moments moments = momentsOf(x, axes);
  return {result, shaped(moments.mean), shaped(moments.inverseDeviation(c.promoted("eps")))};
}

Axes normalizedAxes(Call& c, Value x) {
  const Shape shape = c.shape("normalized_shape");
  Axes axes = ir::axesBetween(x.rank() - static_cast<int>(shape.size()), x.rank());
  for (size_t i = 0; i < axes.size(); ++i) c.sizes.requireEqual(shape[i], x.shape().at(axes[i]));
  return axes;
}

Results layerNorm(Call& c) {
  const Value x = c.tensor("input");
  const Axes axes = normalizedAxes(c, x);
  return withStatistics(c, affine(c, normalize(c, x, axes), std::identity()), x, axes, std::identity());
}

Value rmsNorm(Call& c) {
  const Value x = c.tensor("input");
  const Value power = mean(x * x, normalizedAxes(c, x));
  return affine(c, x / sqrt(power + c.promoted("eps", c.dtype == DType::F64 ? 0x1p-52 : 0x1p-23)), std::identity());
}

Results groupNorm(Call& c) {
  const Value x = c.tensor("input");
  c.sizes.requireEqual(c.size("N", x.shape().at(0)), x.shape()[0]);
  c.sizes.requireEqual(c.size("C", x.shape().at(1)), x.shape()[1]);
  if (c.has("HxW")) c.sizes.requireEqual(c.size("HxW"), product(std::span(x.shape()).subspan(2)));
  const int64_t groups = c.integer(c.which({"num_groups", "group"}), 1);
  Shape shape = x.shape();
  shape.at(1) = shape.at(1) / groups;
  shape.insert(shape.begin() + 1, groups);
  const Axes axes = ir::axesBetween(2, x.rank() + 1);
  const Value grouped = c.view(x, shape);
  const Value result = affinePerChannel(c, reshape(normalize(c, grouped, axes), x.shape()));
  return withStatistics(c, result, grouped, axes, [&](Value values) { return withoutAxes(values, axes); });
}

// The factor is worked out once for each channel, so a convolution's epilogue gets three cheap steps. With
// gradients the weight stays a factor of its own, since PyTorch's backward pass reads it again.
Value byRunningStatistics(Call& c, Value x) {
  if (c.tracked) {
    const Value inverse = number(x, 1) / sqrt(c.tensor("running_var") + c.promoted("eps"));
    return affinePerChannel(c, (x - perChannel(c, c.tensor("running_mean"), x)) * perChannel(c, inverse, x));
  }
  const Value factor =
      (c.has("weight") ? c.tensor("weight") : number(x, 1)) / sqrt(c.tensor("running_var") + c.promoted("eps"));
  const Value scaled = (x - perChannel(c, c.tensor("running_mean"), x)) * perChannel(c, factor, x);
  return c.has("bias") ? scaled + perChannel(c, c.tensor("bias"), x) : scaled;
}

// Batch norm takes its statistics over the whole batch, and instance norm over each of its members.
Results channelNorm(Call& c, bool overBatch) {
  c.ignore("momentum");
  const Value x = c.tensor("input");
  if (!c.flag(overBatch ? "training" : "use_input_stats")) {
    Results results = byRunningStatistics(c, x);
    results.resize(c.results, constant(c.graph, {c.dtype, {0}}, {}));
    return results;
  }
  Axes axes = ir::axesBetween(2, x.rank());
  if (overBatch) axes.insert(axes.begin(), 0);
  const Size count = product(pick(x.shape(), axes));
  require(c.sizes.less(1, count), "statistics need more than one value");
  const auto vectorOf = [&](Value values) { return reshape(mean(values, {0}), {x.shape().at(1)}); };
  const auto update = [&](const std::string& name, Value seen) {
    const Value momentum = c.promoted("momentum");
    if (!c.has(name)) return;
    // In the shape of the statistics, so that the kernel which finds those can write it.
    const Value updated = mean(seen, {0}) * momentum + perChannel(c, c.tensor(name), x) * (1 - momentum);
    c.updates.emplace(name, reshape(updated, {x.shape().at(1)}));
  };
  update("running_mean", momentsOf(x, axes).mean);
  update("running_var", momentsOf(x, axes).variance * c.count(count) / c.count(count - 1));
  return withStatistics(c, affinePerChannel(c, normalize(c, x, axes)), x, axes, vectorOf);
}

}  // namespace

void addNormalizations(Operators& table) {
  table.define("layer_norm native_layer_norm", layerNorm);
  table.define("rms_norm", rmsNorm);
  table.define("group_norm native_group_norm", groupNorm);
  table.define("batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training",
               [](Call& c) { return channelNorm(c, true); });
  table.define("instance_norm", [](Call& c) { return channelNorm(c, false); });
}

}  // namespace sol::pytorch
