#include "client/program/runner.h"

#include <algorithm>
#include <random>
#include <unordered_map>

#include "client/program/fallbacks.h"
#include "sdk/error.h"

namespace sol::program {
namespace {

constexpr size_t kMostSpecializations = 64;
// The name of a dimension that may have any size, and is fixed until it is seen to change.
constexpr std::string_view kSteadyName = "*";

// Thrown when the plugin has refused a tentative request.
struct NotLowered {};
// Thrown when a way has yielded to its successor.
struct Superseded {};

}  // namespace

class Runner::Evaluation {
 public:
  Evaluation(const Runner& runner, const Way& way, std::vector<Array> inputs, const Planner& planner, Tape* tape)
      : runner_(runner), way_(way), planner_(planner), tape_(tape) {
    const Program& program = *runner.program_;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const size_t own = program.inputs.size();
      values_[i < own ? program.inputs[i].id : program.stored[runner.live_[i - own]].id] = std::move(inputs[i]);
    }
  }

  std::vector<Value> run() { return run(way_.schedule.main, {}); }

  std::vector<Value> run(const Block& block, std::vector<Value> arguments) {
    assign(block.block->in, std::move(arguments));
    for (const auto& step : block.steps) {
      if (const auto* own = std::get_if<Block::OwnStep>(&step)) {
        runOwn(*own);
        continue;
      }
      const Segment& segment = way_.schedule.segments[std::get<size_t>(step)];
      std::vector<Array> made;
      if (planner_.plan) {
        auto [specialization, binding] =
            runner_.specializationFor(way_, std::get<size_t>(step), inputsOf(segment), planner_);
        made = specialization->run(std::move(binding), tape_, planner_.waiting);
      } else {
        made = interpret(runner_.program_->framework, segment, inputsOf(segment));
      }
      const size_t count = segment.outputs.size();
      for (size_t i = 0; i < count; ++i) values_[segment.outputs[i]] = std::move(made[i]);
      if (planner_.measured)
        planner_.measured(storedPositionsOf(segment), {made.begin() + static_cast<int64_t>(count), made.end()});
    }
    return valuesOf(block.block->out);
  }

  bool compile() {
    for (const auto& step : way_.schedule.main.steps) {
      if (const auto* own = std::get_if<Block::OwnStep>(&step)) {
        if (own->node->op != "sol.key") return false;
        runOwn(*own);
        continue;
      }
      const Segment& segment = way_.schedule.segments[std::get<size_t>(step)];
      const auto needsData = [](const Segment::Input& input) {
        return input.known && input.origin == Segment::Origin::Argument;
      };
      if (std::ranges::any_of(segment.inputs, needsData)) return false;
      runner_.specializationFor(way_, std::get<size_t>(step), inputsOf(segment), planner_);
      return &step == &way_.schedule.main.steps.back();
    }
    return true;
  }

 private:
  Value valueOf(int id) const {
    if (id >= 0 && runner_.constants_[id] != nullptr) return *runner_.constants_[id];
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
      const Array* constant = runner_.constants_[input.id];
      inputs.push_back(constant != nullptr ? *constant : arrayIn(valueOf(input.id)));
    }
    return inputs;
  }

  std::vector<int> storedPositionsOf(const Segment& segment) const {
    std::map<int, int> positions;
    for (const Stored& stored : runner_.program_->stored) positions.emplace(stored.id, positions.size());
    std::vector<int> found;
    found.reserve(segment.inputs.size());
    for (const Segment::Input& input : segment.inputs)
      found.push_back(positions.contains(input.id) ? positions[input.id] : -1);
    return found;
  }

  void assign(const std::vector<int>& ids, std::vector<Value> given) {
    if (ids.size() != given.size()) fail(SOL_INVALID, "it has {} values in place of {}", given.size(), ids.size());
    for (size_t i = 0; i < ids.size(); ++i) values_[ids[i]] = std::move(given[i]);
  }

  std::vector<Value> resultsOf(const Block::OwnStep& step, std::vector<Value> operands) {
    const std::string& op = step.node->op;
    if (step.node->isFallback) return runFallback(*step.node, operands, planner_);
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

  void runOwn(const Block::OwnStep& step) try {
    assign(step.node->out, resultsOf(step, valuesOf(step.node->in)));
  } catch (const Error& error) {
    fail(error.status(), "in \"{:.200}\": {}", step.node->name, error.what());
  }

  const Runner& runner_;
  const Way& way_;
  const Planner& planner_;
  Tape* tape_;
  std::unordered_map<int, Value> values_;
  std::optional<std::mt19937_64> keys_;
};

