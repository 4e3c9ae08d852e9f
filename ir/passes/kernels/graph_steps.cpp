// Gives each stored root a buffer, and each group a launch. A chain of writers in place shares its last link's buffer.
#include <utility>
#include "ir/core/verifier.h"
#include "ir/passes/kernels/plan_builder.h"
#include "ir/passes/kernels/strided.h"

namespace sol::ir {
namespace {

bool touches(const Step& step, int buffer) { return std::ranges::count(step.buffers, buffer) > 0; }

class GraphSteps {
 public:
  GraphSteps(PlanBuilder& out, const FusedGraph& fused, const std::vector<int>& inputs, const std::vector<int>& outputs)
      : out_(out),
        fused_(fused),
        graph_(fused.graph),
        groups_(chainGroups(fused, groupRoots(fused))),
        inPlace_(bufferize(fused, groups_)),
        bufferOf_(graph_.size(), kNoBuffer),
        successor_(graph_.size(), kNoNode),
        homes_(graph_.size(), kNoBuffer),
        targets_(graph_.size()),
        results_(graph_.size()),
        isStored_(graph_.size()) {
    for (size_t i = 0; i < inputs.size(); ++i) bufferOf_[graph_.inputs()[i].node] = inputs[i];
    for (size_t i = 0; i < outputs.size(); ++i) {
      std::vector<int>& targets = targets_[graph_.outputs()[i].node];
      if (std::ranges::count(targets, outputs[i]) == 0) targets.push_back(outputs[i]);
    }
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (graph_[id].op == Op::Result) results_[graph_[id].operands.front()].push_back(id);
      if (inPlace_[id]) successor_[fused.overwritten[id]] = id;
      isStored_[id] = !targets_[id].empty() || fused.cuts[id] == Cut::Check || isWriter(graph_[id]);
    }
    for (const Group& group : groups_) {
      for (const NodeId root : group) {
        std::set<NodeId> read;
        if (isWriter(graph_[root])) read = fused.sourcesOf(graph_[root].operands.front());
        for (const FusedGraph::Read& each : fused.readsOf(root)) read.insert(each.id);
        for (const NodeId id : read) isStored_[id] = isStored_[id] || std::ranges::count(group, id) == 0;
      }
    }
  }

  void run() {
    for (const Port& port : graph_.inputs()) checkNode(port.node);
    for (const Group& group : groups_) {
      if (graph_[group.front()].family() == Family::Library) {
        addCall(group.front());
      } else if (graph_[group.front()].isTuple()) {
        addTuple(group.front());
      } else if (group.size() > 1 || bufferOf_[group.front()] == kNoBuffer) {
        addGroup(group);
      }
    }
    if (fused_.device.simt) copyVectorsTogether();
    for (const Port& port : graph_.inputs()) copyToTargets(port.node);
  }

 private:
  std::vector<Step>& steps() { return out_.plan.steps; }
  Extraction extraction() const { return {fused_, out_.plan.buffers, bufferOf_}; }

  // The last link of the chain that takes over the node's memory.
  NodeId lastLinkOf(NodeId id) const {
    while (successor_[id] != kNoNode) id = successor_[id];
    return id;
  }

  int homeOf(NodeId id) {
    if (homes_[id] != kNoBuffer) return homes_[id];
    const NodeId last = lastLinkOf(id);
    // The prepacking cannot write an output.
    const bool isOutput = !targets_[last].empty() && !fused_.frozen[last] &&
                          out_.plan.buffers[targets_[last].front()].order == fused_.layouts[last];
    const int home = isOutput ? targets_[last].front() : out_.addBuffer(graph_[id].type, fused_.layouts[last]);
    for (NodeId link = id; link != kNoNode; link = successor_[link]) homes_[link] = home;
    return home;
  }

  void launch(Extraction& extraction, NodeId root) {
    auto [kernel, step] = extraction.finish();
    const auto isEmpty = [&](const Port& port) { return product(kernel[port.node].type.shape) == 0; };
    if (std::ranges::all_of(kernel.outputs(), isEmpty)) return;
    if (root != kNoNode) step.cut = fused_.cuts[root];
    std::vector<Step>& stage = root != kNoNode && fused_.frozen[root] ? out_.prepacking : steps();
    stage.push_back(out_.launchOf(std::move(kernel), std::move(step)));
  }

  void copyToTargets(NodeId id) {
    for (const int target : targets_[id]) {
      if (target != bufferOf_[id]) out_.addCopy(bufferOf_[id], target);
    }
  }

