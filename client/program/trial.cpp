// Finds out before any call whether the plugin will refuse a program, by translating it with stand-ins for its inputs.
//
// The trial steps through the program as the runner would, but carries only dtypes and shapes. Where the model leaves a
// size or a value open, it guesses one. After a guess, a refusal counts only if its reason names a form of the
// operator, the node has not read a guessed value, and no other guess lets the program through.
#include <algorithm>
#include <array>
#include <cstring>

#include "client/program/request.h"
#include "sdk/refusals.h"

namespace sol::program {
namespace {

// For the open sizes. The first dimension of an input is taken for a batch.
struct Guess {
  int64_t batch;
  int64_t other;
};
constexpr std::array kGuesses{Guess{1, 64}, Guess{1, 1}, Guess{2, 1024}};

// The plugins' words for an attribute, a type or a form that they lack, as opposed to sizes that do not fit.
constexpr auto kWordsOfForm = std::to_array<std::string_view>({"support", " only ", "it takes "});

bool isOfForm(const Refusal& refusal) {
  return refusal.status == SOL_UNSUPPORTED &&
         std::ranges::any_of(kWordsOfForm, [&](auto words) { return refusal.reason.find(words) != std::string::npos; });
}

// A tensor with that one's type, for a plugin that must know the values. They are 1, or 0 for the rarer floats.
Array filled(const Array& type) {
  if (type.count() > kMostKnownElements) fail(SOL_UNSUPPORTED, "it is too large to decide a shape");
  Array x = Array::zeros(type.dtype, type.shape);
  for (int64_t i = 0; i < x.count(); ++i) {
    char* const element = x.data.get() + i * bytesOf(x.dtype);
    const float one = 1;
    if (x.dtype == DType::F32) std::memcpy(element, &one, sizeof one);
    if (!isFloat(x.dtype)) *element = 1;
  }
  return x;
}

class Trial {
 public:
  Trial(const Program& program, const Schedule& schedule, Guess guess) : program_(program), schedule_(schedule) {
    for (const Stored& stored : program.stored) values_[stored.id] = {stored.array, stored.optional};
    std::map<std::string, int64_t> named;
    for (const Port& port : program.inputs) {
      if (!port.shape) continue;
      StandIn& input = values_[port.id] = {{port.dtype}, false};
      for (const auto& [size, name] : *port.shape) {
        const int64_t guessed = input.array.shape.empty() ? guess.batch : guess.other;
        named.erase("");
        input.array.shape.push_back(size >= 0 ? size : named.emplace(name, guessed).first->second);
        input.isGuessed = input.isGuessed || size < 0;
      }
    }
  }

  // The refusals that count.
  std::vector<Refusal> run(const Block& block) {
    std::vector<Refusal> refusals;
    for (const auto& step : block.steps) {
      const auto* const own = std::get_if<Block::OwnStep>(&step);
      const std::vector<Refusal> more = own != nullptr ? runOwn(*own) : run(schedule_.segments[std::get<size_t>(step)]);
      refusals.insert(refusals.end(), more.begin(), more.end());
    }
    return refusals;
  }

  // Whether a refusal that does not count has hidden the nodes after it.
  bool wasCutShort() const { return wasCutShort_; }

 private:
  struct StandIn {
    Array array;  // Only a stored tensor has data.
    bool isGuessed;
  };

  std::vector<Refusal> run(const Segment& segment) try {
    std::vector<Array> inputs;
    std::set<int> filledIn;  // The inputs whose values are guessed.
    bool isGuessed = false;
    for (const Segment::Input& input : segment.inputs) {
      const auto found = values_.find(input.id);
      if (found == values_.end()) return {};
      const bool needsValues = input.known && !found->second.array.data;
      inputs.push_back(needsValues ? filled(found->second.array) : found->second.array);
      if (needsValues) filledIn.insert(input.id);
      isGuessed = isGuessed || needsValues || found->second.isGuessed;
    }
    const Decoded<wire::Graph> graph(translate(program_.framework, segment, inputs));
    std::vector<Refusal> refusals = readRefusals(graph->getRefusals());
    if (refusals.empty()) addOutputs(segment, *graph, isGuessed);
    const auto mayComeFromGuess = [&](const Refusal& refusal) {
      const auto isFilledIn = [&](int id) { return filledIn.contains(id); };
      return !isOfForm(refusal) || std::ranges::any_of(segment.nodes.at(refusal.node)->needed, isFilledIn);
    };
    if (isGuessed && std::erase_if(refusals, mayComeFromGuess) > 0) wasCutShort_ = true;
    return refusals;
  } catch (const Error&) {  // A guessed size may be past one of the limits.
    wasCutShort_ = true;
    return {};
  }

