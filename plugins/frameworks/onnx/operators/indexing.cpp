// Operators that read or write at positions taken from a tensor.
#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {
namespace {

Op scatterOf(Call& c) {
  const std::string how = c.choice("reduction", "none add mul max min");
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
  return scatter(scatterOf(c), c[0], c.sizes.view(c[2], coordinates.at(0).shape()), coordinates);
}

Value oneHot(Call& c) {
  const Size depth = c.sizeIn(1);
  Value index = cast(c[0], DType::I64);
  if (c.version >= 11) index = select(less(index, 0), index + extent(c.graph, depth), index);
  return select(isAt(c, index, depth, c.axis("axis", index.rank() + 1, -1)), take(c.raw(2), 0, 1),
                take(c.raw(2), 0, 0));
}

Value compress(Call& c) {
  const Value x = c.has("axis") ? c.raw(0) : reshape(c.raw(0), {product(c.raw(0).shape())});
  return taken(c, x, c.axis("axis", x.rank(), 0), truePositions(c, c[1], c.sizeIn(c.operands.size() - 1)));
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
  addRegions(table);
  addSuppression(table);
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
  table.define("NonZero", [](Call& c) { return trueCoordinates(c, c[0], c.sizeIn(1)); },
               {.count = [](Call& c) { return trueCount(c[0]); }});
  table.define("Compress", compress, {.count = [](Call& c) { return trueCount(c[1]); }});
}

}  // namespace sol::onnx
