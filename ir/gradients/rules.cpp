#include "ir/gradients/rules.h"
#include <algorithm>

#include "sdk/error.h"

namespace sol::ir {

bool hasGradient(Op op) {
  constexpr std::array kWithout{Op::ScanMax,      Op::ScanMin, Op::ScanProduct,      Op::ScatterProduct,
                                Op::ConvGradient, Op::Recur,   Op::AttentionGradient};
  return std::ranges::find(kWithout, op) == kWithout.end();
}

Value gradientOf(const Pullback& p, size_t operand) {
  const Op op = p.node.op;
  if (!hasGradient(op)) fail(SOL_UNSUPPORTED, "{}: SOL lacks its gradient", infoOf(op).name);
  if (p.node.family() == Family::Elementwise) return elementwiseGradient(p, operand);
  const bool layer = p.node.family() == Family::Contraction || infoOf(op).composite;
  return layer ? layerGradient(p, operand) : arrayGradient(p, operand);
}

Value sumOver(Value x, Axes axes) {
  std::erase_if(axes, [&](int axis) { return x.shape()[axis] == 1; });
  return axes.empty() ? x : reduce(Op::ReduceSum, x, axes);
}

bool Activity::of(NodeId id) {
  while (std::ssize(active_) <= id) {
    const Node& node = graph_[static_cast<NodeId>(active_.size())];
    bool active = node.op == Op::Input && isFloat(node.type.dtype) &&
                  graph_.inputs()[node.attributes[0].constant()].differentiable;
    for (size_t i = 0; i < node.operands.size(); ++i) active = active || flows(node, i);
    active_.push_back(active);
  }
  return active_[id];
}

bool Activity::flows(const Node& node, size_t operand) {
  const bool blocks = !isFloat(node.type.dtype) || node.op == Op::Bitcast || (node.op == Op::Surrogate && operand == 0);
  return !blocks && of(node.operands[operand]);
}

}  // namespace sol::ir