Planner Planner::of(client::PlanSource& source, const client::Place& place) {
  thread_local std::mt19937_64 seeds{std::random_device()()};
  const auto plan = [&source, &place](const PlanRequest& wanted) -> std::shared_ptr<client::Executable> {
    try {
      return source.load(wanted, place);
    } catch (const Error& error) {
      if (wanted.isTentative && !error.refusals().empty()) return nullptr;
      throw;
    }
  };
  return {plan, nullptr, seeds()};
}

Runner::Way::Way(const Runner& runner, Lowering lowering, SizeFloats floats)
    : lowering(lowering),
      schedule(*runner.program_, runner.live_, lowering, floats),
      mayYield(floats == SizeFloats::Folded),
      specializations(schedule.segments.size()) {}

Runner::Runner(std::shared_ptr<Program> program, std::vector<size_t> live, const std::vector<bool>& vdims)
    : program_(std::move(program)),
      live_(std::move(live)),
      stepwise_(*this, Lowering::None, SizeFloats::Folded),
      lowered_(*this, Lowering::Usual, SizeFloats::Folded),
      constants_(program_->values),
      batch_(vdims.empty() || vdims[0] ? freshLabel() : kPinned) {
  for (std::atomic<bool>& stays : staysStepwise_) stays = lowered_.schedule.cutsLists;
  for (const Stored& stored : program_->stored) constants_[stored.id] = &stored.array;
  for (const size_t position : live_) constants_[program_->stored[position].id] = nullptr;
  std::map<std::string, Label> named;
  size_t count = 0;
  const auto next = [&] {
    const size_t number = count++;
    return number >= vdims.size() || vdims[number] ? freshLabel() : kPinned;
  };
  for (const Port& port : program_->inputs) {
    std::vector<Label> labels;
    for (const auto& [size, name] : port.shape.value_or(std::vector<Port::Dimension>())) {
      if (size < 0 && name != kSteadyName && !named.contains(name)) named[name] = next();
      labels.push_back(size >= 0 || name == kSteadyName ? kSteady : named[name]);
      named.erase("");
    }
    labels_.push_back(std::make_shared<const std::vector<Label>>(std::move(labels)));
  }
}

DType Runner::dtypeOf(size_t input) const {
  const size_t own = program_->inputs.size();
  if (input >= own + live_.size()) fail(SOL_INVALID, "the model takes {} inputs", own + live_.size());
  return input < own ? program_->inputs[input].dtype : program_->stored[live_[input - own]].array.dtype;
}

void Runner::admit(std::vector<Array>& inputs) const {
  if (const size_t count = program_->inputs.size() + live_.size(); inputs.size() != count)
    fail(SOL_INVALID, "the model takes {} inputs, and got {}", count, inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    Array& x = inputs[i];
    const Port* port = i < program_->inputs.size() ? &program_->inputs[i] : nullptr;
    const auto fits = [](const Port::Dimension& wanted, int64_t size) {
      return wanted.size < 0 || wanted.size == size;
    };
    if (x.dtype != dtypeOf(i) || (port != nullptr && port->shape && !std::ranges::equal(*port->shape, x.shape, fits))) {
      fail(SOL_INVALID, "the input \"{:.200}\" takes {}, and got {}",
           port != nullptr ? port->name : program_->stored[live_[i - program_->inputs.size()]].name,
           port != nullptr ? port->text() : longNameOf(dtypeOf(i)), x.text());
    }
    if (port != nullptr) x.labels = labels_[i];
    if (port == nullptr || port->shape || x.shape.empty()) continue;
    std::vector<Label> labels(x.shape.size(), kSteady);
    labels[0] = batch_;
    x.labels = std::make_shared<const std::vector<Label>>(std::move(labels));
  }
}

bool Runner::yieldToMoreCuts(const Way& way) const {
  if (std::exchange(way.mayYield, false)) {
    auto other = std::make_unique<const Way>(*this, way.lowering, SizeFloats::Computed);
    if (other->schedule.segments.size() > way.schedule.segments.size() && !other->schedule.cutsLists)
      way.current = (way.successor = std::move(other)).get();
  }
  return way.successor != nullptr;
}

