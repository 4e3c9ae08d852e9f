// The operators that run regions, and the one that reads a tuple. Their gradients are whole regions, so those are in
// ir/passes/gradients and not in these rows.
#include "ir/ops/rows.h"

namespace sol::ir {
namespace {

using Types = std::vector<Type>;

Types typesFrom(const Signature& s, int first) {
  return mapped(axesBetween(first, s.operands()), [&](int operand) { return s.type(operand); });
}

Types outputsOf(const Signature& s, const Graph& region, const Types& arguments) {
  const auto typeOf = [&](const Port& port) { return region[port.node].type; };
  s.require(region.inputs().size() == arguments.size(), "a region takes another number of arguments");
  s.require(mapped(region.inputs(), typeOf) == arguments, "a region takes another type");
  return mapped(region.outputs(), typeOf);
}

bool startsWith(const Types& all, const Types& others, size_t count) {
  return all.size() >= count && std::equal(all.begin(), all.begin() + count, others.begin());
}

// The attribute, which must count some of the operands.
int countOf(const Signature& s, size_t attribute, int most) {
  const Size& count = s.node.attributes[attribute];
  s.require(count.isConstant() && count.constant() >= 0 && count.constant() <= most, "wrong attributes");
  return static_cast<int>(count.constant());
}

Types inferIf(const Signature& s) {
  s.require(s.node.regions.size() == 2, "wrong number of regions");
  s.requireAttributes(0);
  s.require(s.type(0) == Type{DType::Bool, {}}, "the condition must be bool[]");
  Types results = outputsOf(s, *s.node.regions[0], typesFrom(s, 1));
  s.require(results == outputsOf(s, *s.node.regions[1], typesFrom(s, 1)), "the regions yield different types");
  return results;
}

Types inferScan(const Signature& s) {
  s.require(s.node.regions.size() == 1, "wrong number of regions");
  s.requireAttributes(4);
  const ScanView scan{s.node};
  const int states = countOf(s, 1, s.operands());
  const int sequences = countOf(s, 2, s.operands() - states);
  countOf(s, 3, 1);
  s.require(!provablyLess(scan.steps(), 0), "the number of steps is negative");
  Types arguments = typesFrom(s, 0);
  for (Type& row : std::span(arguments).subspan(states, sequences)) {
    s.require(row.rank() > 0 && row.shape.front() == scan.steps(), "a sequence needs a row for each step");
    row.shape.erase(row.shape.begin());
  }
  Types results = outputsOf(s, scan.body(), arguments);
  s.require(startsWith(results, arguments, states), "the region yields another type than a state's");
  for (Type& stacked : std::span(results).subspan(states)) stacked.shape.insert(stacked.shape.begin(), scan.steps());
  return results;
}

Types inferWhile(const Signature& s) {
  s.require(s.node.regions.size() == 1, "wrong number of regions");
  s.requireAttributes(1);
  s.require(s.type(0) == Type{DType::Bool, {}}, "the condition must be bool[]");
  const size_t carried = countOf(s, 0, s.operands() - 1) + 1;
  const Types outputs = outputsOf(s, WhileView{s.node}.body(), typesFrom(s, 1));
  s.require(outputs.size() == carried && startsWith(outputs, typesFrom(s, 0), carried),
            "the region yields other types than the condition's and the states'");
  return {outputs.begin() + 1, outputs.end()};
}

Type inferResult(const Signature& s) {
  s.requireAttributes(1);
  const Types results = inferResults(s.graph, s.graph[s.node.operands.front()]);
  return results[countOf(s, 0, static_cast<int>(results.size()) - 1)];
}

constexpr OpInfo control(Op op, std::string_view name, decltype(OpInfo::inferTuple) infer) {
  OpInfo row = moving(op, name, Family::Control, -1, nullptr, nullptr, LayoutRule::RowMajor);
  row.inferTuple = infer;
  return row;
}

constexpr std::array kRows{
    moving(Op::Result, "result", Family::Result, 1, inferResult, nullptr),
    control(Op::If, "if", inferIf),
    control(Op::Scan, "scan", inferScan),
    control(Op::While, "while", inferWhile),
};

}  // namespace

std::span<const OpInfo> controlRows() { return kRows; }

}  // namespace sol::ir
