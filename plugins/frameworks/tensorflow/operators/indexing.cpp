// Operators that read or write at positions taken from a tensor. Those are never negative.
#include "plugins/frameworks/tensorflow/table.h"

namespace sol::tensorflow {
namespace {

Value gatherAlong(Call& c) {
  const int64_t batch = c.integer("batch_dims", 0);
  const int shared = static_cast<int>(batch < 0 ? batch + c[1].rank() : batch);
  return taken(c, c.raw(0), c.given(2) ? wrapped(c.integerIn(2), c.raw(0).rank()) : shared, c[1], shared, false);
}

Value scattered(Call& c, Op op, Value x, Value index, Value updates) {
  const std::vector<Value> coordinates = coordinatesFrom(c, x, index, 0, false);
  return scatter(op, x, c.sizes.view(updates, coordinates[0].shape()), coordinates);
}

// Rows with a negative number are left out.
Value segmentSum(Call& c) {
  const Size count = usable(c, {c.sizeIn(2)})[0];
  Shape shape = between(c[0].shape(), c[1].rank(), c[0].rank());
  shape.insert(shape.begin(), count + 1);
  const Value index = cast(c[1], DType::I64);
  c.check(less(index, extent(c.graph, count)));
  const Value places = withAxis(select(less(index, 0), extent(c.graph, count), index), index.rank());
  return slice(scattered(c, Op::ScatterSum, broadcast(number(c[0], 0), shape), places, c[0]), 0, 0, count);
}

Results crossEntropy(Value logits, Value labels) {
  return withoutAxes(-reduce(Op::ReduceSum, labels * logSoftmax(logits, 1), {1}), {1});
}

}  // namespace

void addIndexing(Operators& table) {
  table.define("Gather GatherV2", gatherAlong, {.needs = {2}});
  table.define("GatherNd", [](Call& c) { return gather(c.raw(0), coordinatesFrom(c, c.raw(0), c[1], 0, false)); });
  for (const auto& [name, op] : {std::pair("TensorScatterUpdate", Op::ScatterSet),
                                 {"TensorScatterAdd", Op::ScatterSum},
                                 {"TensorScatterMax", Op::ScatterMax},
                                 {"TensorScatterMin", Op::ScatterMin}})
    table.define(name, [op](Call& c) { return scattered(c, op, c[0], c[1], c[2]); });
  const auto fresh = [](Call& c) {
    return scattered(c, Op::ScatterSum, broadcast(number(c[1], 0), usable(c, c.sizesIn(2))), c[0], c[1]);
  };
  table.define("ScatterNd", fresh, {.needs = {2}});
  table.define("UnsortedSegmentSum", segmentSum, {.needs = {2}});
  const auto oneHot = [](Call& c) {
    return select(isAt(c, c[0], c.sizeIn(1), c.axis("axis", c[0].rank() + 1, -1)), c[2], c[3]);
  };
  table.define("OneHot", oneHot, {.needs = {1}});
  table.define("Where", [](Call& c) { return transpose(trueCoordinates(c, c[0], c.sizeIn(1)), 0, 1); },
               {.count = [](Call& c) { return trueCount(c[0]); }});
  table.define("SoftmaxCrossEntropyWithLogits", [](Call& c) { return std::apply(crossEntropy, c.pair()); });
  table.define("SparseSoftmaxCrossEntropyWithLogits",
               [](Call& c) { return -taken(c, logSoftmax(c[0], 1), 1, c[1], 1, false); });
}

}  // namespace sol::tensorflow