std::pair<std::shared_ptr<const Specialization>, Specialization::Binding> Runner::specializationFor(
    const Way& way, size_t number, std::span<const Array> inputs, const Planner& planner) const {
  std::unique_lock lock(mutex_);
  auto& specializations = way.specializations[number];
  for (const auto& specialization : specializations) {
    if (auto binding = specialization->bind(inputs)) return {specialization, std::move(*binding)};
  }
  if (!specializations.empty() && specializations.front()->hasFixed(inputs) && yieldToMoreCuts(way)) throw Superseded{};
  const Segment& segment = way.schedule.segments[number];
  Signature signature(segment, inputs, specializations.empty() ? nullptr : &specializations.front()->signature());
  lock.unlock();
  PlanRequest request = signature.request(segment);
  for (const Node* node : segment.nodes) request.nodes.push_back(node->number);
  std::shared_ptr<client::Executable> plan = planner.plan(request);
  if (!plan) throw NotLowered{};
  const auto made =
      std::make_shared<const Specialization>(segment, std::move(signature), std::move(plan), program_->prepackCache);
  std::optional<Specialization::Binding> binding = made->bind(inputs);
  if (!binding) fail(SOL_INVALID, "the inputs' sizes do not suit the model");
  std::shared_ptr<const Specialization> oldest;  // Destroyed after the unlock, as that may take the caller's locks.
  lock.lock();
  specializations.push_front(made);
  if (specializations.size() > kMostSpecializations) {
    oldest = std::move(specializations.back());
    specializations.pop_back();
  }
  lock.unlock();
  return {made, std::move(*binding)};
}

template <class Evaluate>
auto Runner::inBestWay(std::vector<Array> inputs, const Planner& planner, Tape* tape, const Evaluate& evaluate) const {
  admit(inputs);
  if (tape != nullptr) tape->watchInputs(inputs);
  std::atomic<bool>& staysStepwise = staysStepwise_[tape != nullptr ? 1 : 0];
  for (;;) {  // No gradient reaches what the tape has recorded in an attempt that was given up.
    const Way& way = planner.plan && !staysStepwise ? lowered_ : stepwise_;
    try {
      return evaluate(Evaluation(*this, *way.current, inputs, planner, tape));
    } catch (const NotLowered&) {
      staysStepwise = true;
    } catch (const Superseded&) {
      continue;
    }
  }
}

std::vector<Array> Runner::run(std::vector<Array> inputs, const Planner& planner, Tape* tape) const {
  std::vector<Value> values = inBestWay(std::move(inputs), planner, tape, [](Evaluation call) { return call.run(); });
  std::vector<Array> outputs;
  for (Value& value : values) {
    auto* const array = std::get_if<Array>(&value);
    if (array == nullptr) fail(SOL_UNSUPPORTED, "the output \"{:.200}\" is a list", program_->outputs[outputs.size()]);
    outputs.push_back(std::move(*array));
  }
  if (tape != nullptr) tape->end(outputs);
  for (Array& x : outputs) {
    if (x.data.use_count() != 1) x = x.copy();
  }
  return outputs;
}

bool Runner::compile(std::vector<Array> inputs, const Planner& planner, Tape* tape) const {
  return inBestWay(std::move(inputs), planner, tape, [](Evaluation call) { return call.compile(); });
}

std::vector<client::Timing> Runner::profile(const client::Executable& plan) const {
  std::unique_lock lock(mutex_);
  for (const Way* way : {lowered_.current.load(), stepwise_.current.load()}) {
    for (size_t number = 0; number < way->specializations.size(); ++number) {
      const auto& all = way->specializations[number];
      const auto found = std::ranges::find(all, &plan, [](const auto& each) { return &each->plan(); });
      if (found == all.end()) continue;
      // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): another thread may drop it from the list.
      const std::shared_ptr<const Specialization> specialization = *found;
      lock.unlock();
      std::vector<Array> inputs;
      for (const Segment::Input& input : way->schedule.segments[number].inputs)
        inputs.push_back(constants_[input.id] != nullptr ? *constants_[input.id] : Array());
      return specialization->profile(std::move(inputs));
    }
  }
  return {};
}

}  // namespace sol::program
