// Operators that copy elements into a new arrangement.
#include <algorithm>

#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

// Repeats each dimension as a whole, or each of its elements.
Value repeat(Value x, Shape times, bool eachElement) {
  Shape own = x.shape();
  if (own.size() < times.size()) own.insert(own.begin(), times.size() - own.size(), 1);
  times.insert(times.begin(), own.size() - times.size(), 1);
  Shape spaced;
  Shape stretched;
  Shape merged;
  for (size_t i = 0; i < own.size(); ++i) {
    x.graph->assume(times[i]);
    spaced.push_back(own[i]);
    stretched.push_back(own[i]);
    merged.push_back(times[i] * own[i]);
    if (times[i] == 1) continue;
    spaced.insert(spaced.end() - (eachElement ? 0 : 1), 1);
    stretched.insert(stretched.end() - (eachElement ? 0 : 1), times[i]);
  }
  return reshape(broadcast(reshape(x, spaced), stretched), merged);
}

Value interleave(Call& c) {
  require(c.is<Size>("repeats"), "its sizes depend on values");
  const Value x = c.has("dim") ? c.tensor() : c.view(c.tensor(), {-1});
  Shape times(x.rank(), 1);
  const int axis = c.axis("dim", x.rank());
  times.at(axis) = c.size("repeats");
  if (c.has("output_size")) c.sizes.requireEqual(c.size("output_size"), times[axis] * x.shape()[axis]);
  return repeat(x, times, true);
}

Value join(Call& c, bool stacking) {
  std::vector<Value> parts = c.tensors("tensors");
  // PyTorch lets an empty vector join tensors of any rank.
  if (!stacking && std::ranges::any_of(parts, [](Value part) { return part.shape() != Shape{0}; })) {
    std::erase_if(parts, [](Value part) { return part.shape() == Shape{0}; });
  }
  const int axis = c.axis("dim", parts.at(0).rank() + (stacking ? 1 : 0));
  for (Value& part : parts) {
    if (stacking) part = withAxis(part, axis);
    for (int i = 0; i < part.rank(); ++i) {
      if (i != axis) c.sizes.requireEqual(part.shape()[i], parts.front().shape().at(i));
    }
  }
  return concat(parts, axis);
}

// As lookUp(), for positions that take all of `x` in its order, from `start` on. Only the borders are gathered.
Value withBorders(Value x, int axis, Value positions, const Size& start) {
  const Size end = start + x.shape()[axis];
  std::vector parts{x};
  if (start != 0) parts.insert(parts.begin(), lookUp(x, axis, slice(positions, 0, 0, start)));
  if (const Size rest = positions.shape()[0] - end; rest != 0)
    parts.push_back(lookUp(x, axis, slice(positions, 0, end, rest)));
  return concat(parts, axis);
}

Value pad(Call& c, const std::string& mode) {
  Value x = c.tensor();
  const Shape amounts = c.shape(c.which({"pad", "padding"}));
  const Value filling = c.promoted("value", 0);
  Shape before(x.rank(), 0);
  Shape shape = x.shape();
  for (size_t i = 0; i < amounts.size() / 2; ++i) {
    const int axis = x.rank() - 1 - static_cast<int>(i);
    const Size size = shape.at(axis);
    before[axis] = amounts[2 * i];
    shape[axis] = size + amounts[2 * i] + amounts[2 * i + 1];
    c.graph.assume(shape[axis]);
    if (mode == "constant") continue;
    if (mode != "circular") c.graph.assume(shape[axis] - 1);
    // A gather clamps its coordinates, which replicates the edges.
    Value source = ramp(c.graph, shape[axis]) - extent(c.graph, before[axis]);
    const Value last = extent(c.graph, size - 1);
    if (mode == "reflect") source = last - abs(last - abs(source));
    if (mode == "circular") source = floorRemainder(source, last + 1);
    for (const Size& amount : {amounts[2 * i], amounts[2 * i + 1]}) {
      require(mode != "circular" || !c.sizes.less(amount, 0), "negative circular padding is not supported");
      if (mode != "replicate") c.graph.assume(size - amount - (mode == "reflect" ? 1 : 0));
    }
    const auto adds = [](const Size& amount) { return amount.isConstant() && amount.constant() >= 0; };
    const bool hasBorders = adds(amounts[2 * i]) && adds(amounts[2 * i + 1]);
    x = hasBorders ? withBorders(x, axis, source, before[axis]) : lookUp(x, axis, source);
  }
  return mode == "constant" ? make(Op::Pad, {x, filling}, before, shape) : x;
}

