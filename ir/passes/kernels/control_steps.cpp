// A loop's body reads and writes views: buffers whose addresses steps set before the loop, and move after each
// iteration. So no row and no state is copied between two iterations.
#include "ir/passes/kernels/plan_builder.h"

namespace sol::ir {
namespace {

Step viewStep(int from, int to, const Size& bytes = 0) {
  return {.kind = SOL_STEP_VIEW, .buffers = {from, to}, .sizes = {bytes}};
}

class LoopSteps {
 public:
  LoopSteps(PlanBuilder& out, const Node& node) : out_(out), body_(*node.regions.front()) {}

  void addScan(const ScanView scan, const DeviceTraits& device, const std::vector<int>& operands,
               const std::vector<int>& results) {
    const auto states = static_cast<size_t>(scan.states());
    std::vector<int> inputs = operands;
    std::vector<int> outputs(results.size());
    for (int i = scan.states(); i < scan.firstArgument(); ++i) inputs[i] = addCursor(scan, rowMajor(operands[i]));
    for (size_t i = states; i < results.size(); ++i) outputs[i] = addCursor(scan, results[i]);
    // A state that is also stacked is read from the row that the last step wrote.
    const std::span rows = std::span(body_.outputs()).subspan(states);
    for (size_t i = 0; i < states; ++i) {
      const auto row = std::ranges::find(rows, body_.outputs()[i].node, &Port::node);
      const int follows = row == rows.end() ? kNoBuffer : outputs[states + (row - rows.begin())];
      const State& state = addState(operands[i], results[i], static_cast<int>(i), static_cast<int>(i), follows);
      std::tie(inputs[i], outputs[i]) = std::tie(state.current, state.next);
    }
    addLoop({.kind = SOL_STEP_REPEAT, .sizes = {scan.steps()}}, device, inputs, outputs);
  }

  void addWhile(const WhileView loop, const DeviceTraits& device, const std::vector<int>& operands,
                const std::vector<int>& results) {
    std::vector<int> inputs(operands.begin() + 1, operands.end());
    const int condition = out_.addRowMajor(typeOf(operands.front()));
    out_.addCopy(operands.front(), condition);
    std::vector outputs{condition};
    for (int i = 0; i < loop.states(); ++i) {
      const State& state = addState(inputs[i], results[i], i, i + 1, kNoBuffer);
      inputs[i] = state.current;
      outputs.push_back(state.next);
    }
    addLoop({SOL_STEP_WHILE, {condition}}, device, inputs, outputs);
  }

 private:
  struct State {
    int initial;
    int result;
    int current;
    int next;
    bool followsRows;
  };

  Type typeOf(int buffer) const { return out_.plan.buffers[buffer].type; }

  int addView(const Type& type) {
    const int view = out_.addRowMajor(type);
    out_.plan.buffers[view].isView = true;
    return view;
  }

  int rowMajor(int buffer) {
    if (std::ranges::is_sorted(out_.plan.buffers[buffer].order)) return buffer;
    const int copy = out_.addRowMajor(typeOf(buffer));
    out_.addCopy(buffer, copy);
    return copy;
  }

  // A view of the current step's row.
  int addCursor(const ScanView scan, int sequence) {
    Type row = typeOf(sequence);
    row.shape.erase(row.shape.begin());
    const Size bytes = product(row.shape) * bytesOf(row.dtype);
    const int cursor = addView(row);
    before_.push_back(viewStep(sequence, cursor, scan.reverses() ? max(scan.steps() - 1, 0) * bytes : 0));
    advances_.push_back(viewStep(cursor, cursor, scan.reverses() ? bytes * -1 : bytes));
    return cursor;
  }

  const State& addState(int initial, int result, int input, int output, int follows) {
    const bool followsRows = follows != kNoBuffer;
    if (!followsRows && isWriter(body_[body_.outputs()[output].node])) body_.setAlias(input, output);
    const int first = rowMajor(initial);
    const int current = addView(typeOf(result));
    return states_.emplace_back(first, result, current, followsRows ? follows : addView(typeOf(result)), followsRows);
  }

  // A state that is updated in place stays in the result's buffer. Others alternate between two buffers.
  void carry(const State& state, bool inPlace, std::vector<Step>& turns) {
    if (inPlace) {
      out_.addCopy(state.initial, state.result);
      for (const int view : {state.current, state.next}) before_.push_back(viewStep(state.result, view));
      return;
    }
    before_.push_back(viewStep(state.initial, state.current));
    turns.push_back(viewStep(state.next, state.current));
    if (state.followsRows) return;
    const int spare = addView(typeOf(state.result));
    for (const int view : {state.next, spare}) before_.push_back(viewStep(out_.addRowMajor(typeOf(view)), view));
    turns.push_back(viewStep(spare, state.next));
    turns.push_back(viewStep(state.current, spare));
  }

  void addLoop(Step head, DeviceTraits device, const std::vector<int>& inputs, const std::vector<int>& outputs) {
    // One step has too few rows to fill vectors along them.
    device.channelBlock = device.loopBlock;
    device.channelsFirst = false;
    std::vector<Step>& steps = out_.plan.steps;
    const auto start = std::ssize(steps);
    const std::set<int> inPlace = out_.addGraph(body_, device, inputs, outputs);
    std::vector<Step> body(steps.begin() + start, steps.end());
    steps.resize(start);
    for (int i = 0; i < std::ssize(states_); ++i) carry(states_[i], inPlace.contains(i), body);
    body.insert(body.end(), advances_.begin(), advances_.end());
    head.body = static_cast<int>(body.size());
    before_.push_back(std::move(head));
    for (const std::vector<Step>* part : {&before_, &body}) steps.insert(steps.end(), part->begin(), part->end());
    for (int i = 0; i < std::ssize(states_); ++i) {
      if (!inPlace.contains(i)) out_.addCopy(states_[i].current, states_[i].result);
    }
  }

  PlanBuilder& out_;
  Graph body_;
  std::vector<State> states_;
  std::vector<Step> before_;
  std::vector<Step> advances_;
};

}  // namespace

void PlanBuilder::addControl(const Node& node, const DeviceTraits& device, const std::vector<int>& operands,
                             const std::vector<int>& results) {
  if (node.op == Op::Scan) return LoopSteps(*this, node).addScan({node}, device, operands, results);
  if (node.op == Op::While) return LoopSteps(*this, node).addWhile({node}, device, operands, results);
  const std::array heads{Step{SOL_STEP_IF, {operands.front()}}, Step{SOL_STEP_ELSE}};
  for (size_t side = 0; side < heads.size(); ++side) {
    const size_t start = plan.steps.size();
    plan.steps.push_back(heads[side]);
    addGraph(*node.regions[side], device, {operands.begin() + 1, operands.end()}, results);
    plan.steps[start].body = static_cast<int>(plan.steps.size() - start - 1);
  }
}

}  // namespace sol::ir
