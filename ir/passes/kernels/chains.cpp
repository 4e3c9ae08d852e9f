// Merges the kernels of consecutive layers into a chain, which a device computes depth-first, a band of an image's rows
// at a time. The tensors between the layers then stay in one core's cache.
//
// Each band reads all the weights, and threads divide only the rows. So a chain needs large images and few weights. It
// ends where a layer widens the channels, which leaves the narrow tensors in memory: an inverted residual block is one
// chain of expansion, depthwise convolution and projection. Two threads both compute the rows that a window reads
// across their border, so only one layer after the first may have a window.
#include <utility>

#include "ir/passes/kernels/fused_graph.h"

namespace sol::ir {
namespace {

constexpr int64_t kFewestPixels = 400;
constexpr int64_t kMostChainedWeights = 1 << 15;
constexpr int64_t kFewestFeatures = 8;
// A convolution with a window and this many channels waits for its arithmetic, and may use Winograd's method.
constexpr int64_t kManyChannels = 32;
constexpr size_t kMostStages = 4;

bool isLargeImage(const Type& type) {
  if (type.rank() != 4 || type.dtype != DType::F32 || !provablyLess(0, type.shape[2])) return false;
  const Size pixels = type.shape[2] * type.shape[3];
  return type.shape[1].isConstant() && (!pixels.isConstant() || pixels.constant() >= kFewestPixels);
}

bool isDepthwise(const Graph& graph, const Node& node) {
  return node.op == Op::Conv && graph[node.operands[1]].type.shape[1] == 1 &&
         ConvView{node}.groups() == node.type.shape[1];
}

Size weightsOf(const Graph& graph, const Node& anchor) {
  return anchor.op == Op::Conv ? product(graph[anchor.operands[1]].type.shape) : 0;
}

bool suitsChain(const Graph& graph, const Node& anchor) {
  if (anchor.op != Op::Conv && anchor.op != Op::PoolMax && anchor.op != Op::PoolSum) return false;
  const Type& input = graph[anchor.operands[0]].type;
  if (!isLargeImage(input) || !provablyLess(0, anchor.type.shape[2]) || provablyLess(input.shape[1], 1) ||
      !provablyLess(kFewestFeatures - 1, anchor.type.shape[1]) ||
      !provablyLess(weightsOf(graph, anchor), kMostChainedWeights + 1))
    return false;
  if (anchor.op != Op::Conv || isDepthwise(graph, anchor)) return true;
  return ConvView{anchor}.groups() == 1 &&
         (product(windowOf(graph, anchor).extents) == 1 || provablyLess(input.shape[1], kManyChannels));
}

// The anchor that `id` is the epilogue of, if it can be a stage.
NodeId stageBehind(const Graph& graph, NodeId id, const std::function<bool(NodeId)>& isComputedHere) {
  for (std::set open{id}; !open.empty();) {
    const NodeId next = open.extract(std::prev(open.end())).value();
    if (next != id && !isComputedHere(next)) continue;
    if (isAnchor(graph[next])) return suitsChain(graph, graph[next]) ? next : kNoNode;
    if (graph[next].family() == Family::Elementwise)
      open.insert(graph[next].operands.begin(), graph[next].operands.end());
  }
  return kNoNode;
}

bool sumsAlong(const Node& node, const Shape& axes) { return node.op == Op::ReduceSum && node.attributes == axes; }

class Chaining {
 public:
  explicit Chaining(const FusedGraph& fused) : fused_(fused) {}

  std::vector<Group> run(std::vector<Group> groups) {
    for (size_t number = 0; number < groups.size(); ++number) {
      if (groups[number].size() > 1) continue;
      const NodeId root = groups[number].front();
      if (!isPlain(root)) continue;
      if (sumsAlong(fused_[root], {3})) {
        // It reads nothing else, so it can move up to its operand's chain.
        if (const auto found = chains_.find(fused_[root].operands[0]); found != chains_.end()) {
          groups[found->second.number].push_back(root);
          groups[number].clear();
          chains_.erase(found);
        }
        continue;
      }
      const NodeId anchor = stageBehind(fused_.graph, root, [&](NodeId id) { return !fused_.isMaterialized(id); });
      if (anchor == kNoNode) continue;
      Chain chain{number};
      const auto before = chains_.find(fused_[anchor].operands[0]);
      if (before != chains_.end() && canExtend(before->second, groups[before->second.number], fused_[anchor])) {
        chain.hasHalo = before->second.hasHalo || hasHalo(fused_[anchor]);
        groups[number] = std::exchange(groups[before->second.number], {});
        groups[number].push_back(root);
      }
      chains_.emplace(root, chain);
    }
    std::erase(groups, Group());
    return groups;
  }

 private:
  struct Chain {
    size_t number;  // Of its group.
    bool hasHalo = false;
  };

  // Whether the root is a channels-last image that each run computes into memory of its own.
  bool isPlain(NodeId root) const {
    const Node& node = fused_[root];
    return !node.isTuple() && node.type.dtype == DType::F32 && fused_.layouts[root] == Axes{0, 2, 3, 1} &&
           !fused_.frozen[root] && fused_.overwritten[root] == kNoNode;
  }

  bool hasHalo(const Node& anchor) const {
    const Window window = windowOf(fused_.graph, anchor);
    return provablyLess(window.strides[0], (window.extents[0] - 1) * window.dilations[0] + 1);
  }

  bool canExtend(const Chain& chain, const Group& roots, const Node& anchor) const {
    const NodeId input = anchor.operands[0];
    const bool widens = provablyLess(fused_[input].type.shape[1], anchor.type.shape[1]);
    return fused_.uses[input] == 1 && !widens && !(chain.hasHalo && hasHalo(anchor)) && roots.size() < kMostStages;
  }

  const FusedGraph& fused_;
  std::map<NodeId, Chain> chains_;  // By their last root.
};

}  // namespace

Graph sumRowsFirst(const Graph& graph) {
  return rewriteInformed(graph, [&](Graph& out, Node node, NodeId id) {
    if (!sumsAlong(node, {2, 3}) || !isLargeImage(graph[graph[id].operands[0]].type)) return out.add(std::move(node));
    if (stageBehind(graph, graph[id].operands[0], [](NodeId) { return true; }) == kNoNode)
      return out.add(std::move(node));
    return reduce(Op::ReduceSum, reduce(Op::ReduceSum, {&out, node.operands[0]}, {3}), {2}).id;
  });
}

std::vector<Group> chainGroups(const FusedGraph& fused, std::vector<Group> groups) {
  return fused.device.chains ? Chaining(fused).run(std::move(groups)) : groups;
}

}  // namespace sol::ir
