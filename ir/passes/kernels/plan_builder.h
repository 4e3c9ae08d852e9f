// A plan under construction. graph_steps.cpp adds the steps of a graph, and control_steps.cpp those of its loops and
// branches, whose regions are graphs again.
#pragma once

#include "ir/passes/kernels/extraction.h"

namespace sol::ir {

class PlanBuilder {
 public:
  int addBuffer(const Type& type, const Axes& order) {
    plan.buffers.push_back({type, order});
    return static_cast<int>(plan.buffers.size()) - 1;
  }
  int addRowMajor(const Type& type) { return addBuffer(type, axesBetween(0, type.rank())); }

  // The launch, with the number of its kernel. Equal kernels get the same one.
  Step launchOf(Kernel kernel, Step launch);
  // Copies one buffer to another, which may have another layout.
  void addCopy(int from, int to);

  // Adds the steps that compute a graph's outputs in those buffers. Returns the positions of the inputs whose alias
  // holds: the steps are right even if such an input has the address of its output.
  std::set<int> addGraph(const Graph& graph, const DeviceTraits& device, const std::vector<int>& inputs,
                         const std::vector<int>& outputs, const std::set<int>& frozen = {});
  // Adds the steps of a loop or a branch. The results must be row-major.
  void addControl(const Node& node, const DeviceTraits& device, const std::vector<int>& operands,
                  const std::vector<int>& results);

  Plan plan;
  std::vector<Step> prepacking;

 private:
  std::map<std::string, int> known_;
};

}  // namespace sol::ir
