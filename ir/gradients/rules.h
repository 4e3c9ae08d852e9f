// The gradient of each operator. At kinks and ties, the rules choose as the frameworks do.
#pragma once

#include "ir/value.h"

namespace sol::ir {

// One node of the forward pass, with the cotangent of its result. Cotangents of 16-bit floats are float32.
struct Pullback {
  Node node;  // Its operands are numbered as in the graph that `in` lies in.
  std::vector<Value> in;
  Value result;
  Value cotangent;
};

// False for the few operators that have no rule.
bool hasGradient(Op op);

// What one floating-point operand's cotangent gains.
Value gradientOf(const Pullback& p, size_t operand);

// gradientOf(), for each kind of operator.
Value elementwiseGradient(const Pullback& p, size_t operand);
Value arrayGradient(const Pullback& p, size_t operand);
Value layerGradient(const Pullback& p, size_t operand);

// Op::Normalize in the steps that its gradient uses again.
Value normalizeInSteps(Value x, Value epsilon, const Axes& axes);

// Sums over those of `axes` whose size is not 1, so that equal sums are one node.
Value sumOver(Value x, Axes axes);

inline Value zerosLike(Value x) { return constant(*x.graph, {widened(x.dtype()), x.shape()}, {}); }

// Which of a graph's nodes vary with its differentiable inputs. It keeps up as the graph grows.
class Activity {
 public:
  explicit Activity(const Graph& graph) : graph_(graph) {}

  bool of(NodeId id);
  // Whether a gradient goes from the node to that operand.
  bool flows(const Node& node, size_t operand);

 private:
  const Graph& graph_;
  std::vector<bool> active_;
};

}  // namespace sol::ir
