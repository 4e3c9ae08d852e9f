// Reads one segment of a program, which docs/formats.md describes, into a graph.
#include <algorithm>

#include "ir/core/verifier.h"
#include "ir/wire/serialize.h"
#include "plugins/frameworks/common/channels_first.h"
#include "plugins/frameworks/common/json.h"
#include "plugins/frameworks/common/table.h"
#include "sdk/export.h"

namespace sol::frontend {
namespace {

constexpr int kSegmentVersion = 1;

// JSON has no number for an infinity or a NaN.
double realOf(const Json& given) {
  return given.is_object() ? std::strtod(given.at("real").get<std::string>().c_str(), nullptr) : given.get<double>();
}

class Translation {
 public:
  explicit Translation(Sizes& sizes) : sizes_(sizes), folding_(graph_, sizes) { sizes.begin(graph_); }

  // Empty if there are refusals.
  ir::Graph run(const Json& segment, Refusals& refusals) {
    requireFewNodes(segment.at("inputs").size() + segment.at("nodes").size());
    outputs_ = segment.at("outputs").get<std::vector<int64_t>>();
    for (const Json& input : segment.at("inputs")) addInput(input);
    sizes_.requireWithinLimit(0);
    std::set<int64_t> missing;  // The tensors that depend on a refused node.
    const auto isMissing = [&](const Json& id) { return missing.contains(id.get<int64_t>()); };
    for (size_t number = 0; const Json& node : segment.at("nodes")) {
      const auto subject = [&] {
        return fmt::format("{:.80} \"{:.200}\"", node.at("op").get<std::string>(), node.value("name", ""));
      };
      const bool starved = !missing.empty() && std::any_of(node.at("in").begin(), node.at("in").end(), isMissing);
      // Without its operands, only its name can be checked.
      const bool translated = refusals.attempt(number++, subject, [&] {
        const auto& [translate, demands] = operatorOf(node);
        if (!starved) addNode(translate, demands, node);
      });
      if (refusals.isFull()) break;
      if (starved || !translated) {
        for (const Json& id : node.at("out")) missing.insert(id.get<int64_t>());
        missing.erase(-1);
      }
      requireFewNodes(graph_.size());
    }
    if (!refusals.empty()) return {};
    for (const Json& id : segment.at("outputs")) {
      const Value x = valueOf(id);
      graph_.addOutput(x.id, ir::axesBetween(0, x.rank()), tracked_ && isFloat(x.dtype()));
    }
    return std::move(graph_);
  }

 private:
  Value valueOf(const Json& id) const {
    const auto found = values_.find(id.get<int64_t>());
    if (found == values_.end()) fail(SOL_INVALID, "tensor {} is used before it is made", id.dump());
    return found->second;
  }

  // A symbol is a list that holds its number.
  Size sizeOf(const Json& given) const { return given.is_array() ? sizes_.symbol(given.at(0)) : given.get<int64_t>(); }

  void addInput(const Json& input) {
    const std::optional<DType> dtype = dtypeNamed(input.at("dtype").get<std::string>());
    require(dtype.has_value() && input.at("shape").size() <= ir::kMaxRank, "an input's dtype or rank is not supported");
    ir::Type type{dtype.value_or(DType::F32), {}};
    for (const Json& size : input.at("shape")) type.shape.push_back(sizeOf(size));
    const bool differentiable = input.value("differentiable", false);
    tracked_ = tracked_ || differentiable;
    Value x{&graph_,
            graph_.addInput(type, ir::axesBetween(0, type.rank()), input.value("parameter", false), differentiable)};
    if (input.contains("known")) {
      Elements elements;
      for (const Json& item : input.at("known")) {
        Element element =
            isFloat(type.dtype) ? Element{0, ir::Scalar::ofReal(type.dtype, realOf(item)).real} : Element{sizeOf(item)};
        if (!isFloat(type.dtype) && element.integer.isConstant())
          element.integer = ir::Scalar::ofInteger(type.dtype, element.integer.constant()).integer;
        elements.push_back(std::move(element));
      }
      folding_.declare(x, elements);
      if (elements.size() == 1 && !differentiable && elements[0].integer.isConstant())
        x = constant(graph_, type, {elements[0].integer.constant(), elements[0].real});
    }
    if (input.contains("id")) values_.insert_or_assign(input.at("id").get<int64_t>(), x);
  }

