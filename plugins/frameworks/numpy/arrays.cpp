// Reductions, contractions and data movement. Sizes are operands, so that they can become variable.
#include "plugins/frameworks/common/operators/matmuls.h"
#include "plugins/frameworks/numpy/table.h"

namespace sol::numpy {
namespace {

Value reduction(Call& c, const std::function<Value(Value, const Axes&)>& function) {
  const Axes axes = settled(wrapped(c.integers("axes"), c[0].rank()));
  const Value result = function(c[0], axes);
  return c.flag("keepdims") ? result : withoutAxes(result, axes);
}

int axisOf(Call& c) { return c.axis("axis", c.raw(0).rank(), 0); }

// The second operand has a start and an end for each dimension. An attribute says which of those are left out.
Value slicing(Call& c) {
  Value x = c.raw(0);
  const Shape bounds = c.sizesIn(1);
  const std::vector<int64_t> open = c.integers("open");
  const auto bound = [&](size_t i) { return open.at(i) != 0 ? std::nullopt : std::optional(bounds[i]); };
  for (int axis = 0; const int64_t step : c.integers("steps")) {
    x = sliced(c, x, axis, bound(2 * axis), bound(2 * axis + 1), step);
    ++axis;
  }
  return x;
}

// The indices stand for consecutive dimensions.
Value indexed(Call& c) {
  const Value x = c.raw(0);
  const int first = axisOf(c);
  if (c.operands.size() == 2) return taken(c, x, first, c[1]);
  std::vector<Value> indices;
  Shape shape;
  for (size_t i = 1; i < c.operands.size(); ++i) {
    indices.push_back(checkedIndex(c[i], x.shape()[first + i - 1]));
    shape = c.sizes.commonShape({shape, c[i].shape()});
  }
  for (Value& index : indices) index = broadcast(index, shape);
  return gather(x, coordinatesInPlaceOf(x.shape(), first, indices));
}

Value pad(Call& c) {
  const std::string mode = c.choice("mode", "constant edge reflect symmetric wrap");
  const std::map<std::string, Border> borders{{"constant", Border::Constant},
                                              {"edge", Border::Edge},
                                              {"reflect", Border::Reflect},
                                              {"symmetric", Border::Symmetric},
                                              {"wrap", Border::Wrap}};
  const Shape amounts = c.sizesIn(1);
  Value x = c.raw(0);
  for (int axis = 0; axis < x.rank(); ++axis)
    x = padded(c, x, axis, amounts[2 * axis], amounts[2 * axis + 1], borders.at(mode), c.raw(2));
  return x;
}

}  // namespace

void addArrays(Operators& table) {
  for (const auto& [name, op] :
       {std::pair("sum", Op::ReduceSum), {"prod", Op::ReduceProduct}, {"max", Op::ReduceMax}, {"min", Op::ReduceMin}})
    table.define(name, [op](Call& c) { return reduction(c, std::bind_front(total, op)); });
  table.define("mean", [](Call& c) { return reduction(c, average); });
  for (const bool largest : {true, false}) {
    table.define(largest ? "argmax" : "argmin", [largest](Call& c) {
      return reduction(c, [&](Value x, const Axes& axes) { return placeOfExtreme(x, axes[0], largest); });
    });
  }
  table.define("cumsum", [](Call& c) { return running(Op::ScanSum, c[0], axisOf(c), false, false); });
  table.define("cumprod", [](Call& c) { return running(Op::ScanProduct, c[0], axisOf(c), false, false); });
  table.define("argsort", [](Call& c) { return sortedPositions(c[0], axisOf(c), false, c[0].shape()[axisOf(c)]); });
  table.define("matmul", [](Call& c) { return matmul(c.sizes, c[0], c[1]); });
  table.define("einsum", [](Call& c) { return einsum(c.sizes, c.text("equation"), c.all()); });

  table.define("astype", [](Call& c) {
    c.narrows = false;
    return cast(c[0], c.dtype("to", DType::F64));
  });
  table.define("where", [](Call& c) { return c.sizes.elementwise(Op::Select, c.all()); });
  table.define("reshape", [](Call& c) { return c.sizes.view(c.raw(0), c.sizesIn(1)); }, {.needs = {1}});
  table.define("broadcast_to", [](Call& c) { return c.sizes.expand(c.raw(0), usable(c, c.sizesIn(1))); },
               {.needs = {1}});
  table.define("broadcast_like", [](Call& c) { return c.sizes.expand(c.raw(0), c.raw(1).shape()); }, {.looks = {1}});
  table.define("transpose", [](Call& c) { return permute(c.raw(0), wrapped(c.integers("axes"), c.raw(0).rank())); });
  table.define("expand_dims", [](Call& c) { return unsqueezed(c.raw(0), c.integers("axes")); });
  table.define("squeeze", [](Call& c) { return squeezed(c, c.raw(0), c.integers("axes")); });
  table.define("concatenate", [](Call& c) { return joined(c, c.all(), axisOf(c)); });
  table.define("tile", [](Call& c) { return tiled(c, c.raw(0), c.sizesIn(1)); }, {.needs = {1}});
  table.define("slice", slicing, {.needs = {1}});
  table.define("pad", pad, {.needs = {1}});
  table.define("index", indexed);
  table.define("take_along_axis", [](Call& c) {
    const int axis = axisOf(c);
    Shape shape = c.raw(0).shape();
    shape[axis] = c.raw(1).shape()[axis];
    return gather(c.raw(0), coordinatesAlong(c.sizes.expand(checkedIndex(c[1], c.raw(0).shape()[axis]), shape), axis));
  });
  table.define("band", [](Call& c) {
    return banded(c[0], extent(c.graph, c.integer("lowest", -kMaxElements)),
                  extent(c.graph, c.integer("highest", kMaxElements)));
  });
}

}  // namespace sol::numpy
