#include "plugins/frameworks/common/segment/scope.h"

#include <algorithm>

namespace sol::frontend {
namespace {

bool isOwn(const Json& node) { return node.at("op").get<std::string>().starts_with("sol."); }

const Operators::mapped_type& operatorOf(const Json& node) {
  const auto found = operators().find(node.at("op").get<std::string>());
  require(found != operators().end(), "SOL lacks this operator");
  return found->second;
}

}  // namespace

double realOf(const Json& given) {
  return given.is_object() ? std::strtod(given.at("real").get<std::string>().c_str(), nullptr) : given.get<double>();
}

Value tensorIn(const Item& item) {
  const auto* const x = std::get_if<Value>(&item);
  require(x != nullptr && x->graph != nullptr, "a tensor is needed");
  return *x;
}

Scope::Scope(Sizes& sizes, bool tracked) : sizes(sizes), tracked(tracked) { sizes.begin(graph); }

Scope::Scope(Scope* parent)
    : sizes(parent->sizes), tracked(parent->tracked), parent_(parent), depth_(parent->depth_ + 1) {
  if (depth_ >= ir::kMaxNesting) fail(SOL_UNSUPPORTED, "its blocks are nested past the limit of {}", ir::kMaxNesting);
  sizes.begin(graph);
}

void Scope::leave() {
  if (parent_ != nullptr && !std::exchange(hasLeft_, true)) sizes.begin(parent_->graph);
}

Item Scope::item(const Json& id) {
  if (id == -1) return Value{};
  for (const Scope* owner = this; owner != nullptr; owner = owner->parent_) {
    const auto found = owner->items_.find(id.get<int64_t>());
    if (found == owner->items_.end()) continue;
    require(owner == this || !std::holds_alternative<Carried>(found->second), "it uses a list of an outer loop");
    const auto* const x = std::get_if<Value>(&found->second);
    return x != nullptr ? local(*x) : found->second;
  }
  fail(SOL_INVALID, "tensor {} is used before it is made", id.dump());
}

std::vector<Item> Scope::items(const Json& ids) {
  std::vector<Item> found;
  for (const Json& id : ids) found.push_back(item(id));
  return found;
}

Value Scope::local(Value x) {
  if (x.graph == &graph) return x;
  require(parent_ != nullptr, "a block's tensor is used outside it");
  return capture(parent_->local(x));
}

// What the parent can fold is made again inside, so that it can be folded here too.
Value Scope::capture(Value outside) {
  std::set<ir::NodeId> missing;
  const auto isRemade = [&](ir::NodeId id) {
    return parent_->graph[id].op != Op::Input && parent_->folding.knows({outside.graph, id});
  };
  for (std::vector open{outside.id}; !open.empty();) {
    const ir::NodeId id = open.back();
    open.pop_back();
    if (inside_.contains(id) || !missing.insert(id).second || !isRemade(id)) continue;
    std::ranges::copy(parent_->graph[id].operands, std::back_inserter(open));
  }
  for (const ir::NodeId id : missing) {
    ir::Node node = parent_->graph[id];
    if (isRemade(id)) {
      for (ir::NodeId& operand : node.operands) operand = inside_.at(operand).id;
      inside_[id] = {&graph, graph.add(std::move(node))};
      continue;
    }
    const Value original{outside.graph, id};
    const Value input = inside_[id] = addInput(node.type);
    captured_[input.id] = original;
    if (parent_->folding.knows(original)) folding.declare(input, parent_->folding.of(original));
  }
  return inside_.at(outside.id);
}

std::optional<Size> Scope::knownNumber(Value x) {
  if (isFloat(x.dtype()) || product(x.shape()) != 1 || !folding.knows(x)) return std::nullopt;
  return folding.of(x).front().integer;
}

ir::Values Scope::copyInto(ir::Region& region, const std::map<ir::NodeId, Value>& own, const ir::Values& outputs) {
  leave();
  for (const Size& size : graph.assumptions()) parent_->graph.assume(size);
  for (const Value output : outputs) graph.addOutput(output.id, ir::axesBetween(0, output.rank()));
  const auto arguments = ir::mapped(graph.inputs(), [&](const ir::Port& port) {
    return (own.contains(port.node) ? own.at(port.node) : region.capture(captured_.at(port.node))).id;
  });
  return ir::mapped(inlineRegion(region.graph(), graph, arguments),
                    [&](ir::NodeId id) { return Value{&region.graph(), id}; });
}

Attribute Scope::attributeOf(const Json& given) {
  if (given.is_object() && given.contains("id")) return tensorIn(item(given.at("id")));
  const Json list = given.is_array() ? given : Json::array({given});
  if (std::all_of(list.begin(), list.end(), [](const Json& each) { return each.is_number_integer(); }))
    return list.get<std::vector<int64_t>>();
  if (list.front().is_string()) return list.get<std::vector<std::string>>();
  std::vector<double> reals;
  for (const Json& each : list) reals.push_back(realOf(each));
  return reals;
}

void Scope::requireKnown(const Json& node) {
  if (!isOwn(node)) operatorOf(node);
}

std::vector<Item> Scope::translateOperator(const Json& node) {
  const auto& [usual, demands] = operatorOf(node);
  const bool counting = node.value("counting", false);
  const Translate& translate = counting ? demands.count : usual;
  require(translate != nullptr, "it has nothing to count");
  Call call(graph, sizes, folding);
  for (const Json& id : node.at("in")) call.operands.push_back(id == -1 ? Value{} : tensorIn(item(id)));
  const Json attributes = node.value("attributes", Json::object());
  for (const auto& [name, given] : attributes.items()) call.attributes.emplace(name, attributeOf(given));
  call.version = node.value("version", 0);
  call.results = node.at("out").size();
  call.tracked = tracked;
  const Results results = translate(call);
  if (!counting) call.requireAllRead();
  const auto lead = std::ranges::find_if(call.operands, [](Value x) { return x.graph && isFloat(x.dtype()); });
  const DType single =
      call.narrows && lead != call.operands.end() && isHalf(lead->dtype()) ? lead->dtype() : DType::F32;
  return ir::mapped(results, [&](Value x) -> Item { return x.graph && x.dtype() == DType::F32 ? cast(x, single) : x; });
}

void Scope::translate(const Json& node) {
  const ir::NodeId first = graph.size();
  std::vector<Item> results;
  if (node.at("op") == "sol.if") {
    results = translateIf(*this, node);
  } else if (node.at("op") == "sol.while") {
    results = translateWhile(*this, node);
  } else if (isOwn(node)) {
    results = {translateListStep(*this, node)};
  } else {
    results = translateOperator(node);
  }
  sizes.requireWithinLimit(first);
  const Json& outputs = node.at("out");
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs.at(i) == -1) continue;
    if (i >= results.size()) fail(SOL_UNSUPPORTED, "its output {} is not supported", i);
    define(outputs.at(i), results[i]);
  }
}

std::vector<Item> Scope::translateBlock(const Json& block) {
  for (const Json& node : block.at("nodes")) {
    try {
      translate(node);
    } catch (const Error& error) {
      fail(error.status(), "in \"{:.200}\": {}", node.value("name", ""), error.what());
    }
    requireFewNodes(graph.size());
  }
  return items(block.at("out"));
}

}  // namespace sol::frontend
