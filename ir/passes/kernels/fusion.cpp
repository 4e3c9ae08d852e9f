// Walks from the outputs to the inputs. A node joins the kernel that uses it if that kernel would compute each of its
// elements just once; otherwise it is materialized, and starts a kernel of its own.
#include <algorithm>

#include "ir/passes/kernels/in_place.h"
#include "ir/passes/kernels/strided.h"
#include "ir/passes/kernels/walks.h"

namespace sol::ir {
namespace {

// A node that reads no memory and takes at most this many operators is recomputed wherever it is needed.
constexpr int kFreeOperators = 6;
constexpr std::array kPlain{Op::Add,  Op::Sub,       Op::Mul,   Op::Neg, Op::Max, Op::Min, Op::Relu,  Op::Clamp,
                            Op::Less, Op::LessEqual, Op::Equal, Op::And, Op::Or,  Op::Not, Op::Select};

struct Use {
  NodeId kernel = kNoNode;
  // The nearest node on the way from the kernel's output that changes the coordinates, if any.
  NodeId via = kNoNode;
  bool shared = false;      // Whether several kernels use it, or one kernel by several paths.
  bool reread = false;      // Whether each element is read several times, as by a broadcast or a contraction.
  bool moved = false;       // Whether any path changes the order of the elements.
  bool isPart = false;      // Whether it is the part that an update writes, but for dimensions of size 1.
  NodeId last = kernel;     // The last of the kernels that use it.
  bool recomputed = false;  // Whether it would be computed for each of those reads, and not copied to the cache once.

