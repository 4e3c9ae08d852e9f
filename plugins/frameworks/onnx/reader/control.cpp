// ONNX's control flow and sequences, in terms of a program's built-in steps.
#include "plugins/frameworks/onnx/reader/conversion.h"
#include "sdk/error.h"

namespace sol::onnx {
namespace {

constexpr uint32_t kGraphOutputs = 12;

int64_t itemOr(const std::vector<int64_t>& items, size_t i) { return i < items.size() ? items[i] : 0; }

// The type that sol.join gives an empty list, as far as the graph declares it.
Json blankOf(const Message& info) {
  const Message type = info.message(2).message(1);
  std::vector<int64_t> shape;
  for (const Message& size : type.message(2).messages(1)) shape.push_back(std::max<int64_t>(size.integer(1), 0));
  return {{"dtype", nameOf(type.has(1) ? elementType(type.integer(1)).dtype() : DType::F32)}, {"shape", shape}};
}

}  // namespace

struct Conversion::Repetition {
  int limit;  // The limit and the condition may each be -1.
  int condition;
  Ids states;
  // Maps the iteration number and the states to the body's inputs.
  std::function<Ids(Scope& body, int turn, Ids states)> feed;
  size_t firstState;    // Among the body's outputs. A Loop's condition comes before it, and what follows is stacked.
  int alwaysTrue = -1;  // The condition that a Loop's body gets.
};

Ids Conversion::repeat(Scope& scope, const Use& use, const Repetition& how) {
  const Message graph = use.graph("body");
  const std::vector<Message> declared = graph.messages(kGraphOutputs);
  const size_t states = how.states.size();
  if (declared.size() < how.firstState + states)
    fail(SOL_INVALID, "{} \"{:.200}\": its body has too few outputs", use.op, use.name);
  const size_t stacks = declared.size() - how.firstState - states;
  const auto one = [&](Scope& where, const std::string& op, const Ids& in) {
    return emit(where, op, use.name, in, 1)[0];
  };
  const auto goesOn = [&](Scope& where, int turn, int condition) {
    if (how.limit < 0) return condition < 0 ? how.alwaysTrue : condition;
    const int more = one(where, "Less", {turn, how.limit});
    return condition < 0 || condition == how.alwaysTrue ? more : one(where, "And", {more, condition});
  };
  const int start = number(0);
  Ids in{goesOn(scope, start, how.condition), start};
  in.insert(in.end(), how.states.begin(), how.states.end());
  for (size_t i = 0; i < stacks; ++i) in.push_back(one(scope, "sol.list", {}));

  Ids carried(in.size() - 1);
  for (int& id : carried) id = values_++;
  for (size_t i = 0; i < states; ++i) {
    if (optionals_.contains(how.states[i])) optionals_[carried[1 + i]] = std::nullopt;
  }
  Json nodes = Json::array();
  Scope body = inside(scope, nodes);
  const Ids made =
      convert(body, graph, how.feed(body, carried[0], {carried.begin() + 1, carried.begin() + 1 + states}));
  const int turn = one(body, "Add", {carried[0], number(1)});
  // As in ONNX Runtime, the body's condition ends a Loop even if the node has no condition among its inputs.
  Ids next{goesOn(body, turn, how.firstState == 0 ? -1 : made[0]), turn};
  if (how.condition < 0 && next[0] == how.alwaysTrue) fail(SOL_INVALID, "{} \"{:.200}\" never ends", use.op, use.name);
  for (size_t i = 0; i < states + stacks; ++i) {
    const int value = made[how.firstState + i];
    if (i >= states) {
      next.push_back(one(body, "sol.insert", {carried[1 + i], value}));
    } else {
      next.push_back(optionals_.contains(carried[1 + i]) ? optionalOf(body, use.name, value)
                                                         : contentOf(body, use.name, value));
    }
  }
  Ids out = emit(scope, "sol.while", use.name, in, carried.size());
  scope.nodes->back()["blocks"].push_back({{"in", carried}, {"nodes", std::move(nodes)}, {"out", next}});
  out.erase(out.begin());
  for (size_t i = 0; i < states; ++i) {  // A result is optional if the body's output is.
    if (!optionals_.contains(how.states[i])) continue;
    optionals_[out[i]] = std::nullopt;
    if (!optionals_.contains(made[how.firstState + i])) out[i] = contentOf(scope, use.name, out[i]);
  }
  for (size_t i = 0; i < stacks; ++i) {
    Json attributes = blankOf(declared[how.firstState + states + i]);
    attributes["axis"] = itemOr(use.integers("scan_output_axes"), i);
    attributes["reverse"] = itemOr(use.integers("scan_output_directions"), i);
    out[states + i] = emit(scope, "sol.join", use.name, {out[states + i]}, 1, attributes)[0];
  }
  return out;
}

Ids Conversion::addLoop(Scope& scope, const Use& use) {
  const int alwaysTrue = truth(true);
  const auto feed = [&](Scope&, int turn, Ids states) {
    states.insert(states.begin(), {turn, alwaysTrue});
    return states;
  };
  const Ids states(use.in.begin() + std::min<size_t>(2, use.in.size()), use.in.end());
  return repeat(scope, use, {use.at(0), use.at(1), states, feed, 1, alwaysTrue});
}

Ids Conversion::addScan(Scope& scope, const Use& use) {
  const int64_t count = use.integer("num_scan_inputs", 0);
  if (count < 1 || count > std::ssize(use.in)) fail(SOL_INVALID, "Scan \"{:.200}\" has too few inputs", use.name);
  Ids lists;
  for (int64_t i = 0; i < count; ++i) {
    const Json how{{"axis", itemOr(use.integers("scan_input_axes"), i)},
                   {"reverse", itemOr(use.integers("scan_input_directions"), i)}};
    lists.push_back(emit(scope, "sol.split", use.name, {use.in.end()[i - count]}, 1, how)[0]);
  }
  const auto feed = [&](Scope& body, int turn, Ids states) {
    for (const int list : lists) states.push_back(emit(body, "sol.get", use.name, {list, turn}, 1)[0]);
    return states;
  };
  return repeat(
      scope, use,
      {emit(scope, "sol.length", use.name, {lists[0]}, 1)[0], -1, {use.in.begin(), use.in.end() - count}, feed, 0});
}

Ids Conversion::addIf(Scope& scope, const Use& use) {
  std::array nodes{Json::array(), Json::array()};
  std::array branches{inside(scope, nodes[0]), inside(scope, nodes[1])};
  std::array results{convert(branches[0], use.graph("then_branch"), {}),
                     convert(branches[1], use.graph("else_branch"), {})};
  Ids out = emit(scope, "sol.if", use.name, {use.at(0)}, use.results);
  for (size_t i = 0; i < std::min({out.size(), results[0].size(), results[1].size()}); ++i) {
    if (!optionals_.contains(results[0][i]) && !optionals_.contains(results[1][i])) continue;
    optionals_[out[i]] = std::nullopt;
    for (const size_t side : {0, 1}) results[side][i] = optionalOf(branches[side], use.name, results[side][i]);
  }
  Json blocks = Json::array();
  for (const size_t side : {0, 1})
    blocks.push_back({{"in", Ids()}, {"nodes", std::move(nodes[side])}, {"out", results[side]}});
  scope.nodes->back()["blocks"] = std::move(blocks);
  return out;
}

std::optional<Ids> Conversion::addControl(Scope& scope, const Use& use, int64_t version) {
  const std::map<std::string_view, const char*> plain{{"SequenceEmpty", "sol.list"},  {"SequenceConstruct", "sol.list"},
                                                      {"SequenceAt", "sol.get"},      {"SequenceInsert", "sol.insert"},
                                                      {"SequenceErase", "sol.erase"}, {"SequenceLength", "sol.length"}};
  if (plain.contains(use.op)) return emit(scope, plain.at(use.op), use.name, use.in, 1);
  const int64_t axis = use.integer("axis", 0);
  if (use.op == "ConcatFromSequence")
    return emit(scope, "sol.join", use.name, use.in, 1,
                {{"axis", axis}, {"keeps", use.integer("new_axis", 0) == 0 ? 1 : 0}});
  if (use.op == "SplitToSequence")
    return emit(scope, "sol.split", use.name, use.in, 1,
                {{"axis", axis}, {"keeps", use.at(1) >= 0 ? 1 : use.integer("keepdims", 1)}});
  if (use.op == "If") return addIf(scope, use);
  if (use.op == "Loop") return addLoop(scope, use);
  if (use.op == "Scan" && version < 9) return emit(scope, "Scan of opset 8", use.name, use.in, use.results);
  return use.op == "Scan" ? std::optional(addScan(scope, use)) : std::nullopt;
}

}  // namespace sol::onnx
