// Operators that only move elements, or make them.
#include <algorithm>
#include <bit>

#include "plugins/frameworks/tensorflow/table.h"

namespace sol::tensorflow {
namespace {

Value stridedSlice(Call& c) {
  Value x = c.raw(0);
  const Shape begin = c.sizesIn(1);
  const Shape end = c.sizesIn(2);
  const std::vector<int64_t> steps = c.integersIn(3);
  const auto maskOf = [&](const char* name) { return static_cast<uint32_t>(c.integer(name, 0)); };
  const auto [open, endless, dots, added, dropped] =
      std::array{maskOf("begin_mask"), maskOf("end_mask"), maskOf("ellipsis_mask"), maskOf("new_axis_mask"),
                 maskOf("shrink_axis_mask")};
  require(begin.size() < 32, "it has too many indices");
  const int skipped = x.rank() - static_cast<int>(begin.size()) + 1 + std::popcount(added & ~dots);
  int axis = 0;
  for (size_t i = 0; i < begin.size(); ++i) {
    const auto has = [&](uint32_t mask) { return (mask >> i & 1U) != 0; };
    if (has(dots)) {
      axis += skipped;
    } else if (has(added)) {
      x = withAxis(x, axis++);
    } else if (has(dropped)) {
      x = taken(c, x, axis, extent(c.graph, begin[i]));
    } else {
      x = sliced(c, x, axis++, has(open) ? std::nullopt : std::optional(begin[i]),
                 has(endless) ? std::nullopt : std::optional(end[i]), steps.at(i));
    }
  }
  return x;
}

Value plainSlice(Call& c) {
  Value x = c.raw(0);
  const Shape begin = usable(c, c.sizesIn(1));
  const Shape counts = c.sizesIn(2);
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Size rest = x.shape()[axis] - begin[axis];
    const Size count = counts[axis] == -1 ? rest : counts[axis];
    usable(c, {count, rest - count});
    x = slice(x, axis, begin[axis], count);
  }
  return x;
}

Value padAll(Call& c, Value x, const Shape& amounts, int first, Border border, Value filling) {
  for (size_t i = 0; i < amounts.size(); i += 2) x = padded(c, x, first++, amounts[i], amounts[i + 1], border, filling);
  return x;
}

Value pad(Call& c) {
  const Border border = !c.has("mode")                                       ? Border::Constant
                        : c.choice("mode", "REFLECT SYMMETRIC") == "REFLECT" ? Border::Reflect
                                                                             : Border::Symmetric;
  const Shape amounts = c.sizesIn(1);
  require(std::ranges::none_of(amounts, [&](const Size& size) { return c.sizes.less(size, 0); }),
          "an amount is negative");
  return padAll(c, c.raw(0), amounts, 0, border, c.given(2) ? reshape(c.raw(2), {}) : number(c.raw(0), 0));
}

Results splitAt(Call& c) {
  const int axis = wrapped(c.integerIn(2), c.raw(0).rank());
  Shape lengths = c.sizesIn(1);
  Size rest = c.raw(0).shape()[axis] - 1;
  for (const Size& length : lengths) rest = rest - length;
  std::ranges::replace(lengths, Size(-1), rest);
  return pieces(c, c.raw(0), axis, lengths);
}

Results unstack(Call& c) {
  const int axis = c.axis("axis", c.raw(0).rank(), 0);
  Results parts = pieces(c, c.raw(0), axis, Shape(c.results, 1));
  for (Value& part : parts) part = withoutAxes(part, {axis});
  return parts;
}

// From [blocks..., batch, places..., rest...] to [batch, place, block, place, block..., rest...].
Axes interleaving(int spatial, int rank) {
  Axes order{spatial};
  for (int i = 0; i < spatial; ++i) order.insert(order.end(), {spatial + 1 + i, i});
  for (int axis = 2 * spatial + 1; axis < rank + spatial; ++axis) order.push_back(axis);
  return order;
}

Value blocksAndBatch(Call& c, bool toBatch) {
  const std::vector<int64_t> given = c.integersIn(1);
  const Shape blocks = usable(c, {given.begin(), given.end()});
  Shape edges = c.sizesIn(2);
  Value x = toBatch ? padAll(c, c.raw(0), edges, 1, Border::Constant, number(c.raw(0), 0)) : c.raw(0);
  const auto spatial = static_cast<int>(blocks.size());
  require(product(blocks) != 0 && spatial < x.rank(), "its blocks do not fit its input");
  Shape result = x.shape();
  result[0] = toBatch ? result[0] * product(blocks) : result[0] / product(blocks);
  for (int i = 0; i < spatial; ++i) result[i + 1] = toBatch ? result[i + 1] / blocks[i] : result[i + 1] * blocks[i];
  Shape apart = toBatch ? result : x.shape();
  apart[0] = apart[0] / product(blocks);
  apart.insert(apart.begin(), blocks.begin(), blocks.end());
  const Axes order = interleaving(spatial, x.rank());
  if (toBatch) return reshape(permute(c.sizes.view(x, pick(apart, order)), inverse(order)), result);
  for (Size& edge : edges) edge = edge * -1;
  return padAll(c, reshape(permute(c.sizes.view(x, apart), order), result), edges, 1, Border::Constant, number(x, 0));
}

Value blocksAndDepth(Call& c, bool toDepth) {
  const Shape& s = c.raw(0).shape();
  const int64_t side = c.integer("block_size", 1);
  require(side > 0, "its block size must be positive");
  const Shape apart = toDepth ? Shape{s[0], s[1] / side, side, s[2] / side, side, s[3]}
                              : Shape{s[0], s[1], s[2], side, side, s[3] / (side * side)};
  return reshape(
      transpose(c.sizes.view(c.raw(0), apart), 2, 3),
      toDepth ? Shape{s[0], apart[1], apart[3], s[3] * side * side} : Shape{s[0], s[1] * side, s[2] * side, apart[5]});
}

void addFactories(Operators& table) {
  const auto sized = [](Call& c, Value x) { return cast(x, c.dtype("dtype", DType::I32)); };
  table.define("Shape", [=](Call& c) { return sized(c, vectorOf(c.graph, c.raw(0).shape())); }, {.looks = {0}});
  table.define("Size", [=](Call& c) { return sized(c, extent(c.graph, product(c.raw(0).shape()))); }, {.looks = {0}});
  table.define("Rank", [](Call& c) { return scalarOf(c.graph, DType::I32, c.raw(0).rank()); }, {.looks = {0}});
  table.define("ZerosLike", [](Call& c) { return broadcast(number(c.raw(0), 0), c.raw(0).shape()); }, {.looks = {0}});
  table.define("OnesLike", [](Call& c) { return broadcast(number(c.raw(0), 1), c.raw(0).shape()); }, {.looks = {0}});
  table.define("Fill", [](Call& c) { return broadcast(reshape(c.raw(1), {}), usable(c, c.sizesIn(0))); },
               {.needs = {0}, .wants = {1}});
  table.define("Range", [](Call& c) { return range(c, 0, 1, 2); }, {.needs = {0, 1, 2}});
  const auto common = [](Call& c) {
    return cast(vectorOf(c.graph, c.sizes.commonShape({c.sizesIn(0), c.sizesIn(1)})), c.raw(0).dtype());
  };
  table.define("BroadcastArgs", common, {.needs = {0, 1}});
}

}  // namespace

