#include "client/deploy/frozen_model.h"

#include <algorithm>

#include "sdk/error.h"

namespace sol::deploy {
namespace {

const program::Segment& onlySegment(const program::Schedule& schedule) {
  for (const auto& step : schedule.main.steps) {
    const auto* own = std::get_if<program::Block::OwnStep>(&step);
    if (own == nullptr) continue;
    const std::string& op = own->node->op;
    fail(SOL_UNSUPPORTED, "\"{:.200}\" {}, which a deployed model cannot", own->node->name,
         op == "sol.key" ? "draws random numbers" : "draws random numbers or makes shapes of values in its body");
  }
  if (schedule.segments.empty()) fail(SOL_UNSUPPORTED, "it computes nothing");
  for (const program::Segment& segment : schedule.segments) {
    for (const program::Segment::Input& input : segment.inputs) {
      const bool decides = input.known && (input.origin == program::Segment::Origin::Argument ||
                                           input.origin == program::Segment::Origin::Computed);
      const auto user = std::ranges::find_if(
          segment.nodes, [&](const program::Node* node) { return std::ranges::count(node->in, input.id) > 0; });
      if (decides && user != segment.nodes.end())
        fail(SOL_UNSUPPORTED, "the shape of \"{:.200}\" depends on a tensor's values, which a deployed model's cannot",
             (*user)->name);
    }
  }
  if (schedule.segments.size() > 1) fail(SOL_UNSUPPORTED, "it takes several plans, and a deployed model is one");
  if (schedule.cutsLists) fail(SOL_UNSUPPORTED, "it returns a list of tensors, which a deployed model cannot");
  return schedule.segments.front();
}

}  // namespace

FrozenModel frozenModelOf(const std::shared_ptr<program::Program>& program, const std::vector<bool>& vdims,
                          std::vector<Tensor> inputs, std::vector<program::Array> given,
                          const std::vector<int>& origins) {
  const program::Runner whole(program, {}, vdims);
  whole.admit(given);
  const program::Schedule schedule(*program, {}, program::Lowering::All);
  const program::Segment& segment = onlySegment(schedule);
  FrozenModel frozen{.inputs = std::move(inputs)};
  std::vector<program::Array> operands;
  std::vector<int> buffers;  // The program's value id for each of the plan's buffers.
  for (const program::Segment::Input& input : segment.inputs) {
    buffers.push_back(input.id);
    const auto port = std::ranges::find(program->inputs, input.id, &program::Port::id);
    const size_t position = port - program->inputs.begin();
    if (port != program->inputs.end() && origins.at(position) >= 0) {
      operands.push_back(given[position]);
      frozen.sources.push_back(origins[position]);
      continue;
    }
    const auto stored = std::ranges::find(program->stored, input.id, &program::Stored::id);
    Tensor weight =
        port != program->inputs.end() ? Tensor{port->name, given[position]} : Tensor{stored->name, stored->array};
    weight.array.labels = nullptr;
    operands.push_back(weight.array);
    frozen.sources.push_back(frozen.inputs.size() + frozen.weights.size());
    frozen.weights.push_back(std::move(weight));
  }
  frozen.model = program::Signature(segment, operands, nullptr).request(segment).model;
  buffers.insert(buffers.end(), segment.outputs.begin(), segment.outputs.end());
  for (size_t i = 0; i < program->outputs.size(); ++i) {
    const auto found = std::ranges::find(buffers, program->main.out[i]);
    if (found == buffers.end())
      fail(SOL_UNSUPPORTED, "its output \"{:.200}\" has nothing to do with what it computes", program->outputs[i]);
    frozen.outputs.emplace_back(program->outputs[i], found - buffers.begin());
  }
  return frozen;
}

}  // namespace sol::deploy
