// Reads one segment of a program, which docs/formats.md describes, into a graph.
#include <algorithm>

#include "ir/core/verifier.h"
#include "ir/wire/serialize.h"
#include "plugins/frameworks/common/calibration.h"
#include "plugins/frameworks/common/channels_first.h"
#include "plugins/frameworks/common/segment/scope.h"
#include "sdk/export.h"

namespace sol::frontend {
namespace {

constexpr int kSegmentVersion = 1;

bool hasGradients(const Json& segment) {
  const Json& inputs = segment.at("inputs");
  return std::any_of(inputs.begin(), inputs.end(), [](const Json& x) { return x.value("differentiable", false); });
}

// Whether the node or one of its blocks reads any of these tensors.
bool readsAny(const Json& node, const std::set<int64_t>& ids) {
  const auto anyOf = [](const Json& list, const auto& holds) { return std::any_of(list.begin(), list.end(), holds); };
  const auto isListed = [&](const Json& id) { return ids.contains(id.get<int64_t>()); };
  const auto blockReads = [&](const Json& block) {
    return anyOf(block.at("out"), isListed) ||
           anyOf(block.at("nodes"), [&](const Json& inner) { return readsAny(inner, ids); });
  };
  return anyOf(node.at("in"), isListed) || (node.contains("blocks") && anyOf(node.at("blocks"), blockReads));
}

class Translation {
 public:
  Translation(Sizes& sizes, const Json& segment)
      : segment_(segment),
        outputs_(segment.at("outputs").get<std::vector<int64_t>>()),
        scope_(sizes, hasGradients(segment)) {}

  // Empty if there are refusals.
  ir::Graph run(Refusals& refusals) {
    requireFewNodes(segment_.at("inputs").size() + segment_.at("nodes").size());
    for (const Json& input : segment_.at("inputs")) addInput(input);
    scope_.sizes.requireWithinLimit(0);
    std::set<int64_t> missing;  // The tensors that depend on a refused node.
    for (size_t number = 0; const Json& node : segment_.at("nodes")) {
      const auto subject = [&] {
        return fmt::format("{:.80} \"{:.200}\"", node.at("op").get<std::string>(), node.value("name", ""));
      };
      const bool starved = !missing.empty() && readsAny(node, missing);
      // Without its operands, only its name can be checked.
      const bool translated = refusals.attempt(number++, subject, [&] {
        Scope::requireKnown(node);
        if (starved) return;
        scope_.translate(node);
        for (const Json& id : node.at("out")) keepApart(id);
      });
      if (refusals.isFull()) break;
      if (starved || !translated) {
        for (const Json& id : node.at("out")) missing.insert(id.get<int64_t>());
        missing.erase(-1);
      }
      requireFewNodes(scope_.graph.size());
    }
    if (!refusals.empty()) return {};
    for (const int64_t id : outputs_) {
      const Value x = tensorIn(scope_.item(id));
      scope_.graph.addOutput(x.id, ir::axesBetween(0, x.rank()), scope_.tracked && isFloat(x.dtype()));
    }
    return std::move(scope_.graph);
  }

 private:
  // A symbol is a list that holds its number.
  Size sizeOf(const Json& given) const {
    return given.is_array() ? scope_.sizes.symbol(given.at(0)) : given.get<int64_t>();
  }

  // A float that varies is a whole number.
  Element elementOf(const Json& given, DType dtype) {
    if (isFloat(dtype) && !given.is_array()) return {0, ir::Scalar::ofReal(dtype, realOf(given)).real};
    const Size size = scope_.sizes.inPeriods(sizeOf(given));
    if (!size.isConstant()) return {size, 0, isFloat(dtype) ? 1 : 0};
    const ir::Scalar number = ir::Scalar::ofInteger(dtype, size.constant());
    return {number.integer, number.real};
  }

  void addInput(const Json& input) {
    const std::optional<DType> dtype = dtypeNamed(input.at("dtype").get<std::string>());
    require(dtype.has_value() && input.at("shape").size() <= ir::kMaxRank, "an input's dtype or rank is not supported");
    ir::Type type{dtype.value_or(DType::F32), {}};
    for (const Json& size : input.at("shape")) type.shape.push_back(sizeOf(size));
    const bool differentiable = input.value("differentiable", false);
    Value x{&scope_.graph, scope_.graph.addInput(type, ir::axesBetween(0, type.rank()), input.value("parameter", false),
                                                 differentiable)};
    for (int axis = 0; axis < type.rank(); ++axis) x = slice(x, axis, 0, scope_.sizes.inPeriods(type.shape[axis]));
    if (input.contains("known")) {
      Elements elements;
      for (const Json& item : input.at("known")) elements.push_back(elementOf(item, type.dtype));
      scope_.folding.declare(x, elements);
      if (elements.size() == 1 && !differentiable && elements[0].integer.isConstant())
        x = constant(scope_.graph, type, {elements[0].integer.constant(), elements[0].real});
    }
    if (input.contains("id")) scope_.define(input.at("id"), x);
  }

  // Wraps an output in a node that no pass looks through, because a backward pass may stop at an output.
  void keepApart(const Json& id) {
    const auto output = std::ranges::find(outputs_, id.get<int64_t>());
    if (!scope_.tracked || output == outputs_.end()) return;
    const Value x = tensorIn(scope_.item(id));
    if (!isFloat(x.dtype()) || scope_.folding.knows(x)) return;
    const ir::Node apart{Op::CustomGradient, {x.id, x.id}, {output - outputs_.begin()}, x.node().type};
    scope_.define(id, Value{x.graph, x.graph->add(apart)});
  }

  const Json& segment_;
  const std::vector<int64_t> outputs_;
  Scope scope_;
};

std::string parse(std::string_view bytes) try {
  const Json segment = parseJson(bytes);
  if (segment.at("version") != kSegmentVersion) {
    fail(SOL_INVALID, "the segment has version {}, and this plugin reads {}", segment.at("version").dump(),
         kSegmentVersion);
  }
  Sizes sizes(segment.at("symbols").get<std::vector<int64_t>>());
  sizes.findsPeriods = true;
  for (;;) {  // Each round but the last two eliminates a symbol, or lengthens a period.
    try {
      Refusals refusals;
      const ir::Graph graph = Translation(sizes, segment).run(refusals);
      if (!refusals.empty()) return refusedGraph(refusals);
      if (!sizes.renumber([](size_t, int) { return true; }))
        return toBytes(withCalibration(withChannelsFirst(graph), segment));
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