void addShapes(Operators& table) {
  addFactories(table);
  table.define("Reshape", [](Call& c) { return c.sizes.view(c.raw(0), c.sizesIn(1)); }, {.needs = {1}});
  table.define("Transpose", [](Call& c) { return permute(c.raw(0), wrapped(c.integersIn(1), c.raw(0).rank())); },
               {.needs = {1}});
  table.define("ExpandDims", [](Call& c) { return unsqueezed(c.raw(0), {c.integerIn(1)}); }, {.needs = {1}});
  table.define("Squeeze", [](Call& c) { return squeezed(c, c.raw(0), c.integers("squeeze_dims")); });
  table.define("BroadcastTo", [](Call& c) { return c.sizes.expand(c.raw(0), usable(c, c.sizesIn(1))); },
               {.needs = {1}});
  table.define("Tile", [](Call& c) { return tiled(c, c.raw(0), c.sizesIn(1)); }, {.needs = {1}});
  table.define("StridedSlice", stridedSlice, {.needs = {1, 2, 3}});
  table.define("Slice", plainSlice, {.needs = {1, 2}});
  table.define("Pad PadV2 MirrorPad", pad, {.needs = {1}, .wants = {2}});
  const auto concatenate = [](Call& c) {
    const std::vector<Value> parts = c.all();
    return joined(c, {parts.begin(), parts.end() - 1}, wrapped(c.integerIn(parts.size() - 1), parts[0].rank()));
  };
  table.define("ConcatV2", concatenate, {.needs = {-1}});
  table.define("Pack", [](Call& c) {
    std::vector<Value> parts = c.all();
    const int axis = c.axis("axis", parts[0].rank() + 1, 0);
    for (Value& part : parts) part = withAxis(part, axis);
    return joined(c, parts, axis);
  });
  table.define("Unpack", unstack);
  const auto split = [](Call& c) {
    const int axis = wrapped(c.integerIn(0), c.raw(1).rank());
    return pieces(c, c.raw(1), axis, Shape(c.results, c.raw(1).shape()[axis] / std::max<int64_t>(c.results, 1)));
  };
  table.define("Split", split, {.needs = {0}});
  table.define("SplitV", splitAt, {.needs = {1, 2}});
  const auto reverse = [](Call& c) {
    Value x = c.raw(0);
    for (const int axis : wrapped(c.integersIn(1), x.rank())) x = sliced(c, x, axis, std::nullopt, std::nullopt, -1);
    return x;
  };
  table.define("ReverseV2", reverse, {.needs = {1}});
  table.define("SpaceToBatchND", [](Call& c) { return blocksAndBatch(c, true); }, {.needs = {1, 2}});
  table.define("BatchToSpaceND", [](Call& c) { return blocksAndBatch(c, false); }, {.needs = {1, 2}});
  table.define("SpaceToDepth", [](Call& c) { return blocksAndDepth(c, true); });
  table.define("DepthToSpace", [](Call& c) { return blocksAndDepth(c, false); });
  table.define("MatrixBandPart", [](Call& c) {
    const auto reach = [&](size_t i) { return select(less(c[i], 0), kMaxElements, cast(c[i], DType::I64)); };
    return banded(c[0], -reach(1), reach(2));
  });
}

}  // namespace sol::tensorflow
