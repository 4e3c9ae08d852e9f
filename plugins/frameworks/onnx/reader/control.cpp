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
  size_t firstState;  // Among the body's outputs. What follows the states is stacked.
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
    if (how.limit < 0) return condition;
    const int more = one(where, "Less", {turn, how.limit});
    return how.condition < 0 ? more : one(where, "And", {more, condition});
  };
  if (how.limit < 0 && how.condition < 0) fail(SOL_INVALID, "{} \"{:.200}\" never ends", use.op, use.name);
  const int start = number(0);
  Ids in{goesOn(scope, start, how.condition), start};
  in.insert(in.end(), how.states.begin(), how.states.end());
  for (size_t i = 0; i < stacks; ++i) in.push_back(one(scope, "sol.list", {}));

  Ids carried(in.size() - 1);
  for (int& id : carried) id = values_++;
  Json nodes = Json::array();
  Scope body = inside(scope, nodes);
  const Ids made =
      convert(body, graph, how.feed(body, carried[0], {carried.begin() + 1, carried.begin() + 1 + states}));
  const int turn = one(body, "Add", {carried[0], number(1)});
  Ids next{goesOn(body, turn, how.condition < 0 ? -1 : made[0]), turn};
  for (size_t i = 0; i < states + stacks; ++i) {
    const int value = made[how.firstState + i];
    next.push_back(i < states ? value : one(body, "sol.insert", {carried[1 + i], value}));
  }
  Ids out = emit(scope, "sol.while", use.name, in, carried.size());
  scope.nodes->back()["blocks"].push_back({{"in", carried}, {"nodes", std::move(nodes)}, {"out", next}});
  out.erase(out.begin());
  for (size_t i = 0; i < stacks; ++i) {
    Json attributes = blankOf(declared[how.firstState + states + i]);
    attributes["axis"] = itemOr(use.integers("scan_output_axes"), i);
    attributes["reverse"] = itemOr(use.integers("scan_output_directions"), i);
    out[states + i] = emit(scope, "sol.join", use.name, {out[states + i]}, 1, attributes)[0];
  }
  return out;
}

Ids Conversion::addLoop(Scope& scope, const Use& use) {
  const auto feed = [&](Scope&, int turn, Ids states) {
    states.insert(states.begin(), {turn, store(DType::Bool, {}, "\x01")});
    return states;
  };
  return repeat(scope, use,
                {use.at(0), use.at(1), {use.in.begin() + std::min<size_t>(2, use.in.size()), use.in.end()}, feed, 1});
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
  Json blocks = Json::array();
  for (const char* const branch : {"then_branch", "else_branch"}) {
    Json nodes = Json::array();
    Scope own = inside(scope, nodes);
    const Ids out = convert(own, use.graph(branch), {});
    blocks.push_back({{"in", Ids()}, {"nodes", std::move(nodes)}, {"out", out}});
  }
  Ids out = emit(scope, "sol.if", use.name, {use.at(0)}, use.results);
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