  void add(const Use& other) {
    shared = shared || other.shared || (kernel != kNoNode && (kernel != other.kernel || via != other.via));
    reread = reread || other.reread;
    recomputed = recomputed || other.recomputed;
    moved = moved || other.moved;
    isPart = other.isPart && kernel == kNoNode;
    last = std::max(last, other.last);
    kernel = other.kernel;
    via = other.via;
  }
};

// To pick a matrix only moves a base address.
bool costsNothing(const Graph& graph, const Node& node) {
  return isAlias(graph, node) || picksWholeMatrices(graph, node);
}

// A kernel that packs weights can round them on the way.
bool roundsWeights(const Graph& graph, const Node& node, const DeviceTraits& device) {
  if (device.channelBlock == 0 || node.op != Op::Cast || !isHalf(node.type.dtype)) return false;
  const Node& source = graph[node.operands.front()];
  return source.op == Op::Input && graph.portOf(source).parameter;
}

bool readsRepeatedly(const Graph& graph, const Node& node, size_t operand) {
  if (isAttention(node) && operand == AttentionView::kFactors) return false;
  const bool isBias = (node.op == Op::Attention || node.op == Op::PartialAttention) && operand == AttentionView::kBias;
  if (isBias && graph[node.operands[operand]].op == Op::Add) return false;
  if (node.op == Op::Broadcast || node.family() == Family::Contraction) return true;
  if (node.op == Op::Gather) return operand == 0;
  if (node.family() == Family::Scatter) return false;
  return graph[node.operands[operand]].type.rank() < node.type.rank() && node.op != Op::Reshape;
}

// Whether a CPU's channels-last kernel for the node computes each element of that operand only once or twice.
bool readsNearlyOnce(const Graph& graph, const Node& node, size_t operand, const DeviceTraits& device) {
  if (device.simt || device.channelBlock == 0) return false;
  if (node.op == Op::ConvGradient) return true;
  if (node.op == Op::PoolMax || node.op == Op::PoolPlace) {
    const Window window = windowOf(graph, node);
    return provablyLess(product(window.extents), 3 * product(window.strides));
  }
  return node.op == Op::Conv && operand == 0 && graph[node.operands[1]].type.shape[1] != 1;
}

// The operators that each node takes to compute from constants and coordinates alone, or more than kFreeOperators.
// On a SIMT device, where a launch is dear, a scalar input counts as a constant.
std::vector<int> costWithoutMemory(const Graph& graph, bool simt) {
  std::vector<int> cost(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const bool free = (node.op != Op::Input || (simt && node.type.rank() == 0)) && node.op != Op::Result &&
                      node.family() != Family::Assembly && !isAnchor(node);
    cost[id] = !free ? kFreeOperators + 1 : node.family() == Family::Elementwise ? 1 : 0;
    for (const NodeId operand : node.operands) cost[id] = std::min(cost[id] + cost[operand], kFreeOperators + 1);
  }
  return cost;
}

// The nodes that a few cheap operators compute from one tensor that is in memory anyway. Recomputing such a node in
// each kernel reads no more memory than materializing it would.
std::vector<bool> cheapToRepeat(const Graph& graph) {
  constexpr int kMostOperators = 12;
  std::vector<int> users(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const NodeId operand : graph[id].operands) ++users[operand];
  }
  std::vector<bool> cheap(graph.size());
  std::vector<NodeId> source(graph.size(), kNoNode);
  std::vector<int> cost(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    std::set<NodeId> tensors;
    for (const NodeId operand : node.operands) {
      if (graph[operand].op == Op::Broadcast || graph[operand].op == Op::Constant) continue;
      tensors.insert(cheap[operand] ? source[operand] : operand);
      cost[id] = std::max(cost[id], cheap[operand] ? cost[operand] : 0);
    }
    if (tensors.size() != 1 || ++cost[id] > kMostOperators || std::ranges::count(kPlain, node.op) == 0) continue;
    source[id] = *tensors.begin();
    cheap[id] = graph[source[id]].op == Op::Input || users[source[id]] > 2;
  }
  return cheap;
}

// The same in a CPU's channels-last layout, with the gradients of a ReLU that follows a batch norm. All kernels that
// read such a gradient read the norm's input too, and so have its mask for nothing. The phases of a strided
// convolution's gradient are then interleaved by those kernels.
std::vector<bool> cheapToRepeatWithMasks(const Graph& graph) {
  std::vector<bool> cheap = cheapToRepeat(graph);
  const auto comesFromNorm = [&](NodeId id) {
    while (cheap[id] && graph[id].op != Op::Sub) {
      const auto next = std::ranges::find_if(graph[id].operands, [&](NodeId operand) { return cheap[operand]; });
      if (next == graph[id].operands.end()) return false;
      id = *next;
    }
    return cheap[id] && graph[graph[id].operands[1]].op == Op::Broadcast;
  };
  const std::function<bool(NodeId)> repeatInterleaving = [&](NodeId id) {
    if (graph[id].op != Op::Reshape || graph[graph[id].operands[0]].op != Op::Concat) return false;
    const NodeId whole = graph[id].operands[0];
    const Node& concat = graph[whole];
    if (axisOf(concat) < 3 || concat.type.shape[axisOf(concat)] != std::ssize(concat.operands)) return false;
    cheap[whole] = true;
    std::ranges::for_each(concat.operands, repeatInterleaving);
    return true;
  };
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.op != Op::Select || cheap[id] || !comesFromNorm(node.operands[0])) continue;
    const auto isConstant = [&](size_t side) { return graph[node.operands[side]].op == Op::Constant; };
    if (isConstant(1) == isConstant(2)) continue;
    const NodeId gradient = node.operands[isConstant(1) ? 2 : 1];
    cheap[id] = isAnchor(graph[gradient]) || graph[gradient].op == Op::Input || repeatInterleaving(gradient);
  }
  return cheap;
}

