// Operators that write at positions taken from a tensor.
#include <algorithm>

#include "plugins/frameworks/pytorch/operators/indexing.h"
#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

// Any of PyTorch's reductions, or with an empty name none. Unless `withSelf`, an element that gets updates forgets its
// own value.
Value scatterWith(const std::string& reduction, Value x, Value updates, const std::vector<Value>& at,
                  bool withSelf = true) {
  static const std::map<std::string, Op> kOps{
      {"", Op::ScatterSet},     {"add", Op::ScatterSum},          {"sum", Op::ScatterSum},
      {"mean", Op::ScatterSum}, {"multiply", Op::ScatterProduct}, {"prod", Op::ScatterProduct},
      {"amax", Op::ScatterMax}, {"amin", Op::ScatterMin}};
  Op op = kOps.at(reduction);
  if (x.dtype() == DType::Bool && op == Op::ScatterSum) op = Op::ScatterMax;
  if (x.dtype() == DType::Bool && op == Op::ScatterProduct) op = Op::ScatterMin;
  const auto everywhere = [&](ir::Scalar value) { return constant(*x.graph, updates.node().type, value); };
  const Value kept = withSelf ? x : scatter(Op::ScatterSet, x, everywhere(identityOf(combinerOf(op), x.dtype())), at);
  const Value result = scatter(op, kept, updates, at);
  if (!withSelf && (op == Op::ScatterMax || op == Op::ScatterMin)) {
    // In PyTorch, a forgotten value that equals the extreme still takes its share of the gradient, which is then lost.
    return customGradient(result, scatter(op, customGradient(select(equal(x, result), x, kept), kept), updates, at));
  }
  if (reduction != "mean") return result;
  const Value start = broadcast(number(x, withSelf ? 1 : 0), x.shape());
  const Value count = larger(scatter(op, start, broadcast(number(x, 1), updates.shape()), at), 1);
  return isFloat(x.dtype()) ? result / count : floorDivide(result, count);
}

Value scatterElements(Call& c, const std::string& reduction) {
  const Value x = atLeastVector(c.tensor());
  const std::vector<Value> at = elementCoordinates(c, x.shape());
  const Shape& shape = at[0].shape();
  Value updates = c.has("value") ? broadcast(c.promoted("value"), shape) : atLeastVector(c.promoted("src"));
  for (int axis = 0; axis < x.rank(); ++axis) {
    c.graph.assume(updates.shape().at(axis) - shape[axis]);
    updates = slice(updates, axis, 0, shape[axis]);
  }
  return reshape(scatterWith(reduction, x, updates, at, c.flag("include_self", true)), c.tensor().shape());
}

Value scatterSlices(Call& c, const std::string& reduction) {
  const Value x = atLeastVector(c.tensor());
  const std::vector<Value> at = sliceCoordinates(c, x.shape(), c.has("value"));
  Value updates = c.promoted(c.which({"source", "value"}));
  if (c.has("source")) c.sizes.requireEqual(product(updates.shape()), product(at[0].shape()));
  updates = c.expand(updates, at[0].shape());
  if (c.has("alpha") && c.dtype != DType::Bool) updates = updates * c.promoted("alpha");
  return reshape(scatterWith(reduction, x, updates, at, c.flag("include_self", true)), c.tensor().shape());
}

// An element whose index is repeated counts once in the value's gradient.
Value fillSlices(Call& c) {
  const Value filled = scatterSlices(c, "");
  const Value x = atLeastVector(c.tensor());
  const std::vector<Value> at = sliceCoordinates(c, x.shape(), true);
  const Value chosen = scatter(Op::ScatterSet, constant(c.graph, {DType::Bool, x.shape()}, {}),
                               constant(c.graph, {DType::Bool, at[0].shape()}, {1}), at);
  return customGradient(filled, reshape(select(chosen, c.promoted("value"), x), filled.shape()));
}

Value indexPut(Call& c) {
  const Value x = c.tensor();
  Value values = c.promoted("values");
  const bool adds = c.flag("accumulate");
  c.ignore("unsafe");
  const std::vector<Argument> given = c.list("indices");
  const auto used = [](const Argument& index) { return std::holds_alternative<Value>(index.value); };
  const auto first = std::ranges::find_if(given, used);
  // x[mask] = v is a selection, as long as v is the same for every true element.
  if (std::ranges::count_if(given, used) == 1 && c.tensorOf(*first).dtype() == DType::Bool) {
    const Value mask = c.tensorOf(*first);
    const auto before = static_cast<int>(first - given.begin());
    const int after = x.rank() - before - mask.rank();
    while (values.rank() > after) {
      require(c.sizes.equal(values.shape()[0], 1) && values.shape()[0] == 1, "a mask makes sizes depend on values");
      values = take(values, 0, 0);
    }
    for (int i = 0; i < mask.rank(); ++i) c.sizes.requireEqual(mask.shape()[i], x.shape().at(before + i));
    Shape shape = mask.shape();
    shape.resize(shape.size() + after, 1);
    values = c.expand(values, x.shape());
    return select(reshape(mask, shape), adds ? binary(c.dtype == DType::Bool ? Op::Or : Op::Add, x, values) : values,
                  x);
  }
  const std::vector<Value> at = listCoordinates(c, x.shape());
  while (values.rank() > at[0].rank()) values = c.view(values, {values.shape().begin() + 1, values.shape().end()});
  return scatterWith(adds ? "add" : "", x, c.expand(values, at[0].shape()), at);
}

}  // namespace

void addScatters(Operators& table) {
  table.define("scatter scatter_reduce", [](Call& c) { return scatterElements(c, c.text("reduce", "")); });
  table.define("scatter_add", [](Call& c) { return scatterElements(c, "add"); });
  table.define("index_copy index_reduce", [](Call& c) { return scatterSlices(c, c.text("reduce", "")); });
  table.define("index_fill", fillSlices);
  table.define("index_add", [](Call& c) { return scatterSlices(c, "add"); });
  table.define("index_put _index_put_impl _unsafe_index_put", indexPut);
  table.define("put", [](Call& c) {
    const Value x = c.view(c.tensor(), {product(c.tensor().shape())});
    const Value index = c.checkedIndex(c.tensor("index"), x.shape()[0], true);
    const Value updates = c.view(c.tensor("source"), index.shape());
    return reshape(scatterWith(c.flag("accumulate") ? "add" : "", x, updates, {index}), c.tensor().shape());
  });
}

}  // namespace sol::pytorch
