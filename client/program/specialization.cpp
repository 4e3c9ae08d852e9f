#include "client/program/specialization.h"

#include <algorithm>

#include "sdk/error.h"

namespace sol::program {

Specialization::Specialization(const Segment& segment, Signature signature, std::shared_ptr<client::Executable> plan,
                               client::PrepackCache& prepackCache)
    : signature_(std::move(signature)),
      outputs_(segment.outputs.size()),
      plan_(std::move(plan)),
      prepackCache_(prepackCache) {
  labelOutputs();
}

// A size that is one of the inputs' keeps its label.
void Specialization::labelOutputs() {
  std::map<int64_t, Label> known{{-1, kSteady}};
  int32_t buffer = 0;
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

std::optional<Specialization::Binding> Specialization::bind(std::span<const Array> inputs) const {
  const std::optional<std::vector<Array>> carriers = signature_.carriers(inputs);
  if (!carriers) return std::nullopt;
  Binding binding{{inputs.begin(), inputs.end()}};
  binding.inputs.insert(binding.inputs.end(), carriers->begin(), carriers->end());
  std::optional<PlanSizes> sizes = plan_->bind(viewsOf(binding.inputs));
  if (!sizes) return std::nullopt;
  binding.sizes = std::move(*sizes);
  return binding;
}

bool Specialization::hasFixed(std::span<const Array> inputs) const {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Array& example = signature_.examples[i];
    const std::vector<int64_t> numbers = plan_->variables(static_cast<int32_t>(i));
    for (size_t axis = 0; axis < std::min(numbers.size(), inputs[i].shape.size()); ++axis) {
      // A size of 1 is fixed wherever it is broadcast.
      const bool isFixed = example.label(axis) >= 0 && numbers[axis] < 0 && example.shape[axis] > 1;
      if (isFixed && inputs[i].shape[axis] != example.shape[axis]) return true;
    }
  }
  return false;
}

Array Specialization::blank(uint32_t buffer, const PlanSizes& sizes) const {
  Layout layout = plan_->plan().layoutOf(buffer, sizes);
  return Array::blank(layout.dtype, std::move(layout.shape));
}

const client::Prepacked& Specialization::prepacked(const Binding& binding) const {
  const std::scoped_lock lock(mutex_);
  return prepacked_ ? *prepacked_
                    : prepacked_.emplace(plan_->prepack(binding.sizes, viewsOf(binding.inputs), prepackCache_));
}

std::optional<std::vector<Array>> Specialization::runStage(size_t stage, const Binding& binding,
                                                           client::Executable::RunOptions options) const {
  options.prepacked = signature_.trains ? nullptr : &prepacked(binding);
  std::vector<Array> outputs;
  const FlatPlan& plan = plan_->plan();
  for (const int32_t buffer : plan.items(plan.stages()[stage].outputs)) outputs.push_back(blank(buffer, binding.sizes));
  const bool finished = plan_->run(stage, binding.sizes, viewsOf(binding.inputs), viewsOf(outputs), options);
  return finished ? std::optional(std::move(outputs)) : std::nullopt;
}

std::vector<Array> Specialization::run(Binding binding, Tape* tape, const std::function<void()>& poll) const {
  std::optional<std::vector<Array>> made = runStage(0, binding, {.poll = poll});
  if (!made) fail(SOL_INVALID, "an index is out of range");
  std::vector<Array>& outputs = *made;
  for (size_t i = 0; i < outputs_; ++i) outputs[i].labels = labels_[i];
  if (const FlatPlan& plan = plan_->plan(); plan.stages().size() > 1) {
    std::set<uint32_t> needed;
    for (const SolStage& stage : plan.stages().subspan(1)) {
      needed.insert(plan.items(stage.inputs).begin(), plan.items(stage.inputs).end());
      for (const auto& given : plan.items<SolOutputGradient>(stage.output_gradients))
        tape->watch(outputs[given.output]);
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
  if (plan_->plan().stages().size() > 1) outputs.resize(outputs_);
  return std::move(outputs);
}

// Runs the backward stages. `variables` has the tape's variable for each buffer of the forward pass.
void Specialization::pullBack(const PlanSizes& sizes, Buffers buffers, const std::vector<int64_t>& variables,
                              Tape::Gradients& gradients) const {
  const FlatPlan& plan = plan_->plan();
  std::set<int32_t> present;
  std::set<int32_t> reached;  // The buffers that a gradient has reached.
  for (size_t number = 1; number < plan.stages().size(); ++number) {
    const SolStage& stage = plan.stages()[number];
    for (const SolOutputGradient& slot : plan.items<SolOutputGradient>(stage.output_gradients)) {
      std::optional<Array> given = gradients.take(variables[plan.inputs() + slot.output]);
      if (slot.presence >= 0) *(buffers[slot.presence] = Array::blank(DType::Bool, {})).data = given ? 1 : 0;
      if (!given) continue;
      buffers[slot.buffer] = std::move(*given);
      present.insert(slot.output);
      reached.insert(slot.buffer);
    }
    const std::span inputs = plan.items(stage.inputs);
    const std::span outputs = plan.items(stage.outputs);
    const std::span results = plan.items<SolGradient>(stage.gradients);
    const auto isPresent = [&](int32_t output) { return present.contains(output); };
    const auto isDue = [&](const SolGradient& each) {
      return std::ranges::any_of(plan.items(each.sources), isPresent);
    };
    const auto isReached = [&](int32_t buffer) { return reached.contains(buffer); };
    if (std::ranges::none_of(inputs, isReached) && std::ranges::none_of(results, isDue)) continue;
    reached.insert(outputs.begin(), outputs.end());
    Binding binding{{}, sizes};
    for (const int32_t buffer : inputs) {
      if (!buffers.contains(buffer)) buffers[buffer] = blank(buffer, sizes);
      binding.inputs.push_back(buffers[buffer]);
    }
    std::vector<Array> made = runStage(number, binding).value_or(std::vector<Array>());
    for (size_t i = 0; i < made.size(); ++i) buffers[outputs[i]] = std::move(made[i]);
    for (const SolGradient& gradient : results) {
      if (isDue(gradient)) gradients.add(variables[gradient.of], buffers.at(gradient.buffer));
    }
  }
}

std::vector<client::Timing> Specialization::profile(std::vector<Array> inputs) const {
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
  runStage(0, *binding, {.timings = &timings});
  return timings;
}

}  // namespace sol::program
