#pragma once

#include <map>

#include "ir/interpreter/interpreter.h"
#include "plugins/frameworks/common/fractions.h"

namespace sol::frontend {

// One element of a tensor whose contents are known. Its dtype says which field holds it.
struct Element {
  Size integer;
  double real = 0;
  int64_t divisor = 0;  // Unless it is 0, this is a float that varies: `integer` divided by it.
};
using Elements = std::vector<Element>;

// Constant folding, for the tensors that follow from constants and shapes. Variable sizes stay symbolic through
// integer arithmetic and exact arithmetic on floats. Any other operator fixes them.
class Folding {
 public:
  Folding(const ir::Graph& graph, Sizes& sizes) : graph_(graph), sizes_(sizes) {}

  // Gives the known values of an input.
  void declare(Value x, Elements elements);
  bool knows(Value x);
  // The elements in row-major order. Fails unless knows(x).
  const Elements& of(Value x);
  // Those of floats, with their sizes fixed.
  std::vector<double> realsOf(Value x);
  // Of a tensor with one float. Nothing if it has been rounded.
  std::optional<Fraction> fractionOf(Value x);

 private:
  std::optional<ir::NodeId> nextOperand(ir::NodeId id);
  ir::Scalar fixed(const Element& element, DType dtype);
  ir::Tensor fixed(ir::NodeId id);
  Elements evaluate(const ir::Node& node);
  Elements rearrange(const ir::Node& node);
  std::optional<Size> apply(const ir::Node& node, const Shape& operands);
  std::optional<Elements> symbolically(const ir::Node& node);
  std::optional<Elements> inFractions(const ir::Node& node);

  const ir::Graph& graph_;
  Sizes& sizes_;
  std::map<ir::NodeId, Elements> elements_;
  std::vector<bool> knowable_;
  int64_t work_ = 0;
};

}  // namespace sol::frontend
