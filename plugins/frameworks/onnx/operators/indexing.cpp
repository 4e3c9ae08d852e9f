// Operators that read or write at positions taken from a tensor.
#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {
namespace {

Op scatterOf(const std::string& how) {
  return how == "none"  ? Op::ScatterSet
         : how == "add" ? Op::ScatterSum
         : how == "mul" ? Op::ScatterProduct
         : how == "max" ? Op::ScatterMax
                        : Op::ScatterMin;
}

std::vector<Value> elementsAt(Call& c) {
  const Value x = c.raw(0);
  const int axis = c.axis("axis", x.rank(), 0);
  for (int i = 0; i < x.rank(); ++i)
    require(i == axis || !c.sizes.less(x.shape()[i], c.raw(1).shape()[i]), "its indices are larger than its data");
  return coordinatesAlong(checkedIndex(c[1], x.shape()[axis]), axis);
}

Value scattered(Call& c, const std::vector<Value>& coordinates) {
  const Value x = c[0];
  const Value updates = c.sizes.view(c[2], coordinates.at(0).shape());
  const std::string how = c.choice("reduction", "none add mul max min mean");
  if (how != "mean") return scatter(scatterOf(how), x, updates, coordinates);
  require(x.dtype() != DType::Bool, "booleans have no mean");
  // The element that was there counts too. Integers are summed in 64 bits, and their mean rounds down.
  const DType wide = isFloat(x.dtype()) || x.dtype() == DType::U64 ? x.dtype() : DType::I64;
  const Value sums = scatter(Op::ScatterSum, cast(x, wide), cast(updates, wide), coordinates);
  const Value one = extent(c.graph, 1);
  const Value counts =
      cast(scatter(Op::ScatterSum, broadcast(one, x.shape()), broadcast(one, updates.shape()), coordinates), wide);
  return isFloat(wide) ? sums / counts : cast(floorDivide(sums, counts), x.dtype());
}

Value oneHot(Call& c) {
  const Size depth = c.sizeIn(1);
  Value index = cast(c[0], DType::I64);
  // ONNX Runtime counts negative indices from the end before opset 11 too.
  index = select(less(index, 0), index + extent(c.graph, depth), index);
  return select(isAt(c, index, depth, c.axis("axis", index.rank() + 1, -1)), take(c.raw(2), 0, 1),
                take(c.raw(2), 0, 0));
}

Value compressible(Call& c) { return c.has("axis") ? c.raw(0) : reshape(c.raw(0), {product(c.raw(0).shape())}); }

// ONNX Runtime ignores the part of a condition that is longer than the data.
Value conditionOf(Call& c) {
  const Value x = compressible(c);
  const Value all = reshape(c[1], {product(c[1].shape())});
  return slice(all, 0, 0, min(all.shape()[0], x.shape()[c.axis("axis", x.rank(), 0)]));
}

Value compress(Call& c) {
  const Value x = compressible(c);
  return lookUp(x, c.axis("axis", x.rank(), 0), truePositions(c, conditionOf(c), c.sizeIn(c.operands.size() - 1)));
}

// ONNX Runtime takes a scalar for a vector.
Value nonZero(Call& c) { return trueCoordinates(c, c[0].rank() == 0 ? withAxis(c[0], 0) : c[0], c.sizeIn(1)); }

// A vector of features counts as one row.
Value extractFeatures(Call& c) {
  const Value x = c.raw(0).rank() == 1 ? withAxis(c.raw(0), 0) : c.raw(0);
  require(x.rank() > 1, "its input is a scalar");
  return taken(c, x, x.rank() - 1, reshape(c[1], {product(c[1].shape())}), 0, false);
}

Value reversed(Call& c) {
  const Value x = c.raw(0);
  const int time = c.axis("time_axis", x.rank(), 0);
  const Value lengths =
      along(checkedIndex(c[1], x.shape()[time] + 1, false), c.axis("batch_axis", x.rank(), 1), x.rank());
  const Value step = iota(c.graph, x.shape(), time);
  const Value mirrored = c.binary(Op::Sub, lengths - 1, step);
  return gather(x, coordinatesAlong(select(less(mirrored, 0), step, mirrored), time));
}

Value updateCache(Call& c) {
  const Value cache = c.raw(0);
  const Value update = c.raw(1);
  const int axis = c.axis("axis", cache.rank(), -2);
  for (int i = 0; i < cache.rank(); ++i) {
    if (i != axis) c.sizes.requireEqual(cache.shape()[i], update.shape()[i]);
  }
  Value place = iota(c.graph, update.shape(), axis);
  if (c.given(2)) place = c.binary(Op::Add, place, along(c[2], 0, cache.rank()));
  const Size& room = cache.shape()[axis];
  if (c.choice("mode", "linear circular") == "circular") place = floorRemainder(place, extent(c.graph, room));
  return scatter(Op::ScatterSet, cache, update, coordinatesAlong(checkedIndex(place, room, false), axis));
}

}  // namespace

void addIndexing(Operators& table) {
  table.define("Gather", [](Call& c) { return taken(c, c.raw(0), c.axis("axis", c.raw(0).rank(), 0), c[1]); });
  table.define("GatherElements", [](Call& c) { return gather(c.raw(0), elementsAt(c)); });
  table.define("GatherND", [](Call& c) {
    return gather(c.raw(0), coordinatesFrom(c, c.raw(0), c[1], static_cast<int>(c.integer("batch_dims", 0))));
  });
  table.define("Scatter ScatterElements", [](Call& c) { return scattered(c, elementsAt(c)); });
  table.define("ScatterND", [](Call& c) { return scattered(c, coordinatesFrom(c, c.raw(0), c[1])); });
  table.define("TensorScatter", updateCache);
  table.define("OneHot", oneHot, {.needs = {1}});
  table.define("ReverseSequence", reversed);
  table.define("NonZero", nonZero, {.count = [](Call& c) { return trueCount(c[0]); }});
  table.define("Compress", compress, {.count = [](Call& c) { return trueCount(conditionOf(c)); }});
  table.define("ai.onnx.ml::ArrayFeatureExtractor", extractFeatures);
}

}  // namespace sol::onnx