Value roll(Call& c) {
  const Axes given = c.has("dims") ? c.axes("dims", c.tensor().rank()) : Axes{};
  Value x = given.empty() ? c.view(c.tensor(), {-1}) : c.tensor();
  const Shape shifts = c.shape("shifts");
  for (size_t i = 0; i < shifts.size(); ++i) {
    const int axis = given.empty() ? 0 : given.at(i);
    const Size size = x.shape().at(axis);
    const Size moved = size == 0 ? 0 : shifts[i] % size;
    x = ir::concat({slice(x, axis, size - moved, moved), slice(x, axis, 0, size - moved)}, axis);
  }
  return reshape(x, c.tensor().shape());
}

// Splits the last three dimensions into `parts`, reorders those, and merges them into `merged`.
Value shuffle(Call& c, const Shape& parts, const Axes& order, const Shape& merged) {
  const Value x = c.tensor();
  const int leading = x.rank() - 3;
  const auto behindLeading = [&](const Shape& rest) {
    Shape shape(x.shape().begin(), x.shape().begin() + leading);
    shape.insert(shape.end(), rest.begin(), rest.end());
    return shape;
  };
  Axes axes = ir::axesBetween(0, leading);
  for (const int axis : order) axes.push_back(leading + axis);
  return c.view(permute(c.view(x, behindLeading(parts)), axes), behindLeading(merged));
}

Value shufflePixels(Call& c, bool up) {
  const Shape s = pick(c.tensor().shape(), ir::axesBetween(c.tensor().rank() - 3, c.tensor().rank()));
  const int64_t f = c.integer(up ? "upscale_factor" : "downscale_factor", 1);
  if (up) return shuffle(c, {s[0] / (f * f), f, f, s[1], s[2]}, {0, 3, 1, 4, 2}, {s[0] / (f * f), s[1] * f, s[2] * f});
  return shuffle(c, {s[0], s[1] / f, f, s[2] / f, f}, {0, 2, 4, 1, 3}, {s[0] * f * f, s[1] / f, s[2] / f});
}

Value triangle(Call& c, bool lower) {
  const Value x = c.tensor();
  const Value diagonal = iota(c.graph, x.shape(), x.rank() - 2) + extent(c.graph, c.size("diagonal", 0));
  const Value column = iota(c.graph, x.shape(), x.rank() - 1);
  return select(lower ? lessEqual(column, diagonal) : lessEqual(diagonal, column), x, 0);
}

}  // namespace

void addAssembly(Operators& table) {
  table.unary("clone _to_copy lift_fresh_copy alias_copy conj_physical", [](Value x) { return x; });
  table.define("copy", [](Call& c) { return c.expand(c.promoted("src"), c.tensor().shape()); });
  table.define("repeat tile", [](Call& c) { return repeat(c.tensor(), c.shape(c.which({"repeats", "dims"})), false); });
  table.define("repeat_interleave", interleave);
  table.define("cat concat concatenate", [](Call& c) { return join(c, false); });
  table.define("stack", [](Call& c) { return join(c, true); });
  table.define("pad constant_pad_nd", [](Call& c) { return pad(c, c.text("mode", "constant")); });
  table.define("reflection_pad1d reflection_pad2d reflection_pad3d", [](Call& c) { return pad(c, "reflect"); });
  table.define("replication_pad1d replication_pad2d replication_pad3d", [](Call& c) { return pad(c, "replicate"); });
  table.define("roll", roll);
  table.define("flip", [](Call& c) {
    Value x = c.tensor();
    for (const int axis : c.axes("dims", x.rank())) x = x.rank() == 0 ? x : flip(x, axis);
    return x;
  });
  table.define("pixel_shuffle", [](Call& c) { return shufflePixels(c, true); });
  table.define("pixel_unshuffle", [](Call& c) { return shufflePixels(c, false); });
  table.define("channel_shuffle native_channel_shuffle", [](Call& c) {
    const Shape shape = c.tensor().shape();
    const Size groups = c.integer("groups", 1);
    const Value grouped =
        c.view(c.tensor(), {shape.at(0), groups, shape.at(1) / groups, product(std::span(shape).subspan(2))});
    return reshape(transpose(grouped, 1, 2), shape);
  });
  table.define("tril", [](Call& c) { return triangle(c, true); });
  table.define("triu", [](Call& c) { return triangle(c, false); });
}

}  // namespace sol::pytorch
