// Operators whose results share memory with their argument.
#include <algorithm>

#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

Value convert(Call& c) {
  c.ignore("other");
  return c.promoted();
}

Value dropout(Call& c) {
  c.ignore("p");
  require(!c.flag("train") || (c.is<double>("p") && c.literal("p") == 0), "it draws random numbers in training mode");
  return c.tensor(c.which({"input", "self"}));
}

Value flatten(Call& c) {
  const Value x = c.tensor().rank() == 0 ? withAxis(c.tensor(), 0) : c.tensor();
  Shape shape = x.shape();
  const auto first = shape.begin() + c.axis("start_dim", x.rank());
  const auto last = shape.begin() + c.axis("end_dim", x.rank(), -1);
  require(first <= last, "its dimensions are in the wrong order");
  *first = ir::product({first, last + 1});
  shape.erase(first + 1, last + 1);
  return reshape(x, shape);
}

Value unflatten(Call& c) {
  Shape shape = c.tensor().shape();
  const int axis = c.axis("dim", c.tensor().rank());
  // By itself first, because an empty tensor could be viewed with any sizes.
  const Shape parts = c.view(ramp(c.graph, shape.at(axis)), c.shape("sizes")).shape();
  shape.insert(shape.erase(shape.begin() + axis), parts.begin(), parts.end());
  return reshape(c.tensor(), shape);
}

Value squeeze(Call& c) {
  const Value x = c.tensor();
  const Axes asked = c.has("dim") ? c.axes("dim", x.rank()) : ir::axesBetween(0, x.rank());
  Shape shape;
  for (int i = 0; i < x.rank(); ++i) {
    if (std::ranges::count(asked, i) == 0 || !c.sizes.equal(x.shape()[i], 1)) shape.push_back(x.shape()[i]);
  }
  return reshape(x, shape);
}

Value moveAxes(Call& c) {
  const Value x = c.tensor();
  const Axes from = c.axes("source", x.rank());
  const Axes to = c.axes("destination", x.rank());
  if (x.rank() == 0) return x;
  require(std::set(from.begin(), from.end()).size() == from.size(), "it moves a dimension twice");
  Axes order(x.rank(), -1);
  for (size_t i = 0; i < from.size(); ++i) order[to.at(i)] = from[i];
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (std::ranges::count(from, axis) == 0) *std::ranges::find(order, -1) = axis;
  }
  return permute(x, order);
}

Value expand(Call& c) {
  const Value x = c.tensor();
  Shape shape = c.shape("size");
  for (size_t i = 0; i < x.shape().size() && i < shape.size(); ++i) {
    Size& size = shape[shape.size() - 1 - i];
    if (c.sizes.less(size, 0)) size = x.shape()[x.rank() - 1 - i];
  }
  c.ignore("implicit");
  return c.expand(x, shape);
}

// A slice's bound as Python means it.
Size boundOf(Call& c, const Size& given, const Size& extent) {
  if (given.isConstant() && given.constant() > kMaxElements) return extent;
  if (given.isConstant() && given.constant() < -kMaxElements) return 0;
  const Size position = c.sizes.less(given, 0) ? given + extent : given;
  if (c.sizes.less(position, 0)) return 0;
  return c.sizes.less(extent, position) ? extent : position;
}

// One position along a dimension, which is an input because Python may have read it from a tensor. The dimension
// remains if `shape` is {1}.
Value atInput(Call& c, const Shape& shape) {
  const Value x = c.tensor();
  const int axis = c.axis("dim", x.rank());
  return lookUp(x, axis, reshape(c.checkedIndex(c.tensor("index"), x.shape().at(axis), true), shape));
}

Value sliceOf(Call& c) {
  if (c.has("index")) return atInput(c, {1});
  const Value x = c.tensor();
  const int axis = c.axis("dim", x.rank());
  const Size& extent = x.shape()[axis];
  const Size start = boundOf(c, c.size("start", 0), extent);
  const Size end = boundOf(c, c.size("end", extent), extent);
  const int64_t step = c.integer("step", 1);
  return slice(x, axis, start, c.sizes.less(end, start) ? 0 : ceilDiv(end - start, step), step);
}

// The start of `count` elements that must all exist.
Size startOf(Call& c, const Size& given, const Size& count, const Size& extent) {
  Size start = c.sizes.less(given, 0) ? given + extent : given;
  c.graph.assume(start);
  c.graph.assume(count);
  c.graph.assume(extent - start - count);
  return start;
}

Results pieces(Call& c, const std::function<Shape(const Size& extent)>& lengths) {
  const Value x = c.tensor();
  const int axis = c.axis("dim", x.rank());
  const Shape parts = lengths(x.shape()[axis]);
  for (const Size& length : parts) c.graph.assume(length);
  return consecutiveSlices(c.sizes, x, axis, parts);
}

// As many pieces as were recorded, because the model's Python has counted them.
Shape equalLengths(Call& c, const Size& extent, const Size& length) {
  Shape lengths(std::max(c.results, 1), length);
  lengths.back() = extent - length * (c.results - 1);
  c.graph.assume(length - lengths.back());
  if (extent != 0) c.graph.assume(lengths.back() - 1);
  return lengths;
}

Results split(Call& c) {
  return pieces(c, [&](const Size& extent) {
    const std::string name = c.which({"split_sizes", "split_size"});
    return c.is<Size>(name) ? equalLengths(c, extent, c.size(name)) : c.shape(name);
  });
}

Results unbind(Call& c) {
  const Value x = c.tensor();
  const int axis = c.axis("dim", x.rank());
  Results results;
  c.sizes.requireEqual(x.shape()[axis], c.results);
  for (int i = 0; i < c.results; ++i) results.push_back(take(x, axis, i));
  return results;
}

