// An update in place costs as much as its part, but ends a fusion group. As a selection it fuses, but costs as much as
// the whole tensor. So short chains of updates become selections, and the others stay.
#include <algorithm>

#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

constexpr int kShortestChain = 4;
// A concatenation of more equal parts is taken for the stacked results of an unrolled loop.
constexpr size_t kMostFusedParts = 16;

// The parts of a concatenation, with those of the concatenations in it that nothing else reads.
void addParts(const Graph& graph, const Node& concat, const std::vector<int>& uses, std::vector<NodeId>& parts) {
  for (const NodeId id : concat.operands) {
    if (graph[id].op == Op::Concat && graph[id].attributes == concat.attributes && uses[id] == 1) {
      addParts(graph, graph[id], uses, parts);
    } else {
      parts.push_back(id);
    }
  }
}

class Choice {
 public:
  Choice(const Graph& graph, const DeviceTraits& device, const std::set<int>& frozen, bool inLoop)
      : graph_(graph),
        device_(device),
        inLoop_(inLoop),
        uses_(useCounts(graph)),
        frozen_(frozenNodes(graph, frozen)),
        depth_(graph.size()),
        stays_(graph.size()),
        moved_(graph.size()) {
    std::vector<int> links(graph.size());
    for (NodeId id = 0; id < graph.size(); ++id) {
      const Node& node = graph[id];
      for (const NodeId operand : node.operands) depth_[id] = std::max(depth_[id], depth_[operand] + 1);
      if (node.op != Op::Update) continue;
      const NodeId base = UpdateView{node}.base();
      links[id] = links[base] + 1;
      const bool isState = graph[base].op == Op::Input && (inLoop || graph.portOf(graph[base]).alias >= 0);
      stays_[id] = device.writesInPlace && (links[id] >= kShortestChain || isState || stays_[base]);
    }
    for (NodeId id = graph.size() - 1; id >= 0; --id) {
      if (stays_[id]) stays_[UpdateView{graph[id]}.base()] = graph[UpdateView{graph[id]}.base()].op == Op::Update;
    }
  }

  Graph run() {
    return rewriteInformed(graph_, [&](Graph& out, Node node, NodeId id) {
      for (size_t i = 0; i < node.operands.size(); ++i) moved_[graph_[id].operands[i]] = node.operands[i];
      for (auto& region : node.regions)
        region = std::make_shared<const Graph>(Choice(*region, device_, {}, node.op != Op::If).run());
      if (node.op == Op::Update && !stays_[id])
        return infoOf(node.op).decompose(node, {{&out, node.operands[0]}, {&out, node.operands[1]}}).id;
      if (node.op != Op::Concat || !device_.writesInPlace || frozen_[id]) return out.add(std::move(node));
      std::vector<NodeId> parts;
      addParts(graph_, graph_[id], uses_, parts);
      return writesItsParts(parts) ? asUpdates(out, node, parts) : out.add(std::move(node));
    });
  }

 private:
  // In a loop, the parts are often the gates of a cell. They then become the outputs of one kernel.
  bool writesItsParts(const std::vector<NodeId>& parts) const {
    const auto isAlike = [&](NodeId id) { return graph_[id].type == graph_[parts.front()].type; };
    const auto isComputed = [&](NodeId id) { return graph_[id].family() == Family::Elementwise; };
    const bool areGates = inLoop_ && device_.mostOutputs > 1 && std::ranges::all_of(parts, isComputed);
    return std::ranges::all_of(parts, isAlike) && (parts.size() > kMostFusedParts || areGates);
  }

  // The parts are written in the order in which they can be computed, so that none has to wait in memory.
  NodeId asUpdates(Graph& out, const Node& concat, const std::vector<NodeId>& parts) const {
    Axes order = axesBetween(0, static_cast<int>(parts.size()));
    std::ranges::stable_sort(order, {}, [&](int i) { return depth_[parts[i]]; });
    Value whole = constant(out, concat.type, {});
    for (const int i : order) {
      const Value part{&out, moved_[parts[i]]};
      Shape starts(part.rank());
      starts[axisOf(concat)] = part.shape()[axisOf(concat)] * i;
      whole = update(whole, part, starts);
    }
    return whole.id;
  }

  const Graph& graph_;
  const DeviceTraits& device_;
  const bool inLoop_;
  const std::vector<int> uses_;
  const std::vector<bool> frozen_;
  std::vector<int> depth_;
  std::vector<bool> stays_;
  std::vector<NodeId> moved_;
};

}  // namespace

Graph chooseUpdates(const Graph& graph, const DeviceTraits& device, const std::set<int>& frozen) {
  return Choice(graph, device, frozen, false).run();
}

}  // namespace sol::ir
