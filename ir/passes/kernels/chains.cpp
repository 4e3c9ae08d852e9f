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
// The sums of rows cost no halo, so they need only an image that two threads would divide by its rows anyway.
constexpr int64_t kFewestPixelsToSum = 160;
constexpr int64_t kMostChainedWeights = 40 << 10;
constexpr int64_t kFewestFeatures = 8;
// A convolution with a window and this many channels waits for its arithmetic, and may use Winograd's method.
constexpr int64_t kManyChannels = 32;
constexpr size_t kMostStages = 4;

// The layout of a stage's images. Its axes are the batch, the rows, the columns and the channels.
Axes orderOfStage(const Node& anchor) { return anchor.op == Op::Matmul ? Axes{0, 1, 2, 3} : Axes{0, 2, 3, 1}; }

struct Image {
  Image(const Node& node, const Node& anchor) {
    const Shape sizes = pick(node.type.shape, orderOfStage(anchor));
    std::tie(rows, columns, channels) = std::tie(sizes[1], sizes[2], sizes[3]);
  }

  // If the size of the network's input is variable, a typical one stands in.
  bool hasPixels(int64_t fewest) const {
    constexpr int64_t kTypicalSide = 224;
    return (rows * columns).substitute([](const Size::Atom&) { return Size(kTypicalSide); }).constant() >= fewest;
  }

  Size rows;
  Size columns;
  Size channels;
};

bool isDepthwise(const Graph& graph, const Node& node) {
  return node.op == Op::Conv && graph[node.operands[1]].type.shape[1] == 1 &&
         ConvView{node}.groups() == node.type.shape[1];
}

bool suitsChain(const Graph& graph, const Node& anchor) {
  const bool isPool = anchor.op == Op::PoolMax || anchor.op == Op::PoolSum;
  if (!isPool && anchor.op != Op::Conv && anchor.op != Op::Matmul) return false;
  if (anchor.type.rank() != 4 || anchor.type.dtype != DType::F32) return false;
  const Image in(graph[anchor.operands[0]], anchor);
  const Image out(anchor, anchor);
  const bool hasRows = provablyLess(0, in.rows) && provablyLess(0, out.rows);
  const bool hasChannels = in.channels.isConstant() && out.channels.isConstant() && in.channels != 0 &&
                           out.channels.constant() >= kFewestFeatures;
  if (!hasRows || !hasChannels) return false;
  if (isPool) return true;
  const Type& weights = graph[anchor.operands[1]].type;
  if (!provablyLess(product(weights.shape), kMostChainedWeights + 1)) return false;
  if (anchor.op == Op::Matmul) return weights.rank() == 2;
  const bool isThin = product(windowOf(graph, anchor).extents) == 1 || in.channels.constant() < kManyChannels;
  return isDepthwise(graph, anchor) || (ConvView{anchor}.groups() == 1 && isThin);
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

// Whether the sums of rows may follow the stage. Only a depthwise layer has so few weights that a small image will do.
bool suitsRowSums(const Graph& graph, const Node& anchor) {
  return anchor.op != Op::Matmul &&
         Image(anchor, anchor).hasPixels(isDepthwise(graph, anchor) ? kFewestPixelsToSum : kFewestPixels);
}

class Chaining {
 public:
  explicit Chaining(const FusedGraph& fused) : fused_(fused) {}

  std::vector<Group> run(std::vector<Group> groups) {
    for (size_t number = 0; number < groups.size(); ++number) {
      if (groups[number].size() > 1) continue;
      const NodeId root = groups[number].front();
      if (fused_[root].isTuple() || fused_.frozen[root] || fused_.overwritten[root] != kNoNode) continue;
      if (sumsAlong(fused_[root], {3})) {
        // It reads nothing else, so it can move up to its operand's chain.
        const auto found = chains_.find(fused_[root].operands[0]);
        if (found != chains_.end() && suitsRowSums(fused_.graph, fused_[found->second.anchor]) &&
            isPlain(root, fused_[found->second.anchor])) {
          groups[found->second.number].push_back(root);
          groups[number].clear();
          chains_.erase(found);
        }
        continue;
      }
      const NodeId anchor = stageBehind(fused_.graph, root, [&](NodeId id) { return !fused_.isMaterialized(id); });
      if (anchor == kNoNode || !isPlain(root, fused_[anchor])) continue;
      Chain chain{number, anchor};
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
    NodeId anchor;  // Of its last stage.
    bool hasHalo = false;
  };

  // Whether the root has the dtype and the layout of that stage's images.
  bool isPlain(NodeId root, const Node& anchor) const {
    return fused_[root].type.dtype == DType::F32 && fused_.layouts[root] == orderOfStage(anchor);
  }

  bool hasHalo(const Node& anchor) const {
    if (anchor.op == Op::Matmul) return false;
    const Window window = windowOf(fused_.graph, anchor);
    return provablyLess(window.strides[0], (window.extents[0] - 1) * window.dilations[0] + 1);
  }

  bool canExtend(const Chain& chain, const Group& roots, const Node& anchor) const {
    const NodeId input = anchor.operands[0];
    const Image between(fused_[input], anchor);
    if (fused_.uses[input] > 1 || !isPlain(input, anchor) || !between.hasPixels(kFewestPixels)) return false;
    const bool widens = provablyLess(between.channels, Image(anchor, anchor).channels);
    return !widens && !(chain.hasHalo && hasHalo(anchor)) && roots.size() < kMostStages;
  }

  const FusedGraph& fused_;
  std::map<NodeId, Chain> chains_;  // By their last root.
};

}  // namespace

Graph sumRowsFirst(const Graph& graph) {
  return rewriteInformed(graph, [&](Graph& out, Node node, NodeId id) {
    if (!sumsAlong(node, {2, 3})) return out.add(std::move(node));
    const NodeId anchor = stageBehind(graph, graph[id].operands[0], [](NodeId) { return true; });
    if (anchor == kNoNode || !suitsRowSums(graph, graph[anchor])) return out.add(std::move(node));
    return reduce(Op::ReduceSum, reduce(Op::ReduceSum, {&out, node.operands[0]}, {3}), {2}).id;
  });
}

std::vector<Group> chainGroups(const FusedGraph& fused, std::vector<Group> groups) {
  return fused.device.chains ? Chaining(fused).run(std::move(groups)) : groups;
}

}  // namespace sol::ir
