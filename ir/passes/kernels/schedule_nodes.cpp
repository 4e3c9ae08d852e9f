// A depth-first order. It takes a node's deepest operand first, so that the shallow ones do not wait in memory, and
// starts at the checks, so that a failed one ends a run before anything is overwritten.
#include "ir/passes/kernels/in_place.h"

namespace sol::ir {
namespace {

// A reader that needs more nodes than this is left where it is, and the tensor that it reads is then copied.
constexpr size_t kMostNodesAhead = 4096;

class Scheduler {
 public:
  Scheduler(const Graph& graph, const DeviceTraits& device)
      : graph_(graph),
        overwritten_(overwrittenNodes(graph, device)),
        depth_(graph.size()),
        users_(graph.size()),
        states_(graph.size()) {
    for (NodeId id = 0; id < graph.size(); ++id) {
      for (const NodeId operand : graph[id].operands) {
        depth_[id] = std::max(depth_[id], depth_[operand] + 1);
        users_[operand].push_back(id);
      }
    }
  }

  std::vector<NodeId> run() {
    // Each update comes as early as it can, because its part then needs no memory of its own.
    std::vector<NodeId> updates = axesBetween(0, graph_.size());
    std::erase_if(updates, [&](NodeId id) { return graph_[id].op != Op::Update; });
    // An output that branches off early, such as a layer's statistics, would otherwise keep its source to the end.
    std::vector<NodeId> outputs = mapped(graph_.outputs(), &Port::node);
    for (auto* roots : {&updates, &outputs})
      std::ranges::stable_sort(*roots, {}, [&](NodeId id) { return depth_[id]; });
    for (const auto& roots : {graph_.checks(), updates, outputs}) {
      for (const NodeId root : roots) visit(root);
    }
    return std::move(order_);
  }

 private:
  enum class State : uint8_t { New, Open, Done };

  // A node on the path, with what is to come before it, last first.
  struct Frame {
    NodeId id;
    std::vector<NodeId> operands;
    std::vector<NodeId> readers;
  };

  Frame open(NodeId id) {
    states_[id] = State::Open;
    Frame frame{id, graph_[id].operands};
    const auto rest = frame.operands.begin() + (isWriter(graph_[id]) ? 1 : 0);
    std::stable_sort(rest, frame.operands.end(), [&](NodeId a, NodeId b) { return depth_[a] > depth_[b]; });
    std::ranges::reverse(frame.operands);
    if (overwritten_[id] != kNoNode) frame.readers = users_[overwritten_[id]];
    for (size_t i = 0; i < frame.readers.size(); ++i) {
      const NodeId reader = frame.readers[i];
      if (showsAll(graph_[reader])) std::ranges::copy(users_[reader], std::back_inserter(frame.readers));
    }
    return frame;
  }

  // Whether the node needs none of those on the path.
  bool canComeNow(NodeId id) const {
    std::set<NodeId> seen{id};
    for (std::vector open{id}; !open.empty() && seen.size() < kMostNodesAhead;) {
      const NodeId next = open.back();
      open.pop_back();
      if (states_[next] == State::Open) return false;
      for (const NodeId operand : graph_[next].operands) {
        if (states_[operand] != State::Done && seen.insert(operand).second) open.push_back(operand);
      }
    }
    return seen.size() < kMostNodesAhead;
  }

  // With an explicit stack, because networks are deep.
  void visit(NodeId root) {
    std::vector<Frame> path;
    if (states_[root] == State::New) path.push_back(open(root));
    while (!path.empty()) {
      Frame& frame = path.back();
      const bool isNeeded = !frame.operands.empty();
      std::vector<NodeId>& waiting = isNeeded ? frame.operands : frame.readers;
      if (waiting.empty()) {
        states_[frame.id] = State::Done;
        order_.push_back(frame.id);
        path.pop_back();
        continue;
      }
      const NodeId next = waiting.back();
      waiting.pop_back();
      if (states_[next] == State::New && (isNeeded || canComeNow(next))) path.push_back(open(next));
    }
  }

  const Graph& graph_;
  const std::vector<NodeId> overwritten_;
  std::vector<int> depth_;
  std::vector<std::vector<NodeId>> users_;
  std::vector<State> states_;
  std::vector<NodeId> order_;
};

}  // namespace

Graph scheduleNodes(const Graph& graph, const DeviceTraits& device) {
  const Graph live = removeDeadCode(graph);
  return rewrite(live, keepNode, Scheduler(live, device).run());
}

}  // namespace sol::ir
