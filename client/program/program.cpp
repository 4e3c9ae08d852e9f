#include "client/program/program.h"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "support/host/reader.h"

namespace sol::program {
namespace {

using Json = nlohmann::json;

// Equal constants up to this size are merged, so that equal subexpressions can be merged too.
constexpr int64_t kMostSharedBytes = 256;
constexpr size_t kMostNamesShown = 5;

Json tableOf(const std::string& framework) {
  Json table = Json::parse(std::ifstream(pluginPath(fmt::format("sol_framework_{}.json", framework))));
  // What the plugin demands of the built-in steps' operands, when those are part of a plan.
  table.update(R"({"sol.if": {"wants": [0]}, "sol.reserve": {"needs": [0]}, "sol.split": {"needs": [1]},
                   "sol.length": {"looks": [0]}})"_json);
  return table;
}

DType dtypeOf(const Json& given) {
  const std::optional<DType> dtype = dtypeNamed(given.at("dtype").get<std::string>());
  if (!dtype) fail(SOL_UNSUPPORTED, "tensors of {} are not supported", given.at("dtype").dump());
  return *dtype;
}

// Renumbers the values, and checks that each is defined once, before its uses and in their scope.
class Parser {
 public:
  Parser(Program& program, Lacking lacking)
      : program_(program), fallsBack_(lacking == Lacking::FallBack), table_(tableOf(program.framework)) {}

  void run(const Json& given, const std::vector<std::shared_ptr<char>>& memory) {
    program_.name = given.value("name", "");
    program_.ports = Json{{"inputs", given.at("inputs")}, {"outputs", given.at("outputs")}}.dump();
    for (const Json& input : given.at("inputs")) addInput(input);
    if (given.at("stored").size() != memory.size()) fail(SOL_INVALID, "a program's tensors do not match its memory");
    for (size_t i = 0; i < memory.size(); ++i) addStored(given.at("stored").at(i), memory[i]);
    addNodes(given.at("nodes"), program_.main);
    for (const Json& output : given.at("outputs")) {
      program_.main.out.push_back(use(output.at("id")));
      program_.hasCodings = program_.hasCodings || output.contains("coding");
      program_.outputs.push_back(output.value("name", ""));
    }
    for (const Json& value : given.value("names", Json::array()))
      program_.names.emplace(use(value.at("id")), value.at("name"));
    std::set<int> live;
    prune(program_.main, live);
    if (!isRefused_) return;
    std::vector<std::string> entries;
    for (auto& [op, names] : lacking_) {
      std::ranges::reverse(names);
      const size_t more = names.size() - std::min(names.size(), kMostNamesShown);
      names.resize(names.size() - more);
      entries.push_back(fmt::format("{:.80} (\"{:.200}\"{})", op, fmt::join(names, "\", \""),
                                    more == 0 ? "" : fmt::format(" and {} more", more)));
    }
    fail(SOL_UNSUPPORTED, "SOL lacks {}: {}", entries.size() == 1 ? "an operator" : "these operators",
         fmt::join(entries, "; "));
  }

 private:
  int define(const Json& id) {
    if (!ids_.emplace(id.get<int>(), program_.values).second) fail(SOL_INVALID, "value {} is made twice", id.dump());
    return program_.values++;
  }

  int use(const Json& id) const {
    const auto found = ids_.find(id.get<int>());
    if (found == ids_.end()) fail(SOL_INVALID, "value {} is used before it is made", id.dump());
    return found->second;
  }

  void addInput(const Json& given) {
    Port& port = program_.inputs.emplace_back(Port{define(given.at("id")), given.value("name", ""), dtypeOf(given)});
    program_.hasCodings = program_.hasCodings || given.contains("coding");
    port.parameter = given.value("parameter", false);
    if (!given.contains("shape")) return;
    auto& shape = port.shape.emplace();
    for (const Json& size : given.at("shape"))
      shape.push_back({size.is_number() ? size.get<int64_t>() : -1, size.is_string() ? size.get<std::string>() : ""});
  }

