// Loop-invariant code motion, and its extension to the rows of a scan's sequences: one matmul over all rows reads its
// weights once, and has a large M.
#include <algorithm>

#include "ir/library/control.h"
#include "ir/passes/loops/copier.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

// Fewer steps do not pay for packing their weights.
constexpr int64_t kFewestPackedSteps = 4;

// What a node of a loop's body depends on. A node has the highest of its operands' values, if its operator allows that.
enum class Reach : uint8_t { Invariant, Row, State };

// How a loop's operands lie. A while loop has no sequences, and its condition comes first.
struct Loop {
  explicit Loop(const Node& node)
      : body(*node.regions.front()),
        skipped(node.op == Op::While ? 1 : 0),
        states(node.op == Op::While ? WhileView{node}.states() : ScanView{node}.states()),
        firstArgument(node.op == Op::While ? states : ScanView{node}.firstArgument()) {}

  const Graph& body;
  int skipped;
  int states;
  int firstArgument;
};

bool isLoop(const Node& node) { return node.op == Op::Scan || node.op == Op::While; }

class Hoisting {
 public:
  Hoisting(Graph& out, const Node& node)
      : out_(out), node_(node), loop_(node), old_(loop_.body), outside_(old_, out, [this](NodeId id) {
          return old_[id].op == Op::Input ? std::optional(operandFor(id)) : std::nullopt;
        }) {
    for (NodeId id = 0; id < old_.size(); ++id) classify(old_[id]);
  }

  std::vector<NodeId> run() {
    Region body;
    std::map<NodeId, Value> own;
    Values states;
    Values sequences;
    for (int i = 0; i < loop_.firstArgument; ++i) {
      const NodeId id = old_.inputs()[i].node;
      own.emplace(id, body.addInput(old_[id].type));
      Values& kind = i < loop_.states ? states : sequences;
      kind.push_back(operandFor(id));
    }
    for (const NodeId id : hoistedRows()) {
      own.emplace(id, body.addInput(old_[id].type));
      sequences.push_back(stacked(id));
    }
    Copier copy(old_, body.graph(), [&](NodeId id) -> std::optional<Value> {
      if (const auto found = own.find(id); found != own.end()) return found->second;
      const bool leaves = reach_[id] == Reach::Invariant && !old_[id].isTuple() && !isAlias(old_, old_[id]);
      return leaves ? std::optional(body.capture(outside_(id))) : std::nullopt;
    });
    const Values outputs = copy.all();
    if (node_.op == Op::While) return mapped(addWhile({&out_, node_.operands[0]}, states, body, outputs), &Value::id);
    const ScanView scan{node_};
    return mapped(addScan(out_, scan.steps(), states, sequences, scan.reverses(), body, outputs), &Value::id);
  }

 private:
  Value operandFor(NodeId input) const { return {&out_, node_.operands[loop_.skipped + positionOf(old_[input])]}; }

  // Whether stacked() can compute the node for all rows at once.
  bool stacks(const Node& node) const {
    if (node.type.rank() >= kMostStackedRank) return false;
    if (node.op == Op::Matmul)
      return reach_[node.operands[1]] == Reach::Invariant && old_[node.operands[1]].type.rank() == 2;
    return node.family() == Family::Elementwise || node.family() == Family::View;
  }

  void classify(const Node& node) {
    Reach reach = Reach::Invariant;
    bool multiplies = node.op == Op::Matmul;
    for (const NodeId operand : node.operands) {
      reach = std::max(reach, reach_[operand]);
      multiplies = multiplies || multiplies_[operand];
    }
    // A loop inside may never end, or fail a check, so it must not run unless this one does.
    if (node.family() == Family::Control || (reach == Reach::Row && !stacks(node))) reach = Reach::State;
    if (node.op == Op::Input && positionOf(node) < loop_.firstArgument)
      reach = positionOf(node) < loop_.states ? Reach::State : Reach::Row;
    reach_.push_back(reach);
    multiplies_.push_back(reach == Reach::Row && multiplies);
  }

  // The results of matmuls of rows, with their epilogues. Views of them stay in the body, where they cost nothing.
  std::set<NodeId> hoistedRows() const {
    std::set<NodeId> rows;
    const auto add = [&](NodeId id) {
      while (old_[id].family() == Family::View) id = old_[id].operands.front();
      if (multiplies_[id]) rows.insert(id);
    };
    for (NodeId id = 0; id < old_.size(); ++id) {
      if (reach_[id] == Reach::State) std::ranges::for_each(old_[id].operands, add);
    }
    for (const Port& port : old_.outputs()) add(port.node);
    return rows;
  }

  // The node's value in each step, along a new first dimension.
  Value stacked(NodeId id) {
    if (const auto found = stacks_.find(id); found != stacks_.end()) return found->second;
    Node node = old_[id];
    node.type.shape.insert(node.type.shape.begin(), ScanView{node_}.steps());
    if (reach_[id] == Reach::Invariant) return broadcast(outside_(id), node.type.shape);
    if (node.op == Op::Input) return operandFor(id);
    for (size_t i = 0; i < node.operands.size(); ++i)
      node.operands[i] = (node.op == Op::Matmul && i == 1 ? outside_(node.operands[i]) : stacked(node.operands[i])).id;
    Shape& attributes = node.attributes;
    if (node.op == Op::Permute) {
      for (Size& axis : attributes) axis = axis + 1;
    }
    if (node.op == Op::Slice) attributes.insert(attributes.begin() + std::ssize(attributes) / 2, 1);
    if (node.op == Op::Permute || node.op == Op::Slice) attributes.insert(attributes.begin(), 0);
    return stacks_[id] = {&out_, out_.add(std::move(node))};
  }

  static constexpr int kMostStackedRank = 8;

  Graph& out_;
  const Node& node_;
  const Loop loop_;
  const Graph& old_;
  Copier outside_;
  std::vector<Reach> reach_;
  std::vector<bool> multiplies_;  // Whether it depends on rows alone, through a matmul.
  std::map<NodeId, Value> stacks_;
};

}  // namespace

Graph hoistFromLoops(const Graph& graph) {
  return rewriteTuples(withEachRegion(graph, hoistFromLoops), [](Graph& out, const Node& node, NodeId) {
    return isLoop(node) ? std::optional(Hoisting(out, node).run()) : std::nullopt;
  });
}

Graph packLoopWeights(const Graph& graph, const DeviceTraits& device) {
  if (device.loopBlock == 0) return graph;
  DeviceTraits inside = device;
  inside.channelBlock = device.loopBlock;
  const auto pack = [&](Graph& out, Node node) {
    const bool isShort = node.op == Op::Scan && provablyLess(ScanView{node}.steps(), kFewestPackedSteps);
    if (!isLoop(node) || isShort) return out.add(std::move(node));
    const Loop loop(node);
    const Axes arguments = axesBetween(loop.firstArgument, static_cast<int>(loop.body.inputs().size()));
    node.regions = {
        std::make_shared<const Graph>(packWeights(loop.body, {arguments.begin(), arguments.end()}, inside))};
    return out.add(std::move(node));
  };
  return pruneScans(removeDeadCode(hoistFromLoops(rewrite(graph, pack))));
}

}  // namespace sol::ir