  // Such as the weights of norms, of which the backward pass gets copies. One launch each would cost more than that.
  void copyVectorsTogether() {
    std::map<std::pair<DType, int64_t>, std::vector<NodeId>> alike;
    for (const Port& port : graph_.inputs()) {
      const Type& type = graph_[port.node].type;
      const bool isVector = type.rank() == 1 && type.shape[0].isConstant() && type.shape[0] != 0;
      if (isVector && port.alias < 0 && targets_[port.node].size() == 1 &&
          targets_[port.node][0] != bufferOf_[port.node])
        alike[{type.dtype, type.shape[0].constant()}].push_back(port.node);
    }
    const auto most = static_cast<size_t>(fused_.device.mostOutputs);
    for (const auto& [kind, ids] : alike) {
      for (size_t first = 0; first + 1 < ids.size(); first += most) {
        Extraction copies = extraction();
        for (const NodeId id : std::span(ids).subspan(first, std::min(most, ids.size() - first)))
          copies.addOutput(id, std::exchange(targets_[id], {}).front());
        launch(copies, kNoNode);
      }
    }
  }

  void checkNode(NodeId id) {
    if (std::ranges::count(graph_.checks(), id) > 0) steps().push_back({SOL_STEP_CHECK, {bufferOf_[id]}});
  }

  void finishNode(NodeId id, int buffer) {
    bufferOf_[id] = buffer;
    checkNode(id);
    copyToTargets(id);
  }

  // Puts into a root's buffer the tensor that its kernel then changes.
  void prepare(NodeId root) {
    const Node& node = graph_[root];
    if (!inPlace_[root] && node.op != Op::Update) return;
    const NodeId base = inPlace_[root] ? fused_.overwritten[root] : UpdateView{node}.base();
    const int home = homeOf(root);
    if (homes_[base] == home) return;
    if (bufferOf_[base] != kNoBuffer) {
      out_.addCopy(bufferOf_[base], home);
      if (inPlace_[root]) bufferOf_[base] = home;
      return;
    }
    NodeId last = root;
    while (successor_[last] != kNoNode && graph_[successor_[last]].op == Op::Update) last = successor_[last];
    if (overwritesAll(fused_, last)) return;
    Extraction fill = extraction();
    fill.addOutput(base, home);
    launch(fill, kNoNode);
  }

  void addGroup(const Group& group) {
    Group stored = group;
    std::erase_if(stored, [&](NodeId id) { return !isStored_[id]; });
    // A device takes the order of its loops from the first output, so that is one with all of the rows' elements.
    std::ranges::stable_sort(stored, {},
                             [&](NodeId id) { return std::ranges::count(fused_[fused_.valueOf(id)].type.shape, 1); });
    for (const NodeId root : group) prepare(root);
    const std::vector<int> homes = mapped(stored, [&](NodeId root) { return homeOf(root); });
    Extraction kernel = extraction();
    for (int i = 0; i < std::ssize(stored); ++i) {
      if (inPlace_[stored[i]]) kernel.alias(fused_.overwritten[stored[i]], i);
    }
    for (size_t i = 0; i < stored.size(); ++i) {
      if (graph_[stored[i]].op == Op::Update) {
        kernel.addPart(stored[i], homes[i]);
      } else if (const NodeId value = fused_.valueOf(stored[i]); value != stored[i]) {
        kernel.addVector(value, homes[i]);
      } else {
        kernel.addOutput(stored[i], homes[i]);
      }
    }
    launch(kernel, group.back());
    for (size_t i = 0; i < stored.size(); ++i) {
      if (fused_.frozen[stored[i]]) out_.plan.buffers[homes[i]].parameter = true;
      finishNode(stored[i], homes[i]);
    }
  }

  // Adds an operand to a call's step, after a copy if the library cannot take it where it is.
  void addOperand(Step& step, const Node& call, size_t operand) {
    const NodeId id = call.operands[operand];
    const NodeId base = baseOf(graph_, id, [&](NodeId view) { return bufferOf_[view] != kNoBuffer; });
    int buffer = bufferOf_[base];
    std::optional<Strided> view = viewForLibrary(graph_, call, operand, base, out_.plan.buffers[buffer].order);
    if (!view) {
      const Axes order = layoutForLibrary(graph_, call, operand);
      buffer = out_.addBuffer(graph_[id].type, order);
      Extraction copy = extraction();
      copy.addOutput(id, buffer);
      launch(copy, kNoNode);
      view = denseView(graph_, id, order);
    }
    step.buffers.push_back(buffer);
    for (const Shape& part : {Shape{view->offset, graph_[id].type.rank()}, graph_[id].type.shape, view->strides})
      step.sizes.insert(step.sizes.end(), part.begin(), part.end());
  }

  // An output that only gives a matmul's result another shape, as logits do, and that would need a launch of its own.
  NodeId reshapedOutputOf(NodeId result) const {
    if (!targets_[result].empty() || successor_[result] != kNoNode) return kNoNode;
    for (const Port& port : graph_.outputs()) {
      const Node& node = graph_[port.node];
      if (node.op != Op::Reshape || node.operands.front() != result || successor_[port.node] != kNoNode) continue;
      const bool isRowMajor = std::ranges::is_sorted(out_.plan.buffers[targets_[port.node].front()].order) &&
                              std::ranges::is_sorted(fused_.layouts[port.node]);
      if (isRowMajor && !inPlace_[port.node] && std::ranges::count(groups_, Group{port.node}) > 0) return port.node;
    }
    return kNoNode;
  }

