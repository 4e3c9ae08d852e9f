// Makes the graph's gradients go where autograd's would.
#pragma once

#include "ir/passes/activity.h"

namespace sol::pytorch {

class Gradients {
 public:
  explicit Gradients(ir::Graph& graph) : graph_(graph), activity_(graph) {}

  // Names a tensor that is a differentiable output.
  void expose(int64_t id) { exposed_.insert(id); }
  bool reach(const std::vector<ir::Value>& operands);

  // For a result that autograd tracks, whose nodes start at `first`. It fails if one of those has no gradient. If the
  // result is piecewise constant, as a sign is, the operands get zeros, which to an optimizer is not the same as None.
  ir::Value connect(ir::Value result, const std::vector<ir::Value>& operands, ir::NodeId first);

  // An exposed tensor's hooks see its own gradient alone, even if another tensor is computed in the same way.
  ir::Value distinct(int64_t id, ir::Value value);

 private:
  ir::Graph& graph_;
  ir::Activity activity_;
  std::set<int64_t> exposed_;
  int64_t tags_ = 0;
};

}  // namespace sol::pytorch