  void addOutputs(const Segment& segment, wire::Graph::Reader graph, bool isGuessed) {
    for (unsigned i = 0; i < segment.outputs.size(); ++i) {
      const auto node = graph.getNodes()[graph.getOutputs()[i].getNode()];
      Array x{static_cast<DType>(node.getDtype())};
      for (const uint32_t row : node.getShape()) x.shape.push_back(graph.getSizes()[row].getA());  // All are constants.
      values_[segment.outputs[i]] = {std::move(x), isGuessed};
    }
  }

  // `to` gets the type of `from`, if that is known, as a guess.
  void pass(int from, int to) {
    if (const auto found = values_.find(from); found != values_.end())
      values_[to] = {{found->second.array.dtype, found->second.array.shape}, true};
  }

  bool areAlike(int a, int b) const {
    if (!values_.contains(a) || !values_.contains(b)) return false;
    const Array& x = values_.at(a).array;
    const Array& y = values_.at(b).array;
    return x.dtype == y.dtype && x.shape.size() == y.shape.size();
  }

  std::vector<Refusal> runOwn(const Block::OwnStep& step) {
    const Node& node = *step.node;
    if (node.op == "sol.key") values_[node.out.front()] = {{DType::I64}, false};
    if (node.op == "sol.if" && node.blocks.size() == 2) return runIf(step);
    return node.op == "sol.while" && node.blocks.size() == 1 ? runLoop(step) : std::vector<Refusal>();
  }

  // A call may always take the same branch, so the refusals count only if both have some.
  std::vector<Refusal> runIf(const Block::OwnStep& step) {
    const Node& node = *step.node;
    const std::vector<Refusal> first = run(step.blocks[0]);
    const std::vector<Refusal> second = run(step.blocks[1]);
    for (size_t i = 0; i < std::min({node.out.size(), node.blocks[0].out.size(), node.blocks[1].out.size()}); ++i) {
      if (areAlike(node.blocks[0].out[i], node.blocks[1].out[i])) pass(node.blocks[0].out[i], node.out[i]);
    }
    return second.empty() ? second : first;
  }

  // Takes one step. The node's first operand and the body's first result are the condition, and the states follow.
  std::vector<Refusal> runLoop(const Block::OwnStep& step) {
    const Node& node = *step.node;
    const Node::Block& body = node.blocks[0];
    const size_t states = body.in.size();
    if (node.in.size() != states + 1 || body.out.size() != states + 1 || node.out.size() != states) return {};
    for (size_t i = 0; i < states; ++i) pass(node.in[i + 1], body.in[i]);
    std::vector<Refusal> refusals = run(step.blocks[0]);
    std::erase_if(refusals, std::not_fn(isOfForm));  // Sizes need not fit in a loop that never runs.
    for (size_t i = 0; i < states; ++i) {
      if (areAlike(body.in[i], body.out[i + 1])) pass(body.out[i + 1], node.out[i]);
    }
    return refusals;
  }

  const Program& program_;
  const Schedule& schedule_;
  std::map<int, StandIn> values_;
  bool wasCutShort_ = false;
};

}  // namespace

void requireTranslatable(const Program& program) {
  const Schedule schedule(program, {}, Lowering::None);
  std::vector<Refusal> found;
  for (const Guess guess : kGuesses) {
    Trial trial(program, schedule, guess);
    std::vector<Refusal> refusals = trial.run(schedule.main);
    if (refusals.empty() && !trial.wasCutShort()) return;
    if (found.empty()) found = std::move(refusals);
  }
  if (!found.empty()) fail(found.front().status, "{}: {}", found.front().subject, found.front().reason);
}

}  // namespace sol::program
