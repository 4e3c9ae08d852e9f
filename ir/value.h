// Builds graphs the way one writes array code. Framework plugins and composites are written with it.
#pragma once

#include "ir/graph.h"

namespace sol::ir {

// A node of a graph under construction.
struct Value {
  Graph* graph;
  NodeId id;

  const Node& node() const { return (*graph)[id]; }
  const Shape& shape() const { return node().type.shape; }
  DType dtype() const { return node().type.dtype; }
  int rank() const { return node().type.rank(); }
};

// Adds a node with its type inferred. `declared` is for the operators whose shape nothing else implies.
Value make(Op op, const std::vector<Value>& operands, Shape attributes = {}, Shape declared = {});

Value constant(Graph& graph, Type type, Scalar value);
// A scalar of `like`'s dtype.
Value number(Value like, double value);
Value iota(Graph& graph, Shape shape, int axis);
Value extent(Graph& graph, const Size& size);

// Broadcasts the operands against each other, from their last dimension.
Value elementwise(Op op, std::vector<Value> operands);
Value cast(Value x, DType dtype);

// Each returns `x` itself when it would change nothing.
Value reshape(Value x, Shape shape);
Value permute(Value x, const Axes& axes);
Value transpose(Value x, int a, int b);
Value slice(Value x, int axis, const Size& start, const Size& count, int64_t step = 1);
Value broadcast(Value x, const Shape& shape);

Value reduce(Op op, Value x, const Axes& axes);
Value mean(Value x, const Axes& axes);
// A boolean scalar.
Value allOf(Value x);

inline Value operator+(Value a, Value b) { return elementwise(Op::Add, {a, b}); }
inline Value operator-(Value a, Value b) { return elementwise(Op::Sub, {a, b}); }
inline Value operator*(Value a, Value b) { return elementwise(Op::Mul, {a, b}); }
inline Value operator/(Value a, Value b) { return elementwise(Op::Div, {a, b}); }
inline Value operator+(Value a, double b) { return a + number(a, b); }
inline Value operator*(Value a, double b) { return a * number(a, b); }
inline Value select(Value condition, Value a, Value b) { return elementwise(Op::Select, {condition, a, b}); }

}  // namespace sol::ir
