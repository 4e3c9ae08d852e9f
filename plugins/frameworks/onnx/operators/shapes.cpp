// Operators that only move elements.
#include <algorithm>

#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {
namespace {

Value reshaped(Call& c) {
  const Value x = c.raw(0);
  Shape shape = c.sizesIn(1);
  const bool copies = !c.flag("allowzero");
  for (size_t i = 0; i < shape.size(); ++i) {
    if (copies && !c.sizes.less(0, shape[i]) && c.sizes.equal(shape[i], 0)) shape[i] = x.shape()[i];
  }
  return c.sizes.view(x, shape);
}

Value shapeOf(Call& c) {
  const int rank = c.raw(0).rank();
  const auto edge = [&](const char* name, int64_t fallback) {
    const int64_t given = c.has(name) ? c.integers(name).at(0) : fallback;
    return static_cast<int>(std::clamp<int64_t>(given < 0 ? given + rank : given, 0, rank));
  };
  return vectorOf(c.graph, between(c.raw(0).shape(), edge("start", 0), edge("end", rank)));
}

Value flattened(Call& c) {
  const Value x = c.raw(0);
  const int axis = c.integer("axis", 1) == x.rank() ? x.rank() : c.axis("axis", x.rank(), 1);
  return reshape(x, {product(between(x.shape(), 0, axis)), product(between(x.shape(), axis, x.rank()))});
}

Value transposed(Call& c) {
  Axes order = wrapped(c.integers("perm"), c.raw(0).rank());
  for (int axis = c.raw(0).rank() - 1; axis >= 0 && !c.has("perm"); --axis) order.push_back(axis);
  return permute(c.raw(0), order);
}

Axes axesOr(const std::vector<int64_t>& given, size_t count, int rank) {
  Axes axes = given.empty() ? ir::axesBetween(0, static_cast<int>(count)) : wrapped(given, rank);
  require(axes.size() == count, "it has another number of axes than of bounds");
  return axes;
}

Shape sizesListed(Call& c, const char* attribute, size_t operand) {
  const std::vector<int64_t> fixed = c.integers(attribute);
  return c.given(operand) ? c.sizesIn(operand) : Shape(fixed.begin(), fixed.end());
}

Value slicing(Call& c) {
  Value x = c.raw(0);
  const Shape starts = sizesListed(c, "starts", 1);
  const Shape ends = sizesListed(c, "ends", 2);
  const Axes axes = axesOr(listed(c, "axes", 3), starts.size(), x.rank());
  const std::vector<int64_t> steps = c.integersIn(4);
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t step = steps.empty() ? 1 : steps.at(i);
    // Unlike in Python, a backward slice that starts before the first element starts at it.
    const bool early =
        step < 0 && (starts[i].offset() <= -kMaxElements ||
                     (starts[i].offset() < kMaxElements && c.sizes.less(starts[i] + x.shape()[axes[i]], 0)));
    x = sliced(c, x, axes[i], early ? 0 : starts[i], ends[i], step);
  }
  return x;
}

// As in PyTorch, whose KV caches start that way, an empty vector may be joined to tensors of any rank.
Value concatenated(Call& c) {
  std::vector<Value> parts = c.all();
  const int rank = std::ranges::max(parts, {}, &Value::rank).rank();
  std::erase_if(parts, [&](Value part) { return part.rank() < rank && product(part.shape()) == 0; });
  return joined(c, parts, c.axis("axis", rank, 0));
}

Results split(Call& c) {
  const Value x = c.raw(0);
  const int axis = c.axis("axis", x.rank(), 0);
  Shape lengths = sizesListed(c, "split", 1);
  c.ignore({"num_outputs"});
  if (lengths.empty()) {
    require(c.results > 0, "it has no outputs");
    const auto count = static_cast<int64_t>(c.results);
    lengths.resize(count, ceilDiv(x.shape()[axis], count));
    lengths.back() = x.shape()[axis] - lengths.front() * (count - 1);
  }
  return pieces(c, x, axis, lengths);
}