// The same for a SIMT device, which has arithmetic to spare. A node may also widen its tensor, or be a 16-bit gradient
// under a mask: to store that and read it back would move as much as to read both its tensors again.
std::vector<bool> cheapToRepeatOnSimt(const Graph& graph) {
  constexpr int kMostOperators = 24;
  std::vector<bool> cheap = cheapToRepeat(graph);
  std::vector<std::set<NodeId>> sources(graph.size());  // Empty unless the node is cheap by this rule.
  std::vector<int> cost(graph.size());
  std::vector<bool> masks(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.op != Op::Cast && std::ranges::count(kPlain, node.op) == 0) continue;
    std::set<NodeId> tensors;
    masks[id] = node.op == Op::Select;
    for (const NodeId operand : node.operands) {
      if (graph[operand].op == Op::Broadcast || graph[operand].op == Op::Constant) continue;
      tensors.merge(sources[operand].empty() ? std::set{operand} : std::set(sources[operand]));
      cost[id] = std::max(cost[id], cost[operand]);
      masks[id] = masks[id] || (masks[operand] && !sources[operand].empty());
    }
    const auto isStoredHalf = [&](NodeId source) {
      while (graph[source].op == Op::Reshape || graph[source].op == Op::Permute)
        source = graph[source].operands.front();
      return isHalf(graph[source].type.dtype) && (graph[source].op == Op::Input || graph[source].op == Op::Result);
    };
    if (tensors.empty() || tensors.size() > (masks[id] ? 2 : 1) || !std::ranges::all_of(tensors, isStoredHalf))
      continue;
    if (++cost[id] > kMostOperators) continue;
    sources[id] = std::move(tensors);
    cheap[id] = true;
  }
  return cheap;
}

// The elementwise nodes that could be an anchor's epilogue.
std::vector<bool> epilogues(const Graph& graph) {
  std::vector<bool> result(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    result[id] = graph[id].family() == Family::Elementwise &&
                 std::ranges::any_of(graph[id].operands, [&](NodeId x) { return isAnchor(graph[x]) || result[x]; });
  }
  return result;
}

// The frozen nodes that prepacking materializes: those that feed a node which is not frozen. It looks through views and
// prologues, and leaves out what costs next to nothing.
std::vector<bool> frozenResults(const Graph& graph, const std::vector<bool>& frozen, const std::vector<int>& cost) {
  std::vector<bool> results(graph.size());
  std::vector<bool> isRead(graph.size());
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    const bool isPassedThrough = isRead[id] && (isAlias(graph, graph[id]) || isPrologue(graph[id]));
    results[id] = frozen[id] && isRead[id] && !isPassedThrough && cost[id] > kFreeOperators;
    if (frozen[id] && !isPassedThrough) continue;
    for (const NodeId operand : graph[id].operands) isRead[operand] = true;
  }
  return results;
}

