#include "client/flow/variant.h"

#include <algorithm>

#include "client/offload.h"
#include "sdk/error.h"

namespace sol::flow {
namespace {

std::vector<void*> addressesOf(std::span<const Array> arrays, std::vector<void*> first = {}) {
  first.reserve(first.size() + arrays.size());
  for (const Array& x : arrays) first.push_back(x.data.get());
  return first;
}

std::vector<client::Operand> operandsOf(std::span<const Array> arrays) {
  std::vector<client::Operand> operands(arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) operands[i].host = arrays[i].data.get();
  return operands;
}

const client::Offload* offloadOf(const client::Executable& plan) {
  return plan.offloads() ? static_cast<const client::Offload*>(&plan) : nullptr;
}

}  // namespace

Variant::Variant(const Segment& segment, Signature signature, const Planner& planner, client::Shelf& shelf)
    : signature_(std::move(signature)),
      outputs_(segment.outputs.size()),
      plan_(planner.plan(signature_.request(segment))),
      shelf_(shelf) {
  labelOutputs();
}

// A size that is one of the inputs' keeps its label.
void Variant::labelOutputs() {
  std::map<int64_t, Label> known{{-1, kSteady}};
  size_t buffer = 0;
  for (const Array& x : signature_.examples) {
    for (size_t axis = 0; const int64_t number : plan_->variables(buffer++)) known.emplace(number, x.label(axis++));
  }
  for (const Signature::Contents& contents : signature_.contents) {
    std::vector<Label> carried = contents.labels;
    std::erase(carried, kSteady);
    if (carried.empty()) continue;
    const std::vector<int64_t> numbers = plan_->variables(buffer++);
    for (size_t axis = 0; axis < carried.size(); ++axis) known.emplace(numbers.at(axis), carried[axis]);
  }
  while (labels_.size() < outputs_) {
    std::vector<Label> labels = plan_->variables(buffer++);
    for (Label& label : labels) label = known.emplace(label, freshLabel()).first->second;
    labels_.push_back(std::make_shared<const std::vector<Label>>(std::move(labels)));
  }
}

std::optional<Variant::Binding> Variant::bind(std::span<const Array> inputs) const {
  const std::optional<std::vector<Array>> carriers = signature_.carriers(inputs);
  if (!carriers) return std::nullopt;
  Binding binding{{inputs.begin(), inputs.end()}};
  binding.inputs.insert(binding.inputs.end(), carriers->begin(), carriers->end());
  size_t dimensions = 0;
  for (const Array& x : binding.inputs) dimensions += x.shape.size();
  std::vector<int64_t> strides(dimensions, 1);
  std::vector<client::TensorView> views;
  views.reserve(binding.inputs.size());
  for (std::span rest(strides); const Array& x : binding.inputs) {
    for (size_t axis = x.shape.size(); axis > 1; --axis) rest[axis - 2] = rest[axis - 1] * x.shape[axis - 1];
    views.push_back({x.data.get(), x.dtype, x.shape, rest.first(x.shape.size())});
    rest = rest.subspan(x.shape.size());
  }
  std::optional<client::Executable::Sizes> sizes = plan_->bind(views);
  if (!sizes) return std::nullopt;
  binding.sizes = std::move(*sizes);
  return binding;
}

Array Variant::blank(uint32_t buffer, const client::Executable::Sizes& sizes) const {
  client::Layout layout = plan_->layout(buffer, sizes);
  return Array::blank(layout.dtype, std::move(layout.shape));
}

const client::Prepared& Variant::prepared(const Binding& binding) const {
  const std::scoped_lock lock(mutex_);
  if (prepared_) return *prepared_;
  const client::Offload* offload = offloadOf(*plan_);
  return prepared_.emplace(offload != nullptr ? offload->upload(binding.sizes, operandsOf(binding.inputs), shelf_)
                                              : plan_->prepare(binding.sizes, addressesOf(binding.inputs), {}, shelf_));
}

std::optional<std::vector<Array>> Variant::runStage(size_t stage, const Binding& binding,
                                                    std::vector<client::Timing>* timings) const {
  const client::Prepared* ready = signature_.trains ? nullptr : &prepared(binding);
  std::vector<Array> outputs;
  for (const uint32_t buffer : plan_->stages()[stage].outputs) outputs.push_back(blank(buffer, binding.sizes));
  bool finished = false;
  if (const client::Offload* offload = offloadOf(*plan_)) {
    std::vector<client::Operand> made = operandsOf(outputs);
    finished = offload->offloadStage(stage, binding.sizes, operandsOf(binding.inputs), made, timings, ready);
  } else {
    finished = plan_->runStage(stage, binding.sizes, addressesOf(outputs, addressesOf(binding.inputs)), nullptr,
                               timings, ready);
  }
  return finished ? std::optional(std::move(outputs)) : std::nullopt;
}

std::vector<Array> Variant::run(Binding binding, Tape* tape) const {
  std::optional<std::vector<Array>> made = runStage(0, binding, nullptr);
  if (!made) fail(SOL_INVALID, "an index is out of range");
  std::vector<Array>& outputs = *made;
  for (size_t i = 0; i < outputs_; ++i) outputs[i].labels = labels_[i];
  if (plan_->stages().size() > 1) {
    std::set<uint32_t> needed;
    for (const client::Stage& stage : std::span(plan_->stages()).subspan(1)) {
      needed.insert(stage.inputs.begin(), stage.inputs.end());
      for (const client::Seed& seed : stage.seeds) tape->watch(outputs[seed.output]);
    }
    Buffers saved;
    std::vector<int64_t> variables;
    for (const std::vector<Array>* arrays : {&binding.inputs, &outputs}) {
      for (const Array& x : *arrays) {
        if (needed.contains(variables.size())) saved.emplace(variables.size(), x);
        variables.push_back(x.variable);
      }
    }
    tape->record([self = shared_from_this(), sizes = std::move(binding.sizes), saved = std::move(saved),
                  variables](Tape::Gradients& gradients) { self->pullBack(sizes, saved, variables, gradients); });
  }
  outputs.resize(outputs_);
  return std::move(outputs);
}

// `variables` are those of the forward pass's buffers.
void Variant::pullBack(const client::Executable::Sizes& sizes, Buffers buffers, const std::vector<int64_t>& variables,
                       Tape::Gradients& gradients) const {
  const size_t firstOutput = plan_->stages().front().inputs.size();
  std::set<uint32_t> present;
  std::set<uint32_t> reached;  // The buffers that a gradient has come to.
  for (size_t number = 1; number < plan_->stages().size(); ++number) {
    const client::Stage& stage = plan_->stages()[number];
    for (const client::Seed& seed : stage.seeds) {
      std::optional<Array> given = gradients.take(variables[firstOutput + seed.output]);
      if (seed.presence >= 0) *(buffers[seed.presence] = Array::blank(DType::Bool, {})).data = given ? 1 : 0;
      if (!given) continue;
      buffers[seed.cotangent] = std::move(*given);
      present.insert(seed.output);
      reached.insert(seed.cotangent);
    }
    const auto isPresent = [&](uint32_t output) { return present.contains(output); };
    const auto isDue = [&](const client::Gradient& gradient) {
      return std::ranges::any_of(gradient.sources, isPresent);
    };
    const auto isReached = [&](uint32_t buffer) { return reached.contains(buffer); };
    if (std::ranges::none_of(stage.inputs, isReached) && std::ranges::none_of(stage.gradients, isDue)) continue;
    reached.insert(stage.outputs.begin(), stage.outputs.end());
    Binding binding{{}, sizes};
    for (const uint32_t buffer : stage.inputs) {
      if (!buffers.contains(buffer)) buffers[buffer] = blank(buffer, sizes);
      binding.inputs.push_back(buffers[buffer]);
    }
    std::vector<Array> made = runStage(number, binding, nullptr).value_or(std::vector<Array>());
    for (size_t i = 0; i < made.size(); ++i) buffers[stage.outputs[i]] = std::move(made[i]);
    for (const client::Gradient& gradient : stage.gradients) {
      if (isDue(gradient)) gradients.add(variables[gradient.of], buffers.at(gradient.buffer));
    }
  }
}

std::vector<client::Timing> Variant::profile(std::vector<Array> inputs) const {
  for (const Signature::Contents& contents : signature_.contents) {
    if (!inputs[contents.input].data) inputs[contents.input] = contents.values;
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Array& example = signature_.examples[i];
    if (!inputs[i].data) inputs[i] = Array::zeros(example.dtype, example.shape);
    inputs[i].variable = example.variable;
  }
  const std::optional<Binding> binding = bind(inputs);
  if (!binding) fail(SOL_INTERNAL, "the plan does not hold for the sizes that it was made for");
  std::vector<client::Timing> timings;
  runStage(0, *binding, &timings);
  return timings;
}

}  // namespace sol::flow
