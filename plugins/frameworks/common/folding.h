#pragma once

#include <map>

#include "ir/interpreter/interpreter.h"
#include "plugins/frameworks/common/sizes.h"

namespace sol::frontend {

// One element of a tensor whose contents are known. Its dtype says which field holds it.
struct Element {
  Size integer;
  double real = 0;
};
using Elements = std::vector<Element>;

// Constant folding, for the tensors that follow from constants and shapes. Integer arithmetic keeps variable sizes
// symbolic, and any other operator fixes them.
class Folding {
 public:
  Folding(const ir::Graph& graph, Sizes& sizes) : graph_(graph), sizes_(sizes) {}

  // Gives the known values of an input.
  void declare(Value x, Elements elements);
  bool knows(Value x);
  // The elements in row-major order. Fails unless knows(x).
  const Elements& of(Value x);

 private:
  ir::Tensor fixed(ir::NodeId id);
  Elements evaluate(const ir::Node& node);
  Elements rearrange(const ir::Node& node);
  std::optional<Size> apply(const ir::Node& node, const Shape& operands);
  std::optional<Elements> symbolically(const ir::Node& node);

  const ir::Graph& graph_;
  Sizes& sizes_;
  std::map<ir::NodeId, Elements> elements_;
  std::vector<bool> knowable_;
  int64_t work_ = 0;
};

}  // namespace sol::frontend