  void addCall(NodeId tuple) {
    const Node& call = graph_[tuple];
    const NodeId output = call.op == Op::LibraryMatmul ? reshapedOutputOf(results_[tuple].front()) : kNoNode;
    if (output != kNoNode)
      steps().push_back({.kind = SOL_STEP_VIEW,
                         .buffers = {targets_[output].front(), homeOf(results_[tuple].front())},
                         .sizes = {0}});
    Step step{.kind = SOL_STEP_CALL,
              .sizes = {static_cast<int>(call.op) - static_cast<int>(Op::LibraryMatmul), std::ssize(call.attributes)},
              .outputs = static_cast<int>(results_[tuple].size()),
              .elements = product(inferResults(graph_, call).front().shape),
              .operations = infoOf(call.op).cost(graph_, call)};
    step.sizes.insert(step.sizes.end(), call.attributes.begin(), call.attributes.end());
    for (size_t i = 0; i < call.operands.size(); ++i) addOperand(step, call, i);
    for (const NodeId id : results_[tuple]) {
      step.buffers.push_back(homeOf(id));
      step.sizes.emplace_back(numberOf(graph_[id]));
      out_.plan.buffers[homeOf(id)].isView = call.op != Op::LibraryMatmul || output != kNoNode;
    }
    steps().push_back(std::move(step));
    for (const NodeId id : results_[tuple]) finishNode(id, homeOf(id));
    if (output != kNoNode) finishNode(output, targets_[output].front());
  }

  void addTuple(NodeId tuple) {
    const Node& node = graph_[tuple];
    const bool isControl = node.family() == Family::Control;
    const std::vector<Type> types = inferResults(graph_, node);
    std::vector<int> buffers(types.size(), kNoBuffer);
    for (const NodeId id : results_[tuple]) {
      if (!isControl || std::ranges::is_sorted(fused_.layouts[id])) buffers[numberOf(graph_[id])] = homeOf(id);
    }
    for (size_t i = 0; i < types.size(); ++i) {
      if (buffers[i] == kNoBuffer) buffers[i] = out_.addRowMajor(types[i]);
    }
    if (isControl) {
      out_.addControl(node, fused_.device, mapped(node.operands, [&](NodeId id) { return bufferOf_[id]; }), buffers);
    } else {
      Extraction kernel = extraction();
      kernel.addResults(tuple, buffers);
      launch(kernel, tuple);
    }
    for (const NodeId id : results_[tuple]) {
      if (const int buffer = buffers[numberOf(graph_[id])]; buffer != homeOf(id)) out_.addCopy(buffer, homeOf(id));
      finishNode(id, homeOf(id));
    }
  }

  PlanBuilder& out_;
  const FusedGraph& fused_;
  const Graph& graph_;
  const std::vector<Group> groups_;
  const std::vector<bool> inPlace_;
  std::vector<int> bufferOf_;      // Where each node is, once it has been computed.
  std::vector<NodeId> successor_;  // The root that takes over its memory.
  std::vector<int> homes_;         // Where each node is to be.
  std::vector<std::vector<int>> targets_;
  std::vector<std::vector<NodeId>> results_;
  std::vector<bool> isStored_;  // Whether anything but its own group needs it.
};

// Whether the steps stay right if the two buffers have one address. Unless they only append, they must also write
// neither before every check has passed.
bool canShare(std::span<const Step> steps, int input, int output, bool appends) {
  const auto first = std::ranges::find_if(steps, [&](const Step& step) { return touches(step, output); });
  if (first == steps.end()) return true;
  const bool copies = first->kind == SOL_STEP_COPY && first->buffers.front() == input;
  const std::span rest(first + (copies ? 1 : 0), steps.end());
  // A view may show the input to any later step.
  const auto isViewed = [&](const Step& step) { return step.kind == SOL_STEP_VIEW && touches(step, input); };
  const auto hinders = [&](const Step& step) {
    return (step.kind == SOL_STEP_CHECK && !appends) || touches(step, input);
  };
  const auto enclosesFirst = [&](const Step& step) { return &step < &*first && &step + step.body >= &*first; };
  return std::ranges::none_of(rest, hinders) && std::ranges::none_of(steps, isViewed) &&
         std::ranges::none_of(steps, enclosesFirst);
}

}  // namespace

std::set<int> PlanBuilder::addGraph(const Graph& graph, const DeviceTraits& device, const std::vector<int>& inputs,
                                    const std::vector<int>& outputs, const std::set<int>& frozen) {
  const size_t start = plan.steps.size();
  GraphSteps(*this, FusedGraph(graph, device, frozen), inputs, outputs).run();
  std::set<int> shared;
  for (int i = 0; i < std::ssize(inputs); ++i) {
    const Port& port = graph.inputs()[i];
    if (port.alias >= 0 && !frozen.contains(i) &&
        canShare(std::span(plan.steps).subspan(start), inputs[i], outputs[port.alias], port.appends))
      shared.insert(i);
  }
  return shared;
}

}  // namespace sol::ir
