// One recorded ATen call, as the function that translates it sees it.
#pragma once

#include <functional>
#include <map>
#include <variant>

#include "ir/value.h"
#include "plugins/frameworks/pytorch/sizes.h"

namespace sol::pytorch {

using ir::Axes;
using ir::Op;
using ir::Value;

// Booleans are the sizes 0 and 1. A float is a scalar input of the graph, unless its value selects an algorithm.
struct Argument {
  std::variant<std::monostate, Value, Size, double, std::string, std::vector<Argument>> value;
};

class Call {
 public:
  Call(ir::Graph& graph, Sizes& sizes) : graph(graph), sizes(sizes) {}

  // Arguments go by their names in the operator's schema. One that is None is not there.
  void bind(std::string name, Argument argument);
  bool has(const std::string& name) const { return arguments_.contains(name); }
  // Fails if the translation has not looked at some argument, so that no overload is ever half understood.
  void requireAllRead() const;

  void ignore(const std::string& name) { read_.insert(name); }
  const Argument& argument(const std::string& name);
  // A number becomes a scalar.
  Value tensor(const std::string& name = "self") { return tensorOf(argument(name)); }
  Value tensorOf(const Argument& argument);
  // Converted to the result's dtype, which is where PyTorch's type promotion has led.
  Value promoted(const std::string& name = "self") { return cast(tensor(name), dtype); }
  Value promoted(const std::string& name, double fallback);
  std::vector<Argument> list(const std::string& name);
  Size size(const std::string& name);
  Size size(const std::string& name, const Size& fallback) { return has(name) ? size(name) : fallback; }
  int64_t integer(const std::string& name, int64_t fallback) { return sizes.fix(size(name, fallback)); }
  bool flag(const std::string& name, bool fallback = false) { return integer(name, fallback ? 1 : 0) != 0; }
  // Of an argument that the recorder left in the trace.
  double literal(const std::string& name);
  std::string text(const std::string& name, const std::string& fallback);
  Shape shape(const std::string& name);
  // A fixed number for each of `count` dimensions, where one number stands for all.
  Shape perDimension(const std::string& name, int count, int64_t fallback);

  // Negative axes count from the end.
  int axis(const std::string& name, int rank, int64_t fallback = 0) { return wrap(integer(name, fallback), rank); }
  Axes axes(const std::string& name, int rank);
  static int wrap(int64_t axis, int rank);

  // As ir::broadcast and ir::elementwise, but able to settle what variable sizes leave open.
  Shape commonShape(const std::vector<Shape>& shapes);
  Value expand(Value x, const Shape& shape);
  Value elementwise(Op op, std::vector<Value> operands);
  Value view(Value x, Shape shape);

  ir::Graph& graph;
  Sizes& sizes;
  DType dtype = DType::F32;  // Of the first recorded result.
  int results = 0;           // How many tensors the recorded call returned.

 private:
  std::map<std::string, Argument> arguments_;
  std::set<std::string> read_;
};

// One tensor or several.
struct Results : std::vector<Value> {
  Results() = default;
  Results(Value one) : vector{one} {}  // NOLINT(google-explicit-constructor)
};

struct Operator {
  std::function<Results(Call&)> translate;
  bool view = false;  // Its results may share memory with its first argument.
};

// By the schema's name, without "aten::", the overload, or the underscore of an in-place form.
using Operators = std::map<std::string, Operator>;

void addViews(Operators& table);
void addIndexing(Operators& table);
void addPointwise(Operators& table);
void addReductions(Operators& table);
void addLayers(Operators& table);

}  // namespace sol::pytorch