Value pad(Call& c) {
  Value x = c.raw(0);
  const Shape amounts = sizesListed(c, "pads", 1);
  const Axes axes = axesOr(c.integersIn(3), c.given(3) ? amounts.size() / 2 : x.rank(), x.rank());
  require(amounts.size() == 2 * axes.size(), "it needs two amounts for each axis");
  const std::string mode = c.choice("mode", "constant edge reflect wrap");
  const Border border = mode == "constant" ? Border::Constant
                        : mode == "edge"   ? Border::Edge
                        : mode == "wrap"   ? Border::Wrap
                                           : Border::Reflect;
  const Value filling = c.given(2) ? reshape(c.raw(2), {}) : c.scalar("value", 0, x);
  for (size_t i = 0; i < axes.size(); ++i)
    x = padded(c, x, axes[i], amounts[i], amounts[axes.size() + i], border, filling);
  return x;
}

Value centred(Call& c) {
  Value x = c.raw(0);
  const Shape wanted = usable(c, c.sizesIn(1));
  const Axes axes = axesOr(c.integers("axes"), wanted.size(), x.rank());
  for (size_t i = 0; i < axes.size(); ++i) {
    const Size more = wanted[i] - x.shape()[axes[i]];
    x = padAxis(x, axes[i], c.sizes.less(more, 0) ? more * -1 / 2 * -1 : more / 2, wanted[i], number(x, 0));
  }
  return x;
}

Value regrouped(Call& c, bool toSpace) {
  const Value x = c.raw(0);
  const int64_t side = c.integer("blocksize", 1);
  require(x.rank() == 4 && side > 0, "it needs four dimensions and a positive block size");
  const Shape& s = x.shape();
  // From the deep form, with its channels split, to [batch, channel, row, side, column, side].
  const bool channelFirst = c.choice("mode", "DCR CRD") == "CRD";
  const Axes order = channelFirst ? Axes{0, 1, 4, 2, 5, 3} : Axes{0, 3, 4, 1, 5, 2};
  if (toSpace) {
    const Shape spread{s[0], s[1] / (side * side), s[2], side, s[3], side};
    return reshape(permute(c.sizes.view(x, pick(spread, inverse(order))), order),
                   {s[0], spread[1], s[2] * side, s[3] * side});
  }
  const Shape spread{s[0], s[1], s[2] / side, side, s[3] / side, side};
  return reshape(permute(c.sizes.view(x, spread), inverse(order)), {s[0], s[1] * side * side, spread[2], spread[4]});
}

// The reader renames one that may be in training mode.
Results dropout(Call& c) {
  c.ignore({"ratio", "seed"});
  const DType mask = c.version < 10 ? c.raw(0).dtype() : DType::Bool;
  return {c.raw(0), broadcast(scalarOf(c.graph, mask, 1), c.raw(0).shape())};
}

}  // namespace

void addShapes(Operators& table) {
  table.define("Identity", [](Call& c) { return c.raw(0); });
  table.define("Dropout", dropout);
  table.define("Shape", shapeOf, {.looks = {0}});
  table.define("Size", [](Call& c) { return extent(c.graph, product(c.raw(0).shape())); }, {.looks = {0}});
  table.define("Reshape", reshaped, {.needs = {1}});
  table.define("Flatten", flattened);
  table.define("Transpose", transposed);
  table.define("Squeeze", [](Call& c) { return squeezed(c, c.raw(0), listed(c, "axes", 1)); }, {.needs = {1}});
  table.define("Unsqueeze", [](Call& c) { return unsqueezed(c.raw(0), listed(c, "axes", 1)); }, {.needs = {1}});
  const auto expand = [](Call& c) {
    return broadcast(c.raw(0), c.sizes.commonShape({c.raw(0).shape(), usable(c, c.sizesIn(1))}));
  };
  table.define("Expand", expand, {.needs = {1}});
  table.define("Tile", [](Call& c) { return tiled(c, c.raw(0), c.sizesIn(1)); }, {.needs = {1}});
  table.define("Concat", concatenated);
  table.define("Split", split, {.needs = {1}});
  table.define("Slice", slicing, {.needs = {1, 2, 3, 4}});
  table.define("Pad", pad, {.needs = {1, 3}, .wants = {2}});
  table.define("CenterCropPad", centred, {.needs = {1}});
  table.define("DepthToSpace", [](Call& c) { return regrouped(c, true); });
  table.define("SpaceToDepth", [](Call& c) { return regrouped(c, false); });
  table.define("Trilu", [](Call& c) {
    const Value k = c.given(1) ? reshape(c[1], {}) : extent(c.graph, 0);
    return c.flag("upper", true) ? banded(c[0], k, number(k, kMaxElements)) : banded(c[0], number(k, -kMaxElements), k);
  });
}

}  // namespace sol::onnx
