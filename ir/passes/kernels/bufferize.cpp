// Scheduling, fusion and grouping only try to leave a tensor dead before it is overwritten. This pass alone decides
// whether it is, from what the kernels really read.
#include "ir/passes/kernels/fused_graph.h"

namespace sol::ir {
namespace {

// Whether each thread of the root's own kernel reads only such elements of `base` as no other thread writes.
bool readsSafely(const FusedGraph& fused, NodeId root, NodeId base) {
  const std::set<FusedGraph::Read> reads = fused.readsOf(root);
  // The tiles of a kernel with an anchor may overlap, so it may write an element twice.
  const bool writesOnce = std::ranges::none_of(reads, [&](const FusedGraph::Read& read) {
    return isAnchor(fused[read.id]) && (read.id == root || !fused.isMaterialized(read.id));
  });
  return std::ranges::all_of(reads, [&](const FusedGraph::Read& read) {
    if (read.id != base) return true;
    if (!isWriter(fused[root])) return read.aligned && writesOnce;
    if (read.reader == kNoNode) return false;
    const Overlap overlap = overlapOf(fused.graph, fused[read.reader], fused[root]);
    return overlap == Overlap::None || (overlap == Overlap::Exact && read.readerIsAligned && writesOnce);
  });
}

}  // namespace

std::vector<bool> bufferize(const FusedGraph& fused, const std::vector<Group>& groups) {
  const Graph& graph = fused.graph;
  // For each node, the roots that read it in the last group that does.
  std::vector<std::pair<const Group*, std::set<NodeId>>> lastReaders(graph.size());
  for (const Group& group : groups) {
    for (const NodeId root : group) {
      std::set<NodeId> read;
      if (isWriter(graph[root])) read = fused.sourcesOf(graph[root].operands.front());
      for (const FusedGraph::Read& each : fused.readsOf(root)) read.insert(each.id);
      for (const NodeId id : read) {
        if (id == root) continue;
        if (lastReaders[id].first != &group) lastReaders[id] = {&group, {}};
        lastReaders[id].second.insert(root);
      }
    }
  }
  std::vector<bool> isKept = fused.frozen;
  for (const Port& port : graph.outputs()) isKept[port.node] = true;
  for (const NodeId check : graph.checks()) isKept[check] = true;

  std::vector<bool> inPlace(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const NodeId base = fused.overwritten[id];
    if (base == kNoNode || !fused.isRoot(id) || !fused.isMaterialized(base) || isKept[base]) continue;
    inPlace[id] = lastReaders[base].second == std::set{id} && fused.layouts[base] == fused.layouts[id] &&
                  readsSafely(fused, id, base);
  }
  return inPlace;
}

bool overwritesAll(const FusedGraph& fused, NodeId last) {
  const Shape& whole = fused[last].type.shape;
  const Shape& counts = fused[UpdateView{fused[last]}.part()].type.shape;
  const auto partial = std::ranges::mismatch(whole, counts).in1;
  if (partial == whole.end()) return true;
  const auto axis = partial - whole.begin();
  std::set<Size> starts;
  for (NodeId id = last; fused[id].op == Op::Update; id = UpdateView{fused[id]}.base()) {
    if (fused[UpdateView{fused[id]}.part()].type.shape != counts || (id != last && fused.uses[id] > 1)) return false;
    starts.insert(UpdateView{fused[id]}.starts()[axis]);
  }
  Shape covered = counts;
  for (covered[axis] = 0; starts.erase(covered[axis]) > 0;) covered[axis] = covered[axis] + counts[axis];
  return covered == whole;
}

}  // namespace sol::ir
