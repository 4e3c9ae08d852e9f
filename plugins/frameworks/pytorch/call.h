// One recorded ATen call, as the function that translates it sees it.
#pragma once

#include <map>
#include <variant>

#include "plugins/frameworks/common/translation.h"

namespace sol::pytorch {

using namespace frontend;

// Booleans are the sizes 0 and 1. A float is a scalar input of the graph, unless its value selects an algorithm.
struct Argument {
  std::variant<std::monostate, Value, Size, double, std::string, std::vector<Argument>> value;
  bool number = false;  // A Python float, though it is an input.
};

// Which matmuls, convolutions and attention are calls of PyTorch's own kernels.
enum class Libraries : uint8_t { None, BFloat16, All };

class Call {
 public:
  Call(ir::Graph& graph, Sizes& sizes) : graph(graph), sizes(sizes) {}

  // Arguments go by their names in the operator's schema. One that is None is not there.
  void bind(std::string name, Argument argument);
  bool has(const std::string& name) const { return arguments_.contains(name); }
  // Fails if the translation has not read some argument, so that none is silently ignored.
  void requireAllRead() const;

  void ignore(const std::string& name) { read_.insert(name); }
  // All the tensors among its arguments.
  std::vector<Value> operands() const;
  const Argument& argument(const std::string& name);
  template <class T>
  bool is(const std::string& name) const {
    return has(name) && std::holds_alternative<T>(arguments_.at(name).value);
  }
  // The first of `names` that is there, for overloads that differ in them.
  std::string which(std::initializer_list<const char*> names) const;

  // A number becomes a scalar. A 16-bit float is widened, except for a view.
  Value tensor(const std::string& name = "self") { return tensorOf(argument(name)); }
  Value tensorOf(const Argument& argument);
  // The argument in the result's dtype, which follows PyTorch's type promotion.
  Value promoted(const std::string& name = "self") { return promotedOf(argument(name)); }
  Value promotedOf(const Argument& argument);
  Value promoted(const std::string& name, double fallback);
  // The operand of a unary function.
  Value input() { return promoted(); }
  // Two promoted arguments, broadcast against each other.
  std::pair<Value, Value> pair(const std::string& a = "self", const std::string& b = "other");
  // The dtype that PyTorch would compute in.
  DType commonType(const std::string& a, const std::string& b);
  // A size, as a scalar of the result's dtype.
  Value count(const Size& size) { return cast(extent(graph, size), dtype); }
  std::vector<Value> tensors(const std::string& name);
  std::vector<Argument> list(const std::string& name);
  Size size(const std::string& name);
  Size size(const std::string& name, const Size& fallback) { return has(name) ? size(name) : fallback; }
  // Fails beyond 32 bits, as perDimension() does, so that a product of two cannot overflow.
  int64_t integer(const std::string& name, int64_t fallback) { return modest(size(name, fallback), name); }
  bool flag(const std::string& name, bool fallback = false) { return integer(name, fallback ? 1 : 0) != 0; }
  // The value of a float argument that is a literal in the trace, and not an input.
  double literal(const std::string& name);
  double literal(const std::string& name, double fallback) { return has(name) ? literal(name) : fallback; }
  std::string text(const std::string& name, const std::string& fallback);
  Shape shape(const std::string& name);
  // A fixed number for each of `count` dimensions, where one number stands for all.
  Shape perDimension(const std::string& name, int count, int64_t fallback);

  // Negative axes count from the end. A scalar counts as a vector.
  int axis(const std::string& name, int rank, int64_t fallback = 0) { return wrapped(integer(name, fallback), rank); }
  Axes axes(const std::string& name, int rank);

  Shape commonShape(const std::vector<Shape>& shapes) const { return sizes.commonShape(shapes); }
  Value expand(Value x, const Shape& shape) const { return sizes.expand(x, shape); }
  Value elementwise(Op op, std::vector<Value> operands) const { return sizes.elementwise(op, std::move(operands)); }
  Value view(Value x, Shape shape) const { return sizes.view(x, std::move(shape)); }

  // A run in which any of these is false has no result, so that PyTorch runs and raises its own error.
  void check(Value conditions) { graph.addCheck(allOf(conditions).id); }
  // As i64. An index out of range fails a check. With `wraps`, negative ones count from the end.
  Value checkedIndex(Value index, const Size& size, bool wraps) const;

  void setResultType(DType recorded) {
    stored = recorded;
    dtype = widens ? widened(recorded) : recorded;
  }

  ir::Graph& graph;
  Sizes& sizes;
  Libraries libraries = Libraries::None;
  // If it is set, a bad index does not end the run. It makes this boolean scalar false instead.
  Value* indicesFit = nullptr;
  bool widens = true;
  bool tracked = false;                  // A gradient will go through it.
  DType stored = DType::F32;             // The dtype of the first recorded result.
  DType dtype = DType::F32;              // The dtype that the result is computed in.
  std::map<std::string, Value> updates;  // New values for arguments that the operator changes on the side.
  std::vector<DType> resultTypes;        // Of all recorded results.
  int results = 0;                       // How many tensors the recorded call returned.

 private:
  int64_t modest(const Size& size, const std::string& name);

  std::map<std::string, Argument> arguments_;
  std::set<std::string> read_;
};

}  // namespace sol::pytorch
