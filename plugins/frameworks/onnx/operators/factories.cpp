#include <numbers>

#include "ir/library/random.h"
#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {
namespace {

// Its key is the last operand. SOL's numbers for a seed are its own.
Value drawn(Call& c, bool normal) {
  c.narrows = false;
  c.ignore({"seed"});
  const bool like = c.operands.size() > 1;
  const std::vector<int64_t> given = c.integers("shape");
  const Shape shape = like ? c.raw(0).shape() : usable(c, Shape(given.begin(), given.end()));
  const DType dtype = c.dtype("dtype", like ? c.raw(0).dtype() : DType::F32);
  const Value key = c.raw(c.operands.size() - 1);
  const Value first = uniform(key, shape);
  if (!normal) return cast(first * (c.real("high", 1) - c.real("low", 0)) + c.real("low", 0), dtype);
  // The Box-Muller transform.
  const Value angle = uniform(~key, shape) * (2 * std::numbers::pi);
  return cast(sqrt(log(1 - first) * -2) * cosine(angle) * c.real("scale", 1) + c.real("mean", 0), dtype);
}

Value bernoulli(Call& c) {
  c.narrows = false;
  c.ignore({"seed"});
  return cast(less(cast(uniform(c.raw(1), c[0].shape()), c[0].dtype()), c[0]), c.dtype("dtype", c.raw(0).dtype()));
}

// Inverse transform sampling, from [samples, classes] logits.
Value multinomial(Call& c) {
  c.ignore({"seed"});
  require(c[0].rank() == 2 && c.sizes.less(0, c[0].shape()[1]), "it needs two dimensions, and at least one class");
  const Value sums = withAxis(make(Op::ScanSum, {exp(c[0] - reduce(Op::ReduceMax, c[0], {1}))}, {1}), 1);
  const Value whole = slice(sums, 2, sums.shape()[2] - 1, 1);
  const Shape shape = usable(c, {c[0].shape()[0], c.integer("sample_size", 1), 1});
  // The second test keeps a draw that rounds up to the whole from the last classes, which may be impossible.
  const Value isPassed = lessEqual(sums, cast(uniform(c.raw(1), shape), sums.dtype()) * whole) & less(sums, whole);
  return cast(take(reduce(Op::ReduceSum, cast(isPassed, DType::I32), {2}), 2, 0), c.dtype("dtype", DType::I32));
}

// A Dropout with all three operands, of which the last says whether it trains.
Results trainingDropout(Call& c) {
  c.ignore({"seed"});
  const Value ratio = c.given(1) ? cast(reshape(c[1], {}), c[0].dtype()) : number(c[0], 0.5);
  const Value rate = select(reshape(c[2], {}), detached(ratio), 0);
  c.check(lessEqual(0, rate) & less(rate, 1));
  const Value factors = dropoutFactors(c.raw(3), c[0].shape(), rate);
  return {c[0] * factors, less(0, factors)};
}

}  // namespace

void addFactories(Operators& table) {
  // The reader makes the attribute an input.
  const auto filled = [](Call& c) {
    return broadcast(c.given(1) ? reshape(c.raw(1), {}) : scalarOf(c.graph, DType::F32, 0), usable(c, c.sizesIn(0)));
  };
  table.define("ConstantOfShape", filled, {.needs = {0}, .wants = {1}});
  const auto counted = [](Call& c) {
    c.ignore({"stash_type"});
    return range(c, 0, 1, 2);
  };
  table.define("Range", counted, {.needs = {0, 1, 2}});
  const auto eye = [](Call& c) {
    c.narrows = false;
    const Value k = extent(c.graph, c.integer("k", 0));
    return banded(broadcast(scalarOf(c.graph, c.dtype("dtype", c.raw(0).dtype()), 1), c.raw(0).shape()), k, k);
  };
  table.define("EyeLike", eye, {.looks = {0}});
  table.define("Bernoulli", bernoulli, {.draws = true});
  table.define("Multinomial", multinomial, {.draws = true});
  table.define("TrainingDropout", trainingDropout, {.draws = true});
  table.define("RandomUniform", [](Call& c) { return drawn(c, false); }, {.draws = true});
  table.define("RandomNormal", [](Call& c) { return drawn(c, true); }, {.draws = true});
  table.define("RandomUniformLike", [](Call& c) { return drawn(c, false); }, {.looks = {0}, .draws = true});
  table.define("RandomNormalLike", [](Call& c) { return drawn(c, true); }, {.looks = {0}, .draws = true});
}

}  // namespace sol::onnx