  void addStored(const Json& given, const std::shared_ptr<char>& memory) {
    Stored stored{define(given.at("id")),
                  given.value("name", ""),
                  {dtypeOf(given), given.at("shape"), memory},
                  given.value("trainable", false),
                  given.value("optional", false)};
    if (!stored.trainable && !stored.optional && stored.array.bytes() <= kMostSharedBytes) {
      const std::string key = stored.array.text() + std::string(memory.get(), stored.array.bytes());
      const auto [entry, isNew] = constants_.emplace(key, stored.id);
      ids_[given.at("id")] = entry->second;
      if (!isNew) return;
    }
    program_.stored.push_back(std::move(stored));
  }

  void addNodes(const Json& nodes, Node::Block& block) {
    for (const Json& given : nodes) {
      Node node{given.at("op"), given.value("name", "")};
      for (const Json& id : given.at("in")) node.in.push_back(id == -1 ? -1 : use(id));
      node.number = nodes_++;
      if (fallsBack_ && !node.isOwn() && given.contains("source")) node.source = sourceOf(given.at("source"));
      node.version = given.value("version", 0);
      Json attributes = given.value("attributes", Json::object());
      for (Json& value : attributes) {
        if (value.is_object() && value.contains("id")) value["id"] = node.kept.emplace_back(use(value["id"]));
      }
      program_.hasCodings = program_.hasCodings || attributes.contains("from");
      node.attributes = attributes.dump();
      for (size_t i = 0; given.contains("blocks") && i < given["blocks"].size(); ++i)
        node.blocks.push_back(blockOf(given["blocks"][i]));
      addOperands(node, block);
      for (const Json& id : given.at("out")) node.out.push_back(define(id));
      block.nodes.push_back(std::move(node));
    }
  }

  Node::Source sourceOf(const Json& given) const {
    Node::Source source{given.dump()};
    for (const Json& id : given.at("in")) source.in.push_back(id == -1 ? -1 : use(id));
    return source;
  }

  Node::Block blockOf(const Json& given) {
    Node::Block block;
    const int first = program_.values;
    for (const Json& id : given.at("in")) block.in.push_back(define(id));
    addNodes(given.at("nodes"), block);
    for (const Json& id : given.at("out")) block.out.push_back(use(id));
    std::erase_if(ids_, [&](const auto& entry) { return entry.second >= first; });
    return block;
  }

  // Classifies the operands by the plugin's table. Inserts a node before this one if it needs a random key or a count.
  void addOperands(Node& node, Node::Block& block) {
    const Json demands = table_.value(node.op, Json::object());
    const auto listed = [&](const char* kind, size_t position) {
      const Json list = demands.value(kind, Json::array());
      const auto fromEnd = static_cast<int>(position - node.in.size());
      return std::count(list.begin(), list.end(), position) + std::count(list.begin(), list.end(), fromEnd) > 0;
    };
    node.read = node.kept;
    for (size_t i = 0; i < node.in.size(); ++i) {
      if (node.in[i] < 0) continue;
      if (listed("needs", i)) node.needed.push_back(node.in[i]);
      if (listed("wants", i)) node.wanted.push_back(node.in[i]);
      if (!listed("looks", i)) node.read.push_back(node.in[i]);
    }
    const bool counts = demands.value("counts", false);
    if (!counts && !demands.value("draws", false)) return;
    Node& before = block.nodes.emplace_back(counts ? node : Node{"sol.key", node.name});
    before.counting = counts;
    program_.draws = program_.draws || !counts;
    before.out = {program_.values++};
    node.in.push_back(before.out[0]);
    node.read.push_back(before.out[0]);
    if (counts) node.needed.push_back(before.out[0]);
  }

