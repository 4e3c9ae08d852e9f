#include "plugins/frameworks/common/translation.h"

namespace sol::frontend {
namespace {

// An index is followed back through at most this many operators.
constexpr int kFarthestOrigin = 8;

bool isInRange(Value index, const Size& size, int steps) {
  const ir::Node& node = index.node();
  const auto holdsFor = [&](size_t operand) {
    return steps < kFarthestOrigin && isInRange({index.graph, node.operands[operand]}, size, steps + 1);
  };
  if (node.family() == ir::Family::View) return holdsFor(0);
  switch (node.op) {
    case Op::Constant:
      return node.value.integer >= 0 && node.value.integer < kMaxElements && provablyLess(node.value.integer, size);
    case Op::Iota: return provablyNonNegative(size - node.type.shape[axisOf(node)]);
    case Op::Argsort:
    case Op::ArgNth: return provablyNonNegative(size - (*index.graph)[node.operands[0]].type.shape[axisOf(node)]);
    case Op::ScatterSet: return holdsFor(0) && holdsFor(1);
    default: return false;
  }
}

}  // namespace

bool isInRange(Value index, const Size& size) { return isInRange(index, size, 0); }

}  // namespace sol::frontend
