#include "client/flow/network.h"

#include <algorithm>
#include <random>
#include <unordered_map>

#include "client/flow/interpretation.h"
#include "sdk/error.h"

namespace sol::flow {
namespace {

constexpr size_t kMostVariants = 64;
// Of a dimension that may have any size, and is fixed until it is seen to change.
constexpr std::string_view kSteadyName = "*";

}  // namespace

class Network::Call {
 public:
  Call(const Network& network, std::vector<Array> inputs, const Planner& planner, Tape* tape)
      : network_(network), planner_(planner), tape_(tape) {
    network.admit(inputs);
    if (tape != nullptr) tape->watchInputs(inputs);
    const Flow& flow = *network.flow_;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const size_t own = flow.inputs.size();
      values_[i < own ? flow.inputs[i].id : flow.stored[network.live_[i - own]].id] = std::move(inputs[i]);
    }
  }

  std::vector<Value> run(const Program& program, std::vector<Value> arguments) {
    assign(program.block->in, std::move(arguments));
    for (const auto& step : program.steps) {
      if (const auto* own = std::get_if<Program::OwnStep>(&step)) {
        runOwn(*own);
        continue;
      }
      const Segment& segment = network_.schedule_.segments[std::get<size_t>(step)];
      std::vector<Array> made;
      if (planner_.plan) {
        auto [variant, binding] = network_.variantFor(std::get<size_t>(step), inputsOf(segment), planner_);
        made = variant->run(std::move(binding), tape_);
      } else {
        made = interpret(network_.flow_->framework, segment, inputsOf(segment));
      }
      for (size_t i = 0; i < made.size(); ++i) values_[segment.outputs[i]] = std::move(made[i]);
    }
    return valuesOf(program.block->out);
  }

  bool compile() {
    for (const auto& step : network_.schedule_.main.steps) {
      if (const auto* own = std::get_if<Program::OwnStep>(&step)) {
        if (own->node->op != "sol.key") return false;
        runOwn(*own);
        continue;
      }
      const Segment& segment = network_.schedule_.segments[std::get<size_t>(step)];
      const auto needsData = [](const Segment::Input& input) {
        return input.known && input.origin == Segment::Origin::Argument;
      };
      if (std::ranges::any_of(segment.inputs, needsData)) return false;
      network_.variantFor(std::get<size_t>(step), inputsOf(segment), planner_);
      return &step == &network_.schedule_.main.steps.back();
    }
    return true;
  }

 private:
  Value valueOf(int id) const {
    if (id >= 0 && network_.constants_[id] != nullptr) return *network_.constants_[id];
    const auto found = values_.find(id);
    return found == values_.end() ? Value() : found->second;
  }

  std::vector<Value> valuesOf(const std::vector<int>& ids) const {
    std::vector<Value> found(ids.size());
    std::ranges::transform(ids, found.begin(), [&](int id) { return valueOf(id); });
    return found;
  }

  std::vector<Array> inputsOf(const Segment& segment) const {
    std::vector<Array> inputs;
    inputs.reserve(segment.inputs.size());
    for (const Segment::Input& input : segment.inputs) {
      const Array* constant = network_.constants_[input.id];
      inputs.push_back(constant != nullptr ? *constant : arrayIn(valueOf(input.id)));
    }
    return inputs;
  }

  void assign(const std::vector<int>& ids, std::vector<Value> given) {
    if (ids.size() != given.size()) fail(SOL_INVALID, "it has {} values in place of {}", given.size(), ids.size());
    for (size_t i = 0; i < ids.size(); ++i) values_[ids[i]] = std::move(given[i]);
  }

  std::vector<Value> resultsOf(const Program::OwnStep& step, std::vector<Value> operands) {
    const std::string& op = step.node->op;
    if (op == "sol.key") {
      if (!keys_) keys_.emplace(planner_.seed);
      return {Array::of(static_cast<int64_t>((*keys_)()))};
    }
    if (op != "sol.if" && op != "sol.while") return {runListStep(step, std::move(operands), tape_)};
    if (operands.empty() || step.blocks.size() != (op == "sol.if" ? 2U : 1U))
      fail(SOL_INVALID, "it lacks a condition or a body");
    if (op == "sol.if") return run(step.blocks[numberIn(operands[0]) != 0 ? 0 : 1], {});
    for (const size_t count = operands.size(); numberIn(operands[0]) != 0;) {
      if (planner_.waiting) planner_.waiting();
      operands = run(step.blocks[0], {operands.begin() + 1, operands.end()});
      if (operands.size() != count)
        fail(SOL_INVALID, "its body yields {} values in place of {}", operands.size(), count);
    }
    return {operands.begin() + 1, operands.end()};
  }

  void runOwn(const Program::OwnStep& step) try {
    assign(step.node->out, resultsOf(step, valuesOf(step.node->in)));
  } catch (const Error& error) {
    fail(error.status(), "in \"{:.200}\": {}", step.node->name, error.what());
  }

  const Network& network_;
  const Planner& planner_;
  Tape* tape_;
  std::unordered_map<int, Value> values_;
  std::optional<std::mt19937_64> keys_;
};

