// Builds graphs the way one writes array code. Framework plugins and composites are written with it.
#pragma once

#include "ir/core/views.h"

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

// A Result node for each of a tuple's results.
std::vector<Value> resultsOf(Value tuple);
// Adds a tuple whose type is still to be inferred, and returns its results.
std::vector<Value> addTuple(Graph& graph, Node node);

Value constant(Graph& graph, Type type, Scalar value);
// A scalar of `like`'s dtype.
Value number(Value like, double value);
Value iota(Graph& graph, Shape shape, int axis);
Value extent(Graph& graph, const Size& size);
// 0, 1... along `axis` of a tensor of that rank, whose other sizes are 1.
Value ramp(Graph& graph, const Size& count, int axis = 0, int rank = 1);

// Broadcasts the operands against each other, from their last dimension.
Value elementwise(Op op, std::vector<Value> operands);
Value cast(Value x, DType dtype);
Value bitcast(Value x, DType dtype);

// Each returns `x` itself when it would change nothing.
Value reshape(Value x, Shape shape);
Value permute(Value x, const Axes& axes);
Value transpose(Value x, int a, int b);
Value slice(Value x, int axis, const Size& start, const Size& count, int64_t step = 1);
Value broadcast(Value x, const Shape& shape);
// Inserts a dimension of size 1.
Value withAxis(Value x, int axis);
// Indexes `axis` at `position`, and drops that dimension.
Value take(Value x, int axis, const Size& position);

// `x` with `part` in place of the slice that starts at `starts`. The part must lie within x at all sizes.
Value update(Value x, Value part, Shape starts);
// The slice of that shape at `starts`, with steps of 1.
Value sliceAt(Value x, const Shape& starts, Shape shape);

Value reduce(Op op, Value x, const Axes& axes);
Value mean(Value x, const Axes& axes);
// Whether all elements are true, as a scalar.
Value allOf(Value x);

inline Value operator+(Value a, Value b) { return elementwise(Op::Add, {a, b}); }
inline Value operator-(Value a, Value b) { return elementwise(Op::Sub, {a, b}); }
inline Value operator*(Value a, Value b) { return elementwise(Op::Mul, {a, b}); }
inline Value operator/(Value a, Value b) { return elementwise(Op::Div, {a, b}); }
inline Value operator&(Value a, Value b) { return elementwise(Op::And, {a, b}); }
inline Value operator|(Value a, Value b) { return elementwise(Op::Or, {a, b}); }
inline Value operator-(Value x) { return make(Op::Neg, {x}); }
inline Value operator~(Value x) { return make(Op::Not, {x}); }
inline Value operator+(Value a, double b) { return a + number(a, b); }
inline Value operator-(Value a, double b) { return a - number(a, b); }
inline Value operator*(Value a, double b) { return a * number(a, b); }
inline Value operator/(Value a, double b) { return a / number(a, b); }
inline Value operator-(double a, Value b) { return number(b, a) - b; }
inline Value operator/(double a, Value b) { return number(b, a) / b; }

// Gradients go to `standIn`, whose own value is never computed.
Value customGradient(Value value, Value standIn);
// Stops the gradient.
Value detached(Value x);
// `y`, with `slope` as its derivative by `x`. For a formula whose own derivative is wrong at a kink, or unstable.
inline Value withSlope(Value y, Value x, Value slope) { return customGradient(y, x * detached(slope)); }

// Either operand may be a number, which takes the other's dtype.
struct Operand {
  Operand(Value value) : value(value) {}         // NOLINT(google-explicit-constructor)
  Operand(double literal) : literal(literal) {}  // NOLINT(google-explicit-constructor)
  Value beside(const Operand& other) const { return value.graph != nullptr ? value : number(other.value, literal); }

  Value value{};
  double literal = 0;
};
inline Value binary(Op op, Operand a, Operand b) { return elementwise(op, {a.beside(b), b.beside(a)}); }
inline Value less(Operand a, Operand b) { return binary(Op::Less, a, b); }
inline Value lessEqual(Operand a, Operand b) { return binary(Op::LessEqual, a, b); }
inline Value equal(Operand a, Operand b) { return binary(Op::Equal, a, b); }
inline Value larger(Operand a, Operand b) { return binary(Op::Max, a, b); }
inline Value smaller(Operand a, Operand b) { return binary(Op::Min, a, b); }
inline Value select(Value condition, Operand a, Operand b) {
  return elementwise(Op::Select, {condition, a.beside(b), b.beside(a)});
}

}  // namespace sol::ir
