// Operators that read at positions taken from a tensor. An index out of range fails a check, and PyTorch then raises.
#include "plugins/frameworks/pytorch/call.h"
#include "sdk/error.h"

namespace sol::pytorch {
namespace {

Value checkedIndex(Call& c, Value index, const Size& size, bool wraps) {
  if (isFloat(index.dtype()) || !isSigned(index.dtype())) fail(SOL_UNSUPPORTED, "a mask makes sizes depend on values");
  index = cast(index, DType::I64);
  const Value zero = number(index, 0);
  const Value limit = extent(c.graph, size);
  if (wraps) index = elementwise(Op::Select, {elementwise(Op::Less, {index, zero}), index + limit, index});
  const Value inRange =
      make(Op::And, {elementwise(Op::LessEqual, {zero, index}), elementwise(Op::Less, {index, limit})});
  c.graph.addCheck(allOf(inRange).id);
  return index;
}

// Indexes consecutive dimensions of `x`, from `first`, with tensors that broadcast against each other.
Value indexRun(Call& c, Value x, int first, const std::vector<Value>& indices, bool wraps) {
  const int end = first + static_cast<int>(indices.size());
  std::vector<Shape> shapes;
  shapes.reserve(indices.size());
  for (const Value index : indices) shapes.push_back(index.shape());
  const Shape common = c.commonShape(shapes);
  Shape shape = x.shape();
  shape.insert(shape.erase(shape.begin() + first, shape.begin() + end), common.begin(), common.end());

  std::vector<Value> operands{x};
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis < first || axis >= end) {
      operands.push_back(iota(c.graph, shape, axis < first ? axis : axis + static_cast<int>(shape.size()) - x.rank()));
      continue;
    }
    const Value index = checkedIndex(c, indices[axis - first], x.shape()[axis], wraps);
    Shape aligned = index.shape();
    aligned.resize(aligned.size() + x.rank() - end, 1);
    operands.push_back(broadcast(reshape(index, aligned), shape));
  }
  return make(Op::Gather, operands);
}

Value index(Call& c) {
  Value x = c.tensor();
  const std::vector<Argument> given = c.list("indices");
  Axes indexed;
  Axes others;
  std::vector<Value> indices;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool used = axis < std::ssize(given) && !std::holds_alternative<std::monostate>(given[axis].value);
    (used ? indexed : others).push_back(axis);
    if (used) indices.push_back(c.tensorOf(given[axis]));
  }
  if (indexed.at(0) + std::ssize(indexed) == indexed.back() + 1) return indexRun(c, x, indexed[0], indices, true);
  // As in NumPy, indices that stand apart put their dimensions first.
  indexed.insert(indexed.end(), others.begin(), others.end());
  return indexRun(c, permute(x, indexed), 0, indices, true);
}

Value gather(Call& c) {
  c.ignore("sparse_grad");
  const Value x = c.tensor();
  const Value index = c.tensor("index");
  const int along = c.axis("dim", x.rank());
  std::vector<Value> operands{x};
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis != along) c.graph.assume(x.shape()[axis] - index.shape().at(axis));
    operands.push_back(axis == along ? checkedIndex(c, index, x.shape()[axis], false)
                                     : iota(c.graph, index.shape(), axis));
  }
  return make(Op::Gather, operands);
}

Value triangle(Call& c, bool lower) {
  const Value x = c.tensor();
  const Value row = iota(c.graph, x.shape(), x.rank() - 2);
  const Value diagonal = row + extent(c.graph, c.size("diagonal", 0));
  const Value column = iota(c.graph, x.shape(), x.rank() - 1);
  return select(make(Op::LessEqual, {lower ? column : diagonal, lower ? diagonal : column}), x, number(x, 0));
}

}  // namespace

void addIndexing(Operators& table) {
  table["embedding"] = {[](Call& c) {
    for (const char* onlyForGradients : {"padding_idx", "scale_grad_by_freq", "sparse"}) c.ignore(onlyForGradients);
    return indexRun(c, c.tensor("weight"), 0, {c.tensor("indices")}, false);
  }};
  table["index_select"] = {[](Call& c) {
    const Value index = c.view(c.tensor("index"), {-1});
    return indexRun(c, c.tensor(), c.axis("dim", c.tensor().rank()), {index}, false);
  }};
  table["index"] = {index};
  table["gather"] = {gather};
  table["tril"] = {[](Call& c) { return triangle(c, true); }};
  table["triu"] = {[](Call& c) { return triangle(c, false); }};
}

}  // namespace sol::pytorch