Network::Network(std::shared_ptr<Flow> flow, std::vector<size_t> live, const std::vector<bool>& vdims)
    : flow_(std::move(flow)),
      live_(std::move(live)),
      schedule_(*flow_, live_),
      constants_(flow_->values),
      batch_(vdims.empty() || vdims[0] ? freshLabel() : kPinned),
      variants_(schedule_.segments.size()) {
  for (const Stored& stored : flow_->stored) constants_[stored.id] = &stored.array;
  for (const size_t position : live_) constants_[flow_->stored[position].id] = nullptr;
  std::map<std::string, Label> named;
  size_t count = 0;
  const auto next = [&] {
    const size_t number = count++;
    return number >= vdims.size() || vdims[number] ? freshLabel() : kPinned;
  };
  for (const Port& port : flow_->inputs) {
    std::vector<Label> labels;
    for (const auto& [size, name] : port.shape.value_or(std::vector<Port::Dimension>())) {
      if (size < 0 && name != kSteadyName && !named.contains(name)) named[name] = next();
      labels.push_back(size >= 0 || name == kSteadyName ? kSteady : named[name]);
      named.erase("");
    }
    labels_.push_back(std::make_shared<const std::vector<Label>>(std::move(labels)));
  }
}

DType Network::dtypeOf(size_t input) const {
  const size_t own = flow_->inputs.size();
  if (input >= own + live_.size()) fail(SOL_INVALID, "the model takes {} inputs", own + live_.size());
  return input < own ? flow_->inputs[input].dtype : flow_->stored[live_[input - own]].array.dtype;
}

void Network::admit(std::vector<Array>& inputs) const {
  if (const size_t count = flow_->inputs.size() + live_.size(); inputs.size() != count)
    fail(SOL_INVALID, "the model takes {} inputs, and got {}", count, inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    Array& x = inputs[i];
    const Port* port = i < flow_->inputs.size() ? &flow_->inputs[i] : nullptr;
    const auto fits = [](const Port::Dimension& wanted, int64_t size) {
      return wanted.size < 0 || wanted.size == size;
    };
    if (x.dtype != dtypeOf(i) || (port != nullptr && port->shape && !std::ranges::equal(*port->shape, x.shape, fits))) {
      fail(SOL_INVALID, "the input \"{:.200}\" takes {}, and got {}",
           port != nullptr ? port->name : flow_->stored[live_[i - flow_->inputs.size()]].name,
           port != nullptr ? port->text() : longNameOf(dtypeOf(i)), x.text());
    }
    if (port != nullptr) x.labels = labels_[i];
    if (port == nullptr || port->shape || x.shape.empty()) continue;
    std::vector<Label> labels(x.shape.size(), kSteady);
    labels[0] = batch_;
    x.labels = std::make_shared<const std::vector<Label>>(std::move(labels));
  }
}

std::pair<std::shared_ptr<const Variant>, Variant::Binding> Network::variantFor(size_t number,
                                                                                std::span<const Array> inputs,
                                                                                const Planner& planner) const {
  std::unique_lock lock(mutex_);
  auto& variants = variants_[number];
  for (const auto& variant : variants) {
    if (auto binding = variant->bind(inputs)) return {variant, std::move(*binding)};
  }
  const Segment& segment = schedule_.segments[number];
  Signature signature(segment, inputs, variants.empty() ? nullptr : &variants.front()->signature());
  lock.unlock();
  const auto made = std::make_shared<const Variant>(segment, std::move(signature), planner, flow_->shelf);
  std::optional<Variant::Binding> binding = made->bind(inputs);
  if (!binding) fail(SOL_INVALID, "the inputs' sizes do not suit the model");
  std::shared_ptr<const Variant> oldest;  // Its end may need the caller's own locks.
  lock.lock();
  variants.push_front(made);
  if (variants.size() > kMostVariants) {
    oldest = std::move(variants.back());
    variants.pop_back();
  }
  lock.unlock();
  return {made, std::move(*binding)};
}

std::vector<Array> Network::run(std::vector<Array> inputs, const Planner& planner, Tape* tape) const {
  std::vector<Value> values = Call(*this, std::move(inputs), planner, tape).run(schedule_.main, {});
  std::vector<Array> outputs;
  for (Value& value : values) {
    auto* const array = std::get_if<Array>(&value);
    if (array == nullptr) fail(SOL_UNSUPPORTED, "the output \"{:.200}\" is a list", flow_->outputs[outputs.size()]);
    outputs.push_back(std::move(*array));
  }
  if (tape != nullptr) tape->end(outputs);
  for (Array& x : outputs) {
    if (x.data.use_count() != 1) x = x.copy();
  }
  return outputs;
}

bool Network::compile(std::vector<Array> inputs, const Planner& planner, Tape* tape) const {
  return Call(*this, std::move(inputs), planner, tape).compile();
}

std::vector<client::Timing> Network::profile(const client::Executable& plan) const {
  std::unique_lock lock(mutex_);
  for (size_t number = 0; number < variants_.size(); ++number) {
    const auto found = std::ranges::find(variants_[number], &plan, [](const auto& each) { return &each->plan(); });
    if (found == variants_[number].end()) continue;
    // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): another thread may drop it from the list.
    const std::shared_ptr<const Variant> variant = *found;
    lock.unlock();
    std::vector<Array> inputs;
    for (const Segment::Input& input : schedule_.segments[number].inputs)
      inputs.push_back(constants_[input.id] != nullptr ? *constants_[input.id] : Array());
    return variant->profile(std::move(inputs));
  }
  return {};
}

}  // namespace sol::flow
