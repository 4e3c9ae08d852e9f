// An unrolled loop walks along a tensor: each of its steps reads or updates a slice at another offset. Those offsets,
// and the tensor's length, become arguments of the kernels, so that all steps share them.
#pragma once

#include "ir/plan/plan.h"

namespace sol::ir {

// For each long walk, the offset at which a kernel is.
using WalkOffsets = std::map<int, int64_t>;

class Walks {
 public:
  explicit Walks(const Graph& graph);

  // The axes along which a slice or an update is one of many.
  const Axes& axesOf(NodeId id) const { return axes_[id]; }
  // Of a slice, an update, or a view of a slice. Only walks that read each element once count.
  const WalkOffsets& offsetsOf(NodeId id) const { return offsets_[id]; }
  // Whether the node is one of many constants that are whole numbers, as the number of the step is.
  bool isCounter(NodeId id) const { return counters_.contains(id); }

 private:
  void findCounters(const Graph& graph);

  std::set<NodeId> counters_;
  std::vector<Axes> axes_;
  std::vector<WalkOffsets> offsets_;
};

// Whether the two belong to different steps of one walk. A kernel that had both would not suit every number of steps.
bool areDifferentSteps(const WalkOffsets& a, const WalkOffsets& b);

}  // namespace sol::ir
