#include "client/deploy/network.h"

#include <algorithm>

#include "sdk/error.h"

namespace sol::deploy {
namespace {

const flow::Segment& onlySegment(const flow::Schedule& schedule) {
  for (const auto& step : schedule.main.steps) {
    const auto* own = std::get_if<flow::Program::OwnStep>(&step);
    if (own == nullptr) continue;
    const std::string& op = own->node->op;
    fail(SOL_UNSUPPORTED, "\"{:.200}\" {}, which a deployed model cannot{}", own->node->name,
         op == "sol.key"     ? "draws random numbers"
         : op == "sol.if"    ? "branches"
         : op == "sol.while" ? "loops"
                             : "uses a list of tensors",
         op == "sol.key" || op == "sol.if" ? "" : "; Keras's recurrent layers need unroll=True");
  }
  if (schedule.segments.empty()) fail(SOL_UNSUPPORTED, "it computes nothing");
  for (const flow::Segment& segment : schedule.segments) {
    for (const flow::Segment::Input& input : segment.inputs) {
      const bool decides = input.known && (input.origin == flow::Segment::Origin::Argument ||
                                           input.origin == flow::Segment::Origin::Computed);
      const auto user = std::ranges::find_if(
          segment.nodes, [&](const flow::Node* node) { return std::ranges::count(node->in, input.id) > 0; });
      if (decides && user != segment.nodes.end())
        fail(SOL_UNSUPPORTED, "the shape of \"{:.200}\" depends on a tensor's values, which a deployed model's cannot",
             (*user)->name);
    }
  }
  if (schedule.segments.size() > 1) fail(SOL_UNSUPPORTED, "it takes several plans, and a deployed model is one");
  return schedule.segments.front();
}

}  // namespace

Network networkOf(const std::shared_ptr<flow::Flow>& flow, const std::vector<bool>& vdims, std::vector<Tensor> inputs,
                  std::vector<flow::Array> given, const std::vector<int>& origins) {
  const flow::Network whole(flow, {}, vdims);
  whole.admit(given);
  const flow::Segment& segment = onlySegment(whole.schedule());
  Network network{.inputs = std::move(inputs)};
  std::vector<flow::Array> operands;
  std::vector<int> buffers;  // The id of each one's value.
  for (const flow::Segment::Input& input : segment.inputs) {
    buffers.push_back(input.id);
    const auto port = std::ranges::find(flow->inputs, input.id, &flow::Port::id);
    const size_t position = port - flow->inputs.begin();
    if (port != flow->inputs.end() && origins.at(position) >= 0) {
      operands.push_back(given[position]);
      network.sources.push_back(origins[position]);
      continue;
    }
    const auto stored = std::ranges::find(flow->stored, input.id, &flow::Stored::id);
    Tensor weight =
        port != flow->inputs.end() ? Tensor{port->name, given[position]} : Tensor{stored->name, stored->array};
    weight.array.labels = nullptr;
    operands.push_back(weight.array);
    network.sources.push_back(network.inputs.size() + network.weights.size());
    network.weights.push_back(std::move(weight));
  }
  network.model = flow::Signature(segment, operands, nullptr).request(segment).model;
  buffers.insert(buffers.end(), segment.outputs.begin(), segment.outputs.end());
  for (size_t i = 0; i < flow->outputs.size(); ++i) {
    const auto found = std::ranges::find(buffers, flow->main.out[i]);
    if (found == buffers.end())
      fail(SOL_UNSUPPORTED, "its output \"{:.200}\" has nothing to do with what it computes", flow->outputs[i]);
    network.outputs.emplace_back(flow->outputs[i], found - buffers.begin());
  }
  return network;
}

}  // namespace sol::deploy