  Attribute attributeOf(const Json& given) const {
    if (given.is_object() && given.contains("id")) return valueOf(given.at("id"));
    const Json items = given.is_array() ? given : Json::array({given});
    if (std::all_of(items.begin(), items.end(), [](const Json& item) { return item.is_number_integer(); }))
      return items.get<std::vector<int64_t>>();
    if (items.front().is_string()) return items.get<std::vector<std::string>>();
    std::vector<double> reals;
    for (const Json& item : items) reals.push_back(realOf(item));
    return reals;
  }

  static const Operators::mapped_type& operatorOf(const Json& node) {
    const auto found = operators().find(node.at("op").get<std::string>());
    require(found != operators().end(), "SOL lacks this operator");
    return found->second;
  }

  void addNode(const Translate& usual, const Demands& demands, const Json& node) {
    const bool counting = node.value("counting", false);
    const Translate& translate = counting ? demands.count : usual;
    require(translate != nullptr, "it has nothing to count");
    Call call(graph_, sizes_, folding_);
    for (const Json& id : node.at("in")) call.operands.push_back(id == -1 ? Value{} : valueOf(id));
    const Json attributes = node.value("attributes", Json::object());
    for (const auto& [name, given] : attributes.items()) call.attributes.emplace(name, attributeOf(given));
    const Json& outputs = node.at("out");
    call.version = node.value("version", 0);
    call.results = outputs.size();
    call.tracked = tracked_;
    const ir::NodeId first = graph_.size();
    const Results results = translate(call);
    if (!counting) call.requireAllRead();
    sizes_.requireWithinLimit(first);
    const auto lead = std::ranges::find_if(call.operands, [](Value x) { return x.graph && isFloat(x.dtype()); });
    const DType single =
        call.narrows && lead != call.operands.end() && isHalf(lead->dtype()) ? lead->dtype() : DType::F32;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (outputs.at(i) == -1) continue;
      if (i >= results.size()) fail(SOL_UNSUPPORTED, "its output {} is not supported", i);
      const auto id = outputs.at(i).get<int64_t>();
      const Value x = results[i].dtype() == DType::F32 ? cast(results[i], single) : results[i];
      values_.insert_or_assign(id, keptApart(x, id));
    }
  }

  // Wraps an output in a node that no pass looks through, because a backward pass may stop at an output.
  Value keptApart(Value x, int64_t id) {
    const auto output = std::ranges::find(outputs_, id);
    if (!tracked_ || output == outputs_.end() || !isFloat(x.dtype()) || folding_.knows(x)) return x;
    return {&graph_, graph_.add({Op::CustomGradient, {x.id, x.id}, {output - outputs_.begin()}, x.node().type})};
  }

  Sizes& sizes_;
  ir::Graph graph_;
  Folding folding_;
  std::map<int64_t, Value> values_;
  std::vector<int64_t> outputs_;
  bool tracked_ = false;
};

std::string parse(std::string_view bytes) try {
  const Json segment = parseJson(bytes);
  if (segment.at("version") != kSegmentVersion) {
    fail(SOL_INVALID, "the segment has version {}, and this plugin reads {}", segment.at("version").dump(),
         kSegmentVersion);
  }
  Sizes sizes(segment.at("symbols").get<std::vector<int64_t>>());
  for (;;) {  // Each round but the last two eliminates a symbol.
    try {
      Refusals refusals;
      const ir::Graph graph = Translation(sizes).run(segment, refusals);
      if (!refusals.empty()) return refusedGraph(refusals);
      if (!sizes.renumber([](size_t, int) { return true; })) return toBytes(withChannelsFirst(graph));
    } catch (const Respecialized&) {
      continue;
    }
  }
} catch (const Json::exception& error) {
  fail(SOL_INVALID, "not a segment of a program: {}", error.what());
}

}  // namespace
}  // namespace sol::frontend

const SolFrameworkPlugin* sol_framework_plugin() {
  static const SolFrameworkPlugin table{
      {sizeof(SolFrameworkPlugin), SOL_ABI_VERSION, sol::frontend::kFramework, SOL_VERSION},
      sol::exported<sol::frontend::parse>};
  return &table;
}
