#include "ir/core/value.h"

#include <algorithm>

#include "ir/core/verifier.h"

namespace sol::ir {

Value make(Op op, const std::vector<Value>& operands, Shape attributes, Shape declared) {
  Graph& graph = *operands.at(0).graph;
  Node node{op, {}, std::move(attributes), {operands.front().dtype(), std::move(declared)}};
  for (const Value operand : operands) node.operands.push_back(operand.id);
  node.type = inferType(graph, node);
  return {&graph, graph.add(std::move(node))};
}

std::vector<Value> resultsOf(Value tuple) {
  std::vector<Value> results;
  for (Type& type : inferResults(*tuple.graph, tuple.node())) {
    results.push_back(
        {tuple.graph, tuple.graph->add({Op::Result, {tuple.id}, {std::ssize(results)}, std::move(type)})});
  }
  return results;
}

std::vector<Value> addTuple(Graph& graph, Node node) {
  node.type = inferType(graph, node);
  return resultsOf({&graph, graph.add(std::move(node))});
}

Value constant(Graph& graph, Type type, Scalar value) {
  return {&graph, graph.add({Op::Constant, {}, {}, std::move(type), value})};
}

Value number(Value like, double value) {
  return constant(*like.graph, {like.dtype(), {}}, Scalar::ofReal(like.dtype(), value));
}

Value iota(Graph& graph, Shape shape, int axis) {
  return {&graph, graph.add({Op::Iota, {}, {axis}, {DType::I64, std::move(shape)}})};
}

Value extent(Graph& graph, const Size& size) { return {&graph, graph.add({Op::Extent, {}, {size}, {DType::I64, {}}})}; }

Value ramp(Graph& graph, const Size& count, int axis, int rank) {
  Shape shape(rank, 1);
  shape.at(axis) = count;
  return iota(graph, shape, axis);
}

Value elementwise(Op op, std::vector<Value> operands) {
  Shape shape(std::ranges::max(operands, {}, &Value::rank).rank(), 1);
  for (const Value operand : operands) {
    auto size = shape.end() - operand.rank();
    for (const Size& own : operand.shape()) {
      if (*size == 1) *size = own;
      ++size;
    }
  }
  for (Value& operand : operands) operand = broadcast(operand, shape);
  return make(op, operands);
}

Value cast(Value x, DType dtype) {
  return x.dtype() == dtype ? x : Value{x.graph, x.graph->add({Op::Cast, {x.id}, {}, {dtype, x.shape()}})};
}

Value bitcast(Value x, DType dtype) { return {x.graph, x.graph->add({Op::Bitcast, {x.id}, {}, {dtype, x.shape()}})}; }

Value reshape(Value x, Shape shape) { return shape == x.shape() ? x : make(Op::Reshape, {x}, {}, std::move(shape)); }

Value permute(Value x, const Axes& axes) {
  return axes == axesBetween(0, x.rank()) ? x : make(Op::Permute, {x}, {axes.begin(), axes.end()});
}

Value transpose(Value x, int a, int b) {
  Axes axes = axesBetween(0, x.rank());
  std::swap(axes.at(a), axes.at(b));
  return permute(x, axes);
}

Value slice(Value x, int axis, const Size& start, const Size& count, int64_t step) {
  if (start == 0 && step == 1 && count == x.shape().at(axis)) return x;
  Shape attributes(x.rank(), 0);
  attributes.resize(2 * attributes.size(), 1);
  attributes.at(axis) = start;
  attributes.at(x.rank() + axis) = step;
  Shape shape = x.shape();
  shape[axis] = count;
  return make(Op::Slice, {x}, std::move(attributes), std::move(shape));
}

Value broadcast(Value x, const Shape& shape) {
  if (x.node().op == Op::Constant) return constant(*x.graph, {x.dtype(), shape}, x.node().value);
  Shape aligned = x.shape();
  if (aligned.size() < shape.size()) aligned.insert(aligned.begin(), shape.size() - aligned.size(), 1);
  x = reshape(x, aligned);
  return aligned == shape ? x : make(Op::Broadcast, {x}, {}, shape);
}

Value withAxis(Value x, int axis) {
  if (axis < 0 || axis > x.rank()) fail(SOL_UNSUPPORTED, "it adds dimension {} to {}", axis, x.rank());
  Shape shape = x.shape();
  shape.insert(shape.begin() + axis, 1);
  return reshape(x, shape);
}

Value take(Value x, int axis, const Size& position) {
  const Value thin = slice(x, axis, position, 1);
  Shape shape = x.shape();
  shape.erase(shape.begin() + axis);
  return reshape(thin, shape);
}

Value update(Value x, Value part, Shape starts) {
  return part.shape() == x.shape() ? part : make(Op::Update, {x, part}, std::move(starts));
}

Value sliceAt(Value x, const Shape& starts, Shape shape) {
  if (shape == x.shape()) return x;
  Shape attributes = starts;
  attributes.resize(2 * starts.size(), 1);
  return make(Op::Slice, {x}, std::move(attributes), std::move(shape));
}

Value reduce(Op op, Value x, const Axes& axes) { return make(op, {x}, {axes.begin(), axes.end()}); }

Value mean(Value x, const Axes& axes) {
  const Value sum = reduce(Op::ReduceSum, x, axes);
  return sum / cast(broadcast(extent(*x.graph, product(pick(x.shape(), axes))), sum.shape()), x.dtype());
}

Value customGradient(Value value, Value standIn) {
  return isFloat(value.dtype()) ? elementwise(Op::CustomGradient, {value, standIn}) : value;
}

Value detached(Value x) { return customGradient(x, number(x, 0)); }

Value allOf(Value x) { return reshape(reduce(Op::ReduceMin, cast(x, DType::Bool), axesBetween(0, x.rank())), {}); }

}  // namespace sol::ir
