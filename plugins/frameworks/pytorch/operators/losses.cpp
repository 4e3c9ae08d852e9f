#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

enum Reduction : uint8_t { kNone, kMean, kSum };

Value total(Value x) { return reshape(reduce(Op::ReduceSum, x, ir::axesBetween(0, x.rank())), {}); }

// The mean is over `weight`.
Value reduced(Call& c, Value losses, Value weight) {
  const int64_t reduction = c.integer("reduction", kMean);
  return reduction == kNone ? losses : reduction == kSum ? total(losses) : total(losses) / weight;
}

Value reduced(Call& c, Value losses) { return reduced(c, losses, c.count(product(losses.shape()))); }

// Logarithms of probabilities, as a function of `x` that is the same for all classes, so the loss needs no tensor of
// them.
struct Logs {
  Value x;
  std::function<Value(Value)> of;
};

int classAxis(Value x) { return x.rank() == 1 ? 0 : 1; }

Value likelihood(Call& c, const Logs& logs) {
  const int axis = classAxis(logs.x);
  const Size classes = logs.x.shape().at(axis);
  const Value weights = c.expand(c.promoted("weight", 1), {classes});
  const Value smoothing = c.promoted("label_smoothing", 0);
  const Value classWeights = along(weights, axis, logs.x.rank());
  const Value weighted = logs.of(logs.x) * classWeights;
  const Value target = c.tensor("target");
  const Value ignored = extent(c.graph, c.size("ignore_index", -100));
  if (isFloat(target.dtype())) {
    const Value shares = cast(target, c.dtype) * (1 - smoothing) + smoothing / c.count(classes);
    return reduced(c, -take(reduce(Op::ReduceSum, c.elementwise(Op::Mul, {weighted, shares}), {axis}), axis, 0));
  }
  Shape shape = logs.x.shape();
  shape[axis] = 1;
  const Value given = cast(c.view(target, shape), DType::I64);
  const Value skipped = equal(given, ignored);
  const Value index = c.checkedIndex(select(skipped, 0, given), classes, false);
  const Value weight = select(skipped, 0, lookUp(weights, 0, index));
  Value losses = logs.of(gather(logs.x, coordinatesAlong(index, axis))) * weight;
  if (c.has("label_smoothing")) {
    // The same mean, with the offset of each row outside it, so that the gradient needs no sum over the classes.
    const Value offset = logs.of(constant(c.graph, losses.node().type, {}));
    const Value linear = mean(logs.x * classWeights, {axis}) + offset * mean(classWeights, {axis});
    const Value uniform = customGradient(mean(select(equal(smoothing, 0), 0, weighted), {axis}), linear);
    losses = losses * (1 - smoothing) + uniform * smoothing;
  }
  return reduced(c, take(select(skipped, 0, -losses), axis, 0), total(weight));
}

Value crossEntropy(Call& c) {
  const Value x = c.promoted();
  const Axes axes{classAxis(x)};
  const Value peak = detached(reduce(Op::ReduceMax, x, axes));
  const Value shifted = x - peak;
  const Value offset = log(reduce(Op::ReduceSum, exp(shifted), axes));
  const Value tracked = customGradient(offset, reduce(Op::ReduceSum, x * detached(exp(shifted - offset)), axes));
  return likelihood(c, {x, [&](Value logits) { return logits - peak - tracked; }});
}

Value errorOf(Call& c) {
  const auto [x, target] = c.pair("self", "target");
  return abs(x - target);
}

Value binaryCrossEntropy(Call& c) {
  const auto [x, target] = c.pair("self", "target");
  c.check(lessEqual(0, smaller(x, target)) & lessEqual(larger(x, target), 1));
  const Value fixed = detached(x);
  const Value bounded = (target - 1) * larger(log1p(-fixed), -100) - target * larger(log(fixed), -100);
  const Value losses = customGradient(
      bounded, x * detached((x - target) / larger((1 - x) * x, 1e-12)) - target * log(fixed / (1 - fixed)));
  return reduced(c, c.elementwise(Op::Mul, {losses, c.promoted("weight", 1)}));
}

Value binaryCrossEntropyOfLogits(Call& c) {
  const auto [x, target] = c.pair("self", "target");
  const Value boost = c.elementwise(Op::Mul, {c.promoted("pos_weight", 1) - 1, target}) + 1;
  const Value losses = (1 - target) * x - logSigmoid(x) * boost;
  return reduced(c, c.elementwise(Op::Mul, {losses, c.promoted("weight", 1)}));
}

}  // namespace

void addLosses(Operators& table) {
  table.define("nll_loss nll_loss_nd nll_loss2d",
               [](Call& c) { return likelihood(c, {c.promoted(), std::identity()}); });
  table.define("cross_entropy_loss", crossEntropy);
  table.define("binary_cross_entropy", binaryCrossEntropy);
  table.define("binary_cross_entropy_with_logits", binaryCrossEntropyOfLogits);
  table.define("l1_loss", [](Call& c) { return reduced(c, errorOf(c)); });
  table.define("mse_loss", [](Call& c) { return reduced(c, errorOf(c) * errorOf(c)); });
  table.define("smooth_l1_loss", [](Call& c) {
    const Value error = errorOf(c);
    const Value beta = c.promoted("beta", 1);
    return reduced(
        c, select(less(error, beta), error * error * 0.5 / select(equal(beta, 0), 1, beta), error - beta * 0.5));
  });
  table.define("huber_loss", [](Call& c) {
    const Value error = errorOf(c);
    const Value delta = c.promoted("delta", 1);
    return reduced(c, select(less(error, delta), error * error * 0.5, delta * (error - delta * 0.5)));
  });
  table.define("soft_margin_loss", [](Call& c) {
    require(c.stored != DType::F16, "PyTorch's intermediate results overflow in float16");
    const auto [x, target] = c.pair("self", "target");
    return reduced(c, log1p(exp(-x * target)));
  });
}

}  // namespace sol::pytorch
