// Operators that rename, copy or make elements without computing any.
#include <algorithm>

#include "plugins/frameworks/pytorch/call.h"
#include "sdk/error.h"

namespace sol::pytorch {
namespace {

Value withAxis(Value x, int axis) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + axis, 1);
  return reshape(x, shape);
}

Value take(Value x, int axis, const Size& position) {
  Shape shape = x.shape();
  shape.erase(shape.begin() + axis);
  return reshape(slice(x, axis, position, 1), shape);
}

Value convert(Call& c) {
  c.ignore("other");
  return c.promoted();
}

Value dropout(Call& c) {
  c.ignore("p");
  if (c.flag("train") && !std::holds_alternative<double>(c.argument("p").value)) {
    fail(SOL_UNSUPPORTED, "it draws random numbers in training mode");
  }
  return c.tensor(c.has("input") ? "input" : "self");
}

Value flatten(Call& c) {
  const Value x = c.tensor().rank() == 0 ? withAxis(c.tensor(), 0) : c.tensor();
  Shape shape = x.shape();
  const auto first = shape.begin() + c.axis("start_dim", x.rank());
  const auto last = shape.begin() + c.axis("end_dim", x.rank(), -1);
  *first = ir::product({first, last + 1});
  shape.erase(first + 1, last + 1);
  return reshape(x, shape);
}

Value unflatten(Call& c) {
  Shape shape = c.tensor().shape();
  const Shape parts = c.shape("sizes");
  shape.insert(shape.erase(shape.begin() + c.axis("dim", c.tensor().rank())), parts.begin(), parts.end());
  return c.view(c.tensor(), shape);
}

Value squeeze(Call& c) {
  const Value x = c.tensor();
  const Axes asked = c.has("dim") ? c.axes("dim", std::max(x.rank(), 1)) : ir::axesBetween(0, x.rank());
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

Value repeat(Call& c) {
  const Shape times = c.shape("repeats");
  Shape own = c.tensor().shape();
  if (own.size() < times.size()) own.insert(own.begin(), times.size() - own.size(), 1);
  Shape spaced;
  Shape stretched;
  Shape merged;
  for (size_t i = 0; i < own.size(); ++i) {
    spaced.insert(spaced.end(), {1, own[i]});
    stretched.insert(stretched.end(), {times.at(i), own[i]});
    merged.push_back(times[i] * own[i]);
  }
  return reshape(broadcast(reshape(c.tensor(), spaced), stretched), merged);
}

// A slice's bound as Python means it.
Size boundOf(Call& c, const Size& given, const Size& extent) {
  if (given.isConstant() && given.constant() > kMaxElements) return extent;
  if (given.isConstant() && given.constant() < -kMaxElements) return 0;
  const Size position = c.sizes.less(given, 0) ? given + extent : given;
  if (c.sizes.less(position, 0)) return 0;
  return c.sizes.less(extent, position) ? extent : position;
}

Value sliceOf(Call& c) {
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
  Results results;
  Size start = 0;
  for (const Size& length : lengths(x.shape()[axis])) {
    c.graph.assume(length);
    results.push_back(slice(x, axis, start, length));
    start = start + length;
  }
  c.sizes.requireEqual(start, x.shape()[axis]);
  return results;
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
    const std::string name = c.has("split_sizes") ? "split_sizes" : "split_size";
    return std::holds_alternative<Size>(c.argument(name).value) ? equalLengths(c, extent, c.size(name)) : c.shape(name);
  });
}

Results unbind(Call& c) {
  const Value x = c.tensor();
  const int axis = c.axis("dim", x.rank());
  Results results;
  for (int64_t i = 0; i < c.sizes.fix(x.shape()[axis]); ++i) results.push_back(take(x, axis, i));
  return results;
}

Value join(Call& c, bool stacking) {
  std::vector<Value> parts;
  for (const Argument& part : c.list("tensors")) parts.push_back(cast(c.tensorOf(part), c.dtype));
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
  return make(Op::Concat, parts, {axis});
}

Value pad(Call& c) {
  if (c.text("mode", "constant") != "constant") fail(SOL_UNSUPPORTED, "only constant padding is supported");
  const Value x = c.tensor();
  const Shape amounts = c.shape("pad");
  Shape before(x.rank(), 0);
  Shape shape = x.shape();
  for (size_t i = 0; i < amounts.size() / 2; ++i) {
    const size_t axis = shape.size() - 1 - i;
    before.at(axis) = amounts[2 * i];
    shape[axis] = shape[axis] + amounts[2 * i] + amounts[2 * i + 1];
    c.graph.assume(shape[axis]);
  }
  return make(Op::Pad, {x, c.promoted("value", 0)}, before, shape);
}

