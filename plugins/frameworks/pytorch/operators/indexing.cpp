// Operators that read at positions taken from a tensor.
#include "plugins/frameworks/pytorch/operators/indexing.h"
#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

Value embedding(Call& c) {
  const bool unusual = c.flag("scale_grad_by_freq") | c.flag("sparse");
  require(!c.tracked || !unusual, "sparse gradients and those scaled by frequency are not supported");
  const Value index = c.checkedIndex(c.tensor("indices"), c.tensor("weight").shape().at(0), false);
  const Value rows = lookUp(c.tensor("weight"), 0, index);
  const Size padding = c.size("padding_idx", -1);
  if (!c.tracked || padding == -1) return rows;
  return customGradient(rows, select(withAxis(equal(index, extent(c.graph, padding)), index.rank()), 0, rows));
}

Value takeAlong(Call& c) {
  require(c.has("dim"), "it is supported only with dim");
  const Value x = c.tensor();
  const int axis = c.axis("dim", x.rank());
  const Value index = c.checkedIndex(c.tensor("indices"), x.shape().at(axis), true);
  Shape shape = x.shape();
  shape[axis] = index.shape().at(axis);
  shape = c.commonShape({shape, index.shape()});
  Shape source = shape;
  source[axis] = x.shape()[axis];
  return gather(broadcast(x, source), coordinatesAlong(broadcast(index, shape), axis));
}

// Each true element of the mask takes the next of the source's.
Value maskedScatter(Call& c) {
  const Shape shape = c.commonShape({c.tensor().shape(), c.tensor("mask").shape()});
  const Value mask = broadcast(c.tensor("mask"), shape);
  const Value source = c.view(c.tensor("source"), {product(c.tensor("source").shape())});
  const Value taken = make(Op::ScanSum, {cast(reshape(mask, {product(shape)}), DType::I64)}, {0});
  c.check(lessEqual(taken, extent(c.graph, source.shape()[0])));
  return select(mask, reshape(lookUp(source, 0, taken - 1), shape), c.tensor());
}

// Counts the boundaries before each value, which beats searching only while they are few.
Value bucketOf(Call& c, const std::string& name) {
  constexpr int64_t kMostBoundaries = 1024;
  const DType common = widened(c.commonType("self", name));
  const Value x = cast(c.tensor(), common);
  Value boundaries = cast(c.tensor(name), common);
  require(c.sizes.less(boundaries.shape().at(boundaries.rank() - 1), kMostBoundaries + 1),
          "it has too many boundaries");
  if (boundaries.rank() > 1) boundaries = withAxis(boundaries, boundaries.rank() - 1);
  c.ignore("out_int32");
  const bool right = c.text("side", "") == "right";
  const Value value = withAxis(x, x.rank());
  const Value after = c.flag("right") || right ? c.elementwise(Op::Less, {value, boundaries})
                                               : c.elementwise(Op::LessEqual, {value, boundaries});
  return reshape(reduce(Op::ReduceSum, cast(~after, c.dtype), {x.rank()}), x.shape());
}

Value isIn(Call& c) {
  const std::string ours = c.which({"elements", "element"});
  const std::string theirs = c.which({"test_elements", "test_element"});
  const DType common = widened(c.commonType(ours, theirs));
  const Value x = cast(c.tensor(ours), common);
  const Value set = cast(c.tensor(theirs), common);
  require(c.sizes.less(product(set.shape()), 1025), "it has too many test elements");
  c.ignore("assume_unique");
  const Value found =
      reduce(Op::ReduceMax, equal(withAxis(x, x.rank()), reshape(set, {product(set.shape())})), {x.rank()});
  return reshape(c.flag("invert") ? ~found : found, x.shape());
}

}  // namespace

std::vector<Value> listCoordinates(Call& c, const Shape& shape) {
  const std::vector<Argument> given = c.list("indices");
  Axes order;
  Axes others;
  std::vector<Value> indices;
  std::vector<Shape> shapes;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    const bool used = axis < std::ssize(given) && !std::holds_alternative<std::monostate>(given[axis].value);
    if (!used) {
      others.push_back(axis);
      continue;
    }
    order.push_back(axis);
    indices.push_back(c.checkedIndex(c.tensorOf(given[axis]), shape[axis], true));
    shapes.push_back(indices.back().shape());
  }
  const Shape common = c.commonShape(shapes);
  for (Value& index : indices) index = broadcast(index, common);
  if (order.at(0) + std::ssize(order) == order.back() + 1) return coordinatesInPlaceOf(shape, order[0], indices);
  // As in NumPy, indices that stand apart put their dimensions first.
  order.insert(order.end(), others.begin(), others.end());
  const std::vector<Value> moved = coordinatesInPlaceOf(pick(shape, order), 0, indices);
  std::vector<Value> coordinates;
  for (const int position : ir::inverse(order)) coordinates.push_back(moved[position]);
  return coordinates;
}

std::vector<Value> elementCoordinates(Call& c, const Shape& shape) {
  const Value index = atLeastVector(c.tensor("index"));
  const int axis = c.axis("dim", static_cast<int>(shape.size()));
  require(index.rank() == std::ssize(shape), "the index has another number of dimensions");
  for (int i = 0; i < index.rank(); ++i) {
    if (i != axis) c.graph.assume(shape[i] - index.shape()[i]);
  }
  return coordinatesAlong(c.checkedIndex(index, shape[axis], false), axis);
}

std::vector<Value> sliceCoordinates(Call& c, const Shape& shape, bool wraps) {
  const int axis = c.axis("dim", static_cast<int>(shape.size()));
  return ir::coordinatesInPlaceOf(shape, axis, {c.checkedIndex(atLeastVector(c.tensor("index")), shape[axis], wraps)});
}

void addIndexing(Operators& table) {
  table.define("embedding", embedding);
  table.define("index _unsafe_index",
               [](Call& c) { return gather(c.tensor(), listCoordinates(c, c.tensor().shape())); });
  table.define("index_select", [](Call& c) {
    const Value x = atLeastVector(c.tensor());
    const Value result = gather(x, sliceCoordinates(c, x.shape(), false));
    return c.tensor().rank() == 0 ? c.view(result, {}) : result;
  });
  table.define("gather", [](Call& c) {
    c.ignore("sparse_grad");
    const Value x = atLeastVector(c.tensor());
    return reshape(gather(x, elementCoordinates(c, x.shape())), c.tensor("index").shape());
  });
  table.define("take", [](Call& c) {
    const Size count = product(c.tensor().shape());
    return lookUp(reshape(c.tensor(), {count}), 0, c.checkedIndex(c.tensor("index"), count, true));
  });
  table.define("take_along_dim", takeAlong);
  table.define("masked_scatter", maskedScatter);
  table.define("bucketize", [](Call& c) { return bucketOf(c, "boundaries"); });
  table.define("searchsorted", [](Call& c) { return bucketOf(c, "sorted_sequence"); });
  table.define("isin", isIn);
}

}  // namespace sol::pytorch
