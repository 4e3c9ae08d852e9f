// What the files that define the rows of the operator table share. At kinks and ties, gradients match the frameworks'.
#pragma once

#include "ir/core/value.h"
#include "ir/core/verifier.h"

namespace sol::ir {

using enum Domain;
using enum PrecisionClass;

// One node of the forward pass, with the gradient of its result. The gradient of a 16-bit float is float32.
struct Pullback {
  Node node;  // Its operands are numbered as in the graph that `in` lies in.
  std::vector<Value> in;
  Value result;
  Value gradient;     // Of a tuple, that of its first result.
  bool simt = false;  // As in DeviceTraits.
};

std::span<const OpInfo> elementwiseRows();
std::span<const OpInfo> compositeFunctionRows();
std::span<const OpInfo> arrayRows();
std::span<const OpInfo> reductionRows();
std::span<const OpInfo> contractionRows();
std::span<const OpInfo> attentionRows();
std::span<const OpInfo> controlRows();
std::span<const OpInfo> libraryRows();
std::span<const OpInfo> quantizationRows();

// The row of an operator that only moves or converts elements.
constexpr OpInfo moving(Op op, std::string_view name, Family family, int operands, decltype(OpInfo::infer) infer,
                        decltype(OpInfo::gradient) gradient, LayoutRule layout = LayoutRule::Operands) {
  OpInfo row{op, name, family, operands, Any, Exempt, infer, gradient};
  row.layout = layout;
  row.takesHalves = true;
  return row;
}

// All operands have the result's type.
Type inferElementwise(const Signature& s);

// Sums over those of `axes` whose size is not 1, so that equal sums are one node.
inline Value sumOver(Value x, Axes axes) {
  std::erase_if(axes, [&](int axis) { return x.shape()[axis] == 1; });
  return axes.empty() ? x : reduce(Op::ReduceSum, x, axes);
}

inline Value zerosLike(Value x) { return constant(*x.graph, {widened(x.dtype()), x.shape()}, {}); }

// The gradient of a step function, such as floor.
inline Value ofStep(const Pullback& p, size_t /*operand*/) { return zerosLike(p.in[0]); }

// Whether both are matrices, or equal stacks of matrices.
inline bool sameLeadingSizes(const Type& a, const Type& b) {
  return a.rank() >= 2 && a.rank() == b.rank() && std::equal(a.shape.begin(), a.shape.end() - 2, b.shape.begin());
}

}  // namespace sol::ir
