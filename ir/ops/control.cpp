// The operators that run regions.
#include "ir/ops/rows.h"

namespace sol::ir {
namespace {

std::vector<Type> typesFrom(const Signature& s, int first) {
  return mapped(axesBetween(first, s.operands()), [&](int operand) { return s.type(operand); });
}

Type resultOf(const Signature& s, const Graph& region, const std::vector<Type>& arguments) {
  s.require(region.outputs().size() == 1 && region.checks().empty() && region.assumptions().empty(),
            "a region has one output, and no check or assumption");
  s.require(region.inputs().size() == arguments.size(), "a region takes another number of arguments");
  for (size_t i = 0; i < arguments.size(); ++i) {
    s.require(region[region.inputs()[i].node].type == arguments[i], "a region takes another type");
  }
  return region[region.outputs().front().node].type;
}

Type inferBranch(const Signature& s) {
  s.require(s.node.regions.size() == 2, "wrong number of regions");
  s.require(s.type(0) == Type{DType::Bool, {}}, "the condition must be bool[]");
  Type result = resultOf(s, *s.node.regions[0], typesFrom(s, 1));
  s.require(result == resultOf(s, *s.node.regions[1], typesFrom(s, 1)), "the regions yield different types");
  return result;
}

Type inferScan(const Signature& s) {
  s.require(s.node.regions.size() == 1, "wrong number of regions");
  s.require(s.operands() > 1 && s.type(1).rank() > 0, "needs a state and a sequence");
  std::vector<Type> arguments = typesFrom(s, 0);
  arguments[1].shape.erase(arguments[1].shape.begin());
  Type result = resultOf(s, *s.node.regions[0], arguments);
  s.require(result == s.type(0), "the region yields another type than the state's");
  result.shape.insert(result.shape.begin(), s.shape(1)[0]);
  return result;
}

constexpr std::array kRows{
    moving(Op::Branch, "branch", Family::Control, -1, inferBranch, nullptr),
    moving(Op::Scan, "recur", Family::Control, -1, inferScan, nullptr, LayoutRule::RowMajor),
};

}  // namespace

std::span<const OpInfo> controlRows() { return kRows; }

}  // namespace sol::ir