  // Drops the nodes that nothing uses, and notes the operators of the others that the plugin lacks.
  void prune(Node::Block& block, std::set<int>& live) {
    live.insert(block.out.begin(), block.out.end());
    std::vector<Node> used;
    for (auto node = block.nodes.rbegin(); node != block.nodes.rend(); ++node) {
      if (std::ranges::none_of(node->out, [&](int id) { return live.contains(id); })) continue;
      for (int& id : node->out) id = node->isOwn() || live.contains(id) ? id : -1;
      if (!node->isOwn() && !table_.contains(node->op)) {
        lacking_[node->op].push_back(node->name);
        if (node->source) node->fallBack();
        isRefused_ = isRefused_ || !node->source;
      }
      if (node->source)
        std::ranges::copy_if(node->source->in, std::inserter(live, live.end()), [](int id) { return id >= 0; });
      for (Node::Block& inner : node->blocks) prune(inner, live);
      for (const std::vector<int>* ids : {&node->in, &node->kept})
        std::ranges::copy_if(*ids, std::inserter(live, live.end()), [](int id) { return id >= 0; });
      // A tensor that decides a shape is not trainable.
      for (Stored& stored : node->needed.empty() ? std::span<Stored>() : program_.stored)
        stored.trainable = stored.trainable && std::ranges::count(node->needed, stored.id) == 0;
      used.push_back(std::move(*node));
    }
    block.nodes.assign(std::make_move_iterator(used.rbegin()), std::make_move_iterator(used.rend()));
  }

  Program& program_;
  const bool fallsBack_;
  const Json table_;
  int nodes_ = 0;
  bool isRefused_ = false;
  std::map<int, int> ids_;
  std::map<std::string, int> constants_;
  std::map<std::string, std::vector<std::string>> lacking_;
};

}  // namespace

void Node::fallBack() {
  if (!source) fail(SOL_UNSUPPORTED, "{:.80} \"{:.200}\" cannot run by itself in another runtime", op, name);
  isFallback = true;
  in = read = source->in;
  std::erase(read, -1);
  attributes = "{}";
  kept = needed = wanted = {};
}

std::string Port::text() const {
  std::vector<std::string> sizes;
  for (const auto& [size, word] : shape.value_or(std::vector<Dimension>{{-1, "..."}}))
    sizes.push_back(size >= 0 ? std::to_string(size) : word.empty() ? "?" : word);
  return fmt::format("{}[{}]", longNameOf(dtype), fmt::join(sizes, ", "));
}

std::shared_ptr<Program> Program::parse(const std::string& framework, std::string_view json,
                                        const std::vector<std::shared_ptr<char>>& memory, Lacking lacking) try {
  auto program = std::make_shared<Program>();
  program->framework = framework;
  Parser(*program, lacking).run(Json::parse(json), memory);
  return program;
} catch (const Json::exception& error) {
  fail(SOL_INVALID, "not a program: {}", error.what());
}

std::shared_ptr<Program> Program::copy() const {
  return std::shared_ptr<Program>(
      new Program{framework, name, ports, inputs, outputs, stored, names, main, draws, values, hasCodings});
}

std::shared_ptr<Program> Program::calibrated(const Calibration& calibration) const {
  std::shared_ptr<Program> copy = this->copy();
  for (const auto& [position, table, keepsBits] : calibration) {
    copy->stored.at(position).statistics = copy->values;
    copy->stored[position].keepsBits = keepsBits;
    copy->stored.push_back({copy->values++, "", table});
  }
  return copy;
}

void addUses(std::span<const Node> nodes, const std::vector<int>& out, std::set<int>& uses) {
  uses.insert(out.begin(), out.end());
  for (const Node& node : nodes) {
    for (const std::vector<int>* ids : {&node.in, &node.kept}) uses.insert(ids->begin(), ids->end());
    for (const Node::Block& inner : node.blocks) addUses(inner.nodes, inner.out, uses);
  }
}

}  // namespace sol::program
