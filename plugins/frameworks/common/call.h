// One node of a program, as the function that translates it sees it. docs/formats.md describes programs.
#pragma once

#include <variant>

#include "ir/library/arrays.h"
#include "ir/library/functions.h"
#include "plugins/frameworks/common/folding.h"
#include "plugins/frameworks/common/translation.h"

namespace sol::frontend {

// A single item is a list of one. A Value is a float attribute whose value stays in the client, as an input.
using Attribute = std::variant<std::vector<int64_t>, std::vector<double>, std::vector<std::string>, Value>;

class Call {
 public:
  Call(ir::Graph& graph, Sizes& sizes, Folding& folding) : graph(graph), sizes(sizes), folding(folding) {}

  // Operands go by their positions. An optional one may be missing.
  bool given(size_t i) const { return i < operands.size() && operands[i].graph != nullptr; }
  Value raw(size_t i) const;
  // The operand, widened if it is a 16-bit float. Results are narrowed back, unless `narrows` is turned off.
  Value operator[](size_t i) const { return cast(raw(i), widened(raw(i).dtype())); }
  // The operand of a unary function.
  Value input() const { return (*this)[0]; }
  std::vector<Value> all() const;
  // The values of an operand that is listed in the operator's Demands.
  Shape sizesIn(size_t i) const;
  Size sizeIn(size_t i) const;
  std::vector<int64_t> integersIn(size_t i) const;
  int64_t integerIn(size_t i) const { return sizes.fix(sizeIn(i)); }
  std::vector<double> realsIn(size_t i) const;

  bool has(const std::string& name) const { return attributes.contains(name); }
  void ignore(std::initializer_list<const char*> names) { read_.insert(names.begin(), names.end()); }
  // Fails if the translation has not read some attribute, so that none is silently ignored.
  void requireAllRead() const;
  // Empty if it is missing.
  std::vector<int64_t> integers(const std::string& name);
  std::vector<double> reals(const std::string& name);
  std::vector<std::string> texts(const std::string& name);
  // Fails beyond 32 bits, so that a product of two cannot overflow.
  int64_t integer(const std::string& name, int64_t fallback);
  bool flag(const std::string& name, bool fallback = false) { return integer(name, fallback ? 1 : 0) != 0; }
  double real(const std::string& name, double fallback);
  std::string text(const std::string& name, const std::string& fallback = "");
  // One of `choices`, which are separated by spaces. The first is the default.
  std::string choice(const std::string& name, std::string_view choices);
  // As a scalar of `like`'s dtype.
  Value scalar(const std::string& name, double fallback, Value like);
  int axis(const std::string& name, int rank, int64_t fallback) { return wrapped(integer(name, fallback), rank); }
  // `count` numbers, of 32 bits at most.
  Shape perDimension(const std::string& name, int count, int64_t fallback);
  // By its name in the IR.
  DType dtype(const std::string& name, DType fallback);

  // The operands are broadcast against each other.
  Value binary(Op op, Value a, Value b) const { return sizes.elementwise(op, {a, b}); }
  std::pair<Value, Value> pair(size_t a = 0, size_t b = 1) const;
  Value count(const Size& size, DType dtype) const { return cast(extent(graph, size), dtype); }
  // A run in which any of these is false has no result.
  void check(Value conditions) const { graph.addCheck(allOf(conditions).id); }

  ir::Graph& graph;
  Sizes& sizes;
  Folding& folding;
  std::vector<Value> operands;
  std::map<std::string, Attribute> attributes;
  int version = 0;  // Of the operator set.
  size_t results = 0;
  bool tracked = false;  // The network has gradients.
  bool narrows = true;

 private:
  template <class T>
  std::vector<T> list(const std::string& name);

  std::set<std::string> read_;
};

Axes wrapped(const std::vector<int64_t>& axes, int rank);

}  // namespace sol::frontend