class Fusion {
 public:
  Fusion(const Graph& graph, const DeviceTraits& device, const std::set<int>& frozen)
      : graph_(graph),
        device_(device),
        cost_(costWithoutMemory(graph, device.simt)),
        epilogue_(epilogues(graph)),
        cheap_(device.simt               ? cheapToRepeatOnSimt(graph)
               : device.channelBlock > 0 ? cheapToRepeatWithMasks(graph)
                                         : cheapToRepeat(graph)),
        frozen_(frozenNodes(graph, frozen)),
        useCounts_(useCounts(graph)),
        walks_(graph),
        overwriter_(graph.size(), kNoNode),
        cuts_(graph.size()),
        uses_(graph.size()),
        kernels_(graph.size()) {
    const std::vector<bool> prepacked = frozenResults(graph, frozen_, cost_);
    const std::vector<NodeId> overwritten = overwrittenNodes(graph, device);
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (prepacked[id]) cuts_[id] = Cut::Frozen;
      // A scatter computes a cheaper base itself.
      if (overwritten[id] != kNoNode && (graph[id].family() != Family::Scatter || isInMemory(overwritten[id])))
        overwriter_[overwritten[id]] = id;
    }
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (showsAll(graph[id]) && overwriter_[id] == kNoNode) overwriter_[id] = overwriter_[graph[id].operands[0]];
    }
    for (const NodeId check : graph.checks()) cuts_[check] = Cut::Check;
    for (const Port& port : graph.inputs()) cuts_[port.node] = Cut::Port;
    for (const Port& port : graph.outputs()) cuts_[port.node] = Cut::Port;
  }

  std::vector<Cut> run() {
    for (NodeId id = graph_.size() - 1; id >= 0; --id) {
      if (uses_[id].kernel == kNoNode && cuts_[id] == Cut::None) continue;
      if (cuts_[id] == Cut::None) cuts_[id] = cutOf(id);
      const Node& node = graph_[id];
      const Use use = cuts_[id] == Cut::None ? uses_[id] : Use{id};
      Contents& kernel = kernels_[use.kernel];
      if (!costsNothing(graph_, node)) ++kernel.operators;
      if (isAnchor(node)) kernel.isAnchored = true;
      kernel.offsets.merge(offsetsIn(id));
      for (size_t i = 0; i < node.operands.size(); ++i) {
        const NodeId operand = node.operands[i];
        if (node.family() == Family::Control && cuts_[operand] == Cut::None) cuts_[operand] = Cut::Control;
        if (const NodeId base = baseOf(graph_, operand); node.family() == Family::Library && cuts_[base] == Cut::None)
          cuts_[base] = Cut::Library;
        if (i == 0 && overwriter_[operand] == id && cuts_[operand] == Cut::None && isWriter(node))
          cuts_[operand] = Cut::Base;
        uses_[operand].add(useBy(id, i, use));
      }
    }
    return std::move(cuts_);
  }

 private:
  // What a kernel has so far.
  struct Contents {
    int operators = 0;
    bool isAnchored = false;
    bool accumulates = false;  // It reads the elements that it overwrites, so it must write each only once.
    WalkOffsets offsets;
  };

  // Whether the node is materialized, whatever reads it.
  bool isInMemory(NodeId id) const {
    const Node& node = graph_[id];
    return node.op == Op::Input || node.op == Op::Result || isAnchor(node) || isWriter(node);
  }

  Use useBy(NodeId id, size_t operand, Use use) const {
    const Node& node = graph_[id];
    const bool squeezing = squeezes(graph_, node);
    const bool isElementwise = node.family() == Family::Elementwise;
    const bool storesVector = device_.simt && use.kernel == id && node.type.rank() <= 1;  // As in FusedGraph::valueOf.
    use.isPart = node.op == Op::Update ? operand == 1 : (use.isPart || storesVector) && squeezing;
    if (!isElementwise && !use.isPart) use.via = id;
    use.moved = use.moved || !(isElementwise || squeezing || use.isPart);
    const bool repeats = readsRepeatedly(graph_, node, operand);
    use.reread = use.reread || repeats;
    use.recomputed = use.recomputed || (repeats && !readsNearlyOnce(graph_, node, operand, device_));
    return use;
  }

  // The offsets of its own walk for an update, and else those of the slices that it reads.
  WalkOffsets offsetsIn(NodeId id) const {
    if (graph_[id].op == Op::Update) return walks_.offsetsOf(id);
    WalkOffsets offsets;
    for (const NodeId operand : graph_[id].operands) {
      if (graph_[operand].op != Op::Update) offsets.merge(WalkOffsets(walks_.offsetsOf(operand)));
    }
    return offsets;
  }

  // Whether the kernel that would compute the node might find one of its operands overwritten.
  bool readsTooLate(NodeId id) {
    const Node& node = graph_[id];
    const Use& use = uses_[id];
    for (const NodeId operand : node.operands) {
      const NodeId writer = overwriter_[operand];
      if (writer < id || use.last < writer || showsAll(node)) continue;
      if (use.last > writer) return true;
      const bool isAligned = node.family() == Family::Elementwise && !isWriter(graph_[writer]);
      const Overlap overlap = isAligned ? Overlap::Exact : overlapOf(graph_, node, graph_[writer]);
      if (overlap == Overlap::None) continue;
      if (overlap == Overlap::Other || use.moved || kernels_[writer].isAnchored) return true;
      kernels_[writer].accumulates = true;
    }
    return false;
  }

  // Whether the node is a factor for each channel on the input of a pointwise convolution, as in squeeze-and-excite.
  // The convolution then copies its input into the cache, and applies the factors on the way.
  bool scalesPointwiseInput(NodeId id) const {
    const Node& node = graph_[id];
    const Use& use = uses_[id];
    if (!device_.chains || node.op != Op::Mul || use.shared || use.via == kNoNode || frozen_[id]) return false;
    const Node& conv = graph_[use.via];
    if (conv.op != Op::Conv || conv.operands[0] != id || ConvView{conv}.groups() != 1) return false;
    if (product(windowOf(graph_, conv).extents) != 1) return false;
    // Were the convolution its only reader, the product could be the epilogue of whatever makes the input.
    const auto isFactor = [&](NodeId x) { return graph_[x].op == Op::Broadcast; };
    const auto isShared = [&](NodeId x) { return !isFactor(x) && useCounts_[x] > 1; };
    return std::ranges::any_of(node.operands, isFactor) && std::ranges::any_of(node.operands, isShared);
  }

  Cut cutOf(NodeId id) {
    const Node& node = graph_[id];
    const Use& use = uses_[id];
    const Contents& kernel = kernels_[use.kernel];
    if (node.op == Op::Update) return Cut::Base;
    if (node.family() == Family::Scatter || node.isTuple() || node.op == Op::Result || node.op == Op::Pack)
      return Cut::Whole;
    if (readsTooLate(id)) return Cut::Overwritten;
    if (device_.simt && node.op == Op::Cast && isHalf(graph_[node.operands.front()].type.dtype) &&
        node.type.dtype == DType::F32)
      return Cut::None;  // Its operand takes half the memory.
    if (isPrologue(node) || (device_.simt && cost_[id] <= kFreeOperators)) return Cut::None;
    // Scaled weights are scaled again by each step of prepacking that reads them, rather than stored once more.
    if (frozen_[id] && node.op == Op::Mul && !epilogue_[id] && !use.reread && kernel.operators < device_.fusionLimit)
      return Cut::None;
    if (scalesPointwiseInput(id)) return Cut::None;
    if (cheap_[id]) return use.recomputed ? Cut::Reread : Cut::None;
    if (costsNothing(graph_, node) || roundsWeights(graph_, node, device_) || cost_[id] <= kFreeOperators)
      return Cut::None;
    if (use.shared) return Cut::Shared;
    if (use.reread) return Cut::Reread;
    if (kernel.operators >= device_.fusionLimit) return Cut::Full;
    if ((isAnchor(node) || epilogue_[id]) && use.via != kNoNode) return Cut::Moved;
    // Codes take a quarter of the memory that their sums would.
    const bool makesCodes = epilogue_[id] && node.op == Op::Cast && node.type.dtype == DType::U8;
    if ((isAnchor(node) || makesCodes) && kernel.isAnchored) return Cut::SecondAnchor;
    if (isAnchor(node) && kernel.accumulates) return Cut::Overwritten;
    return areDifferentSteps(offsetsIn(id), kernel.offsets) ? Cut::NextStep : Cut::None;
  }

  const Graph& graph_;
  const DeviceTraits& device_;
  const std::vector<int> cost_;
  const std::vector<bool> epilogue_;
  const std::vector<bool> cheap_;
  const std::vector<bool> frozen_;
  const std::vector<int> useCounts_;
  const Walks walks_;
  std::vector<NodeId> overwriter_;  // The node that would like to take over its memory, or that of which it is a view.
  std::vector<Cut> cuts_;
  std::vector<Use> uses_;
  std::vector<Contents> kernels_;
};

}  // namespace

std::vector<Cut> fuse(const Graph& graph, const DeviceTraits& device, const std::set<int>& frozen) {
  return Fusion(graph, device, frozen).run();
}

}  // namespace sol::ir
