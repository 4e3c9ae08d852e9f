#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {
namespace {

Value epsilonOf(Call& c, Value like) { return c.scalar("epsilon", 1e-5, like); }

Value normalize(Call& c, Value x, const Axes& axes) {
  c.ignore({"stash_type"});
  return make(Op::Normalize, {x, epsilonOf(c, x)}, {axes.begin(), axes.end()});
}

Value affine(Call& c, Value x, const std::function<Value(Value)>& shaped) {
  x = c.binary(Op::Mul, x, shaped(cast(c[1], x.dtype())));
  return c.given(2) ? c.binary(Op::Add, x, shaped(cast(c[2], x.dtype()))) : x;
}

Value affinePerChannel(Call& c, Value x) {
  return affine(c, x, [&](Value values) { return along(values, 1, x.rank()); });
}

Axes trailingAxes(Call& c) { return ir::axesBetween(c.axis("axis", c[0].rank(), -1), c[0].rank()); }

Results layerNorm(Call& c) {
  c.narrows = false;
  const Value x = c[0];
  Results results = cast(affine(c, normalize(c, x, trailingAxes(c)), std::identity()), c.raw(0).dtype());
  if (c.results == 1) return results;
  const ir::Moments moments = momentsOf(x, trailingAxes(c));
  for (const Value statistic : {moments.mean, moments.inverseDeviation(epsilonOf(c, x))})
    results.push_back(cast(statistic, c.dtype("stash_type", DType::F32)));
  return results;
}

// Only ONNX Runtime's SimplifiedLayerNormalization has the second result.
Results rmsNorm(Call& c) {
  c.narrows = false;
  c.ignore({"stash_type"});
  const Value x = c[0];
  const Value root = sqrt(mean(x * x, trailingAxes(c)) + epsilonOf(c, x));
  Results results = cast(affine(c, x / root, std::identity()), c.raw(1).dtype());
  if (c.results > 1) results.push_back(cast(1 / root, c.dtype("stash_type", DType::F32)));
  return results;
}

Results batchNorm(Call& c) {
  const Value x = c[0].rank() == 1 ? withAxis(c[0], 1) : c[0];
  require(c.flag("spatial", true), "statistics for each position are not supported");
  const double momentum = c.real("momentum", 0.9);
  if (!c.flag("training_mode"))
    return reshape(standardized(c, x, 1, c[1], c[2], {c[3], c[4]}, epsilonOf(c, x)), c[0].shape());
  Axes axes = ir::axesBetween(1, x.rank());
  axes.front() = 0;
  const auto [middle, variance, scale, scaledVariance] = momentsOf(x, axes);
  const auto updated = [&](size_t i, Value seen) {
    return cast(c[i] * momentum + c.sizes.view(cast(seen, c[i].dtype()), c[i].shape()) * (1 - momentum),
                c.raw(i).dtype());
  };
  c.narrows = false;
  return {cast(reshape(affinePerChannel(c, normalize(c, x, axes)), c[0].shape()), c.raw(0).dtype()), updated(3, middle),
          updated(4, variance)};
}

// Before opset 21, it has a scale for each group.
Value groupNorm(Call& c) {
  const Value x = c[0];
  const int64_t groups = c.integer("num_groups", 1);
  require(groups > 0, "it has no groups");
  Shape shape = x.shape();
  shape[1] = shape[1] / groups;
  shape.insert(shape.begin() + 1, groups);
  const Value grouped = normalize(c, c.sizes.view(x, shape), ir::axesBetween(2, x.rank() + 1));
  return c.version < 21 ? reshape(affinePerChannel(c, grouped), x.shape())
                        : affinePerChannel(c, reshape(grouped, x.shape()));
}

Value localResponse(Call& c) {
  const Value x = c[0];
  const int64_t size = c.integer("size", 1);
  require(size > 0, "its size must be positive");
  const Value near = patches(x * x, 1, {size, 1, 1, (size - 1) / 2}, x.shape()[1], number(x, 0));
  const Value sum = take(reduce(Op::ReduceSum, near, {1}), 1, 0);
  const Value base = sum * (c.real("alpha", 1e-4) / static_cast<double>(size)) + c.real("bias", 1);
  return x / power(c, base, number(x, c.real("beta", 0.75)));
}

Value toUnitLength(Call& c) {
  const Value x = c[0];
  const Axes axes{c.axis("axis", x.rank(), -1)};
  const int64_t p = c.integer("p", 2);
  require(p == 1 || p == 2, "p must be 1 or 2");
  const Value length = p == 1 ? reduce(Op::ReduceSum, abs(x), axes) : sqrt(reduce(Op::ReduceSum, x * x, axes));
  return select(equal(length, 0), 0, x / length);
}

Value byMoments(Call& c) {
  Axes axes = settled(wrapped(c.has("axes") ? c.integers("axes") : std::vector<int64_t>{0, 2, 3}, c[0].rank()));
  if (axes.empty()) axes = ir::axesBetween(0, c[0].rank());
  const ir::Moments moments = momentsOf(c[0], axes);
  return (c[0] - moments.mean) / (sqrt(moments.variance) + c.scalar("epsilon", 1e-9, c[0]));
}

}  // namespace

void addNormalizations(Operators& table) {
  table.define("LayerNormalization", layerNorm);
  table.define("RMSNormalization SimplifiedLayerNormalization", rmsNorm);
  table.define("BatchNormalization", batchNorm);
  table.define("GroupNormalization", groupNorm);
  table.define("InstanceNormalization",
               [](Call& c) { return affinePerChannel(c, normalize(c, c[0], ir::axesBetween(2, c[0].rank()))); });
  table.define("LRN", localResponse);
  table.define("LpNormalization", toUnitLength);
  table.define("MeanVarianceNormalization", byMoments);
}

}  // namespace sol::onnx