Value swapAxes(Call& c) {
  const Value x = c.tensor();
  const int a = c.axis(c.which({"dim0", "axis0"}), x.rank(), x.rank() > 1 ? -2 : 0);
  const int b = c.axis(c.which({"dim1", "axis1"}), x.rank(), -1);
  return a == b ? x : transpose(x, a, b);
}

Value diagonal(Call& c) {
  const Value x = c.tensor();
  const Axes chosen{c.axis("dim1", x.rank(), 0), c.axis("dim2", x.rank(), 1)};
  const int64_t offset = c.integer("offset", 0);
  const Shape start{std::max<int64_t>(-offset, 0), std::max<int64_t>(offset, 0)};
  const Value step = ramp(c.graph, max(min(x.shape()[chosen[0]] - start[0], x.shape()[chosen[1]] - start[1]), 0));
  Axes order = ir::axesBetween(0, x.rank());
  std::erase_if(order, [&](int axis) { return axis == chosen[0] || axis == chosen[1]; });
  order.insert(order.end(), chosen.begin(), chosen.end());
  return gather(permute(x, order),
                coordinatesInPlaceOf(pick(x.shape(), order), x.rank() - 2,
                                     std::vector{step + extent(c.graph, start[0]), step + extent(c.graph, start[1])}));
}

Value unfold(Call& c) {
  const Value x = c.tensor();
  const int axis = c.axis("dimension", x.rank());
  const Size size = c.size("size");
  const int64_t step = c.integer("step", 1);
  c.graph.assume(x.shape().at(axis) - size);
  const Value starts = ramp(c.graph, (x.shape()[axis] - size) / step + 1, 0, 2) * static_cast<double>(step);
  Axes order = ir::axesBetween(0, x.rank() + 1);
  std::rotate(order.begin() + axis + 1, order.begin() + axis + 2, order.end());
  return permute(lookUp(x, axis, starts + ramp(c.graph, size, 1, 2)), order);
}

// The recorder adds the argument's memory order, and counts the offset from its first element.
Value strided(Call& c) {
  const Value x = c.tensor();
  const Shape shape = c.shape("size");
  const Shape strides = c.shape("stride");
  Value offset = broadcast(extent(c.graph, c.size("storage_offset", 0)), shape);
  for (int i = 0; i < std::ssize(shape); ++i)
    offset = offset + iota(c.graph, shape, i) * extent(c.graph, strides.at(i));
  return gather(reshape(permute(x, c.axes("order", x.rank())), {product(x.shape())}), {offset});
}

}  // namespace

void addViews(Operators& table) {
  const auto view = [&](std::string_view names, const std::function<Results(Call&)>& translate) {
    table.define(names, translate, Sharing::Always);
  };
  const auto viewOrCopy = [&](std::string_view names, const std::function<Results(Call&)>& translate) {
    table.define(names, translate, Sharing::IfStridesAllow);
  };
  const auto reshaped = [](Call& c) { return c.view(c.tensor(), c.shape(c.which({"size", "shape"}))); };
  viewOrCopy("contiguous to", convert);
  viewOrCopy("reshape", reshaped);
  viewOrCopy("reshape_as", [](Call& c) { return c.view(c.tensor(), c.tensor("other").shape()); });
  viewOrCopy("flatten ravel", flatten);

  view("alias detach lift_fresh type_as", convert);
  view("dropout feature_dropout alpha_dropout feature_alpha_dropout", dropout);
  view("view _unsafe_view view_copy", reshaped);
  view("view_as", [](Call& c) { return c.view(c.tensor(), c.tensor("other").shape()); });
  view("unflatten", unflatten);
  view("squeeze squeeze_copy", squeeze);
  view("unsqueeze unsqueeze_copy", [](Call& c) { return withAxis(c.tensor(), c.axis("dim", c.tensor().rank() + 1)); });
  view("permute permute_copy", [](Call& c) { return permute(c.tensor(), c.axes("dims", c.tensor().rank())); });
  view("transpose transpose_copy swapdims swapaxes mT mH adjoint", swapAxes);
  view("movedim moveaxis", moveAxes);
  view("t t_copy numpy_T matrix_H", [](Call& c) {
    const Axes axes = ir::axesBetween(0, c.tensor().rank());
    return permute(c.tensor(), {axes.rbegin(), axes.rend()});
  });
  view("expand expand_copy broadcast_to", expand);
  view("expand_as", [](Call& c) { return c.expand(c.tensor(), c.tensor("other").shape()); });
  view("slice slice_copy", sliceOf);
  view("select select_copy", [](Call& c) {
    if (c.is<Value>("index")) return atInput(c, {});
    const int axis = c.axis("dim", c.tensor().rank());
    return take(c.tensor(), axis, startOf(c, c.size("index"), 1, c.tensor().shape().at(axis)));
  });
  view("narrow narrow_copy", [](Call& c) {
    if (c.has("index")) return atInput(c, {1});
    const int axis = c.axis("dim", c.tensor().rank());
    const Size length = c.size("length");
    return slice(c.tensor(), axis, startOf(c, c.size("start"), length, c.tensor().shape().at(axis)), length);
  });
  view("split split_with_sizes split_with_sizes_copy unsafe_split unsafe_split_with_sizes", split);
  view("chunk unsafe_chunk", [](Call& c) {
    return pieces(c,
                  [&](const Size& extent) { return equalLengths(c, extent, ceilDiv(extent, c.integer("chunks", 1))); });
  });
  view("unbind unbind_copy", unbind);
  view("diagonal diagonal_copy", diagonal);
  view("unfold unfold_copy", unfold);
  view("as_strided", strided);
}

}  // namespace sol::pytorch