Value filled(Call& c, double value) {
  c.ignore("self");
  const Shape shape = c.has("size") ? c.shape("size") : c.has("self") ? c.tensor().shape() : Shape{};
  for (const Size& size : shape) c.graph.assume(size);
  return broadcast(c.promoted(c.has("s") ? "s" : c.has("value") ? "value" : "fill_value", value), shape);
}

Value arange(Call& c) {
  const Size start = c.size("start", 0);
  const int64_t step = c.integer("step", 1);
  const Size span = (c.size("end") - start) * (step < 0 ? -1 : 1);
  c.graph.assume(span);
  const Value counted = iota(c.graph, {ceilDiv(span, std::abs(step))}, 0) * static_cast<double>(step);
  return cast(counted + extent(c.graph, start), c.dtype);
}

}  // namespace

void addViews(Operators& table) {
  const auto view = [&](std::initializer_list<const char*> names, const std::function<Results(Call&)>& translate) {
    for (const char* name : names) table[name] = {translate, true};
  };
  view({"alias", "contiguous", "detach", "lift_fresh", "to", "type_as"}, convert);
  view({"dropout", "feature_dropout", "alpha_dropout"}, dropout);
  view({"view", "_unsafe_view", "reshape"},
       [](Call& c) { return c.view(c.tensor(), c.shape(c.has("size") ? "size" : "shape")); });
  view({"view_as", "reshape_as"}, [](Call& c) { return c.view(c.tensor(), c.tensor("other").shape()); });
  view({"flatten"}, flatten);
  view({"unflatten"}, unflatten);
  view({"squeeze"}, squeeze);
  view({"unsqueeze"}, [](Call& c) { return withAxis(c.tensor(), c.axis("dim", c.tensor().rank() + 1)); });
  view({"permute"}, [](Call& c) { return permute(c.tensor(), c.axes("dims", c.tensor().rank())); });
  view({"transpose", "swapdims", "mT"}, [](Call& c) {
    const Value x = c.tensor();
    return transpose(x, c.axis("dim0", x.rank(), -2), c.axis("dim1", x.rank(), -1));
  });
  view({"swapaxes"}, [](Call& c) {
    return transpose(c.tensor(), c.axis("axis0", c.tensor().rank()), c.axis("axis1", c.tensor().rank()));
  });
  view({"movedim", "moveaxis"}, moveAxes);
  view({"t", "numpy_T"}, [](Call& c) {
    const Axes axes = ir::axesBetween(0, c.tensor().rank());
    return permute(c.tensor(), {axes.rbegin(), axes.rend()});
  });
  view({"expand", "broadcast_to"}, expand);
  view({"expand_as"}, [](Call& c) { return c.expand(c.tensor(), c.tensor("other").shape()); });
  view({"slice"}, sliceOf);
  view({"select"}, [](Call& c) {
    const int axis = c.axis("dim", c.tensor().rank());
    return take(c.tensor(), axis, startOf(c, c.size("index"), 1, c.tensor().shape()[axis]));
  });
  view({"narrow"}, [](Call& c) {
    const int axis = c.axis("dim", c.tensor().rank());
    const Size length = c.size("length");
    return slice(c.tensor(), axis, startOf(c, c.size("start"), length, c.tensor().shape()[axis]), length);
  });
  view({"split", "split_with_sizes"}, split);
  view({"chunk"}, [](Call& c) {
    return pieces(c,
                  [&](const Size& extent) { return equalLengths(c, extent, ceilDiv(extent, c.integer("chunks", 1))); });
  });
  view({"unbind"}, unbind);

  table["clone"] = table["_to_copy"] = {convert};
  table["copy"] = {[](Call& c) { return c.expand(c.promoted("src"), c.tensor().shape()); }};
  table["repeat"] = {repeat};
  table["cat"] = table["concat"] = table["concatenate"] = {[](Call& c) { return join(c, false); }};
  table["stack"] = {[](Call& c) { return join(c, true); }};
  table["pad"] = table["constant_pad_nd"] = {pad};
  table["arange"] = {arange};
  for (const char* name :
       {"zeros", "zeros_like", "new_zeros", "zero", "full", "full_like", "new_full", "fill", "scalar_tensor"}) {
    table[name] = {[](Call& c) { return filled(c, 0); }};
  }
  for (const char* name : {"ones", "ones_like", "new_ones"}) table[name] = {[](Call& c) { return filled(c, 1); }};
}

}  // namespace sol::pytorch
