// Typed views of nodes, which give their attributes and operands names. A view must not outlive its node.
#pragma once

#include "ir/core/graph.h"

namespace sol::ir {

// An input node's position among the graph's inputs.
inline int positionOf(const Node& input) { return static_cast<int>(input.attributes.front().constant()); }

// The axis of an iota, a concatenation, a cumulative reduction or an argsort.
inline int axisOf(const Node& node) { return static_cast<int>(node.attributes.front().constant()); }

// The axes of a permutation, a reduction, a softmax or a normalization.
inline Axes axesOf(const Node& node) { return axesOf(node.attributes); }

struct ExtentView {
  const Node& node;

  const Size& size() const { return node.attributes.front(); }
};

struct SliceView {
  const Node& node;

  const Size& start(size_t axis) const { return node.attributes[axis]; }
  int64_t step(size_t axis) const { return node.attributes[node.attributes.size() / 2 + axis].constant(); }
};

struct PadView {
  const Node& node;

  const Size& before(size_t axis) const { return node.attributes[axis]; }
};

// Of a convolution or its gradient.
struct ConvView {
  const Node& node;

  const Size& groups() const { return node.attributes.back(); }
  // Only for a gradient: 1, or the batch size if it makes per-sample gradients.
  const Size& parts() const { return node.attributes[node.attributes.size() - 2]; }
};

// The geometry of a convolution, its gradient or a pool, for the dimensions after batch and channel.
struct Window {
  Shape extents;
  Shape strides;
  Shape dilations;
  Shape padding;

  // The input coordinate that a tap of an output position reads. It may lie outside the input.
  Size source(size_t axis, const Size& position, const Size& tap) const {
    return position * strides[axis] + tap * dilations[axis] - padding[axis];
  }
};

inline Window windowOf(const Graph& graph, const Node& node) {
  const int rank = node.type.rank() - 2;
  const auto part = [&](int i) { return pick(node.attributes, axesBetween(i * rank, (i + 1) * rank)); };
  const Shape& weights = node.op == Op::Conv ? graph[node.operands[1]].type.shape : node.type.shape;
  const bool weighted = node.op == Op::Conv || node.op == Op::ConvGradient;
  const Shape extents = weighted ? pick(weights, axesBetween(2, rank + 2)) : part(3);
  return {extents, part(0), part(1), part(2)};
}

// The window's strides, dilations and padding, and then `last`.
inline Shape attributesOf(const Window& window, const Shape& last) {
  Shape attributes;
  for (const Shape& part : {window.strides, window.dilations, window.padding, last}) {
    attributes.insert(attributes.end(), part.begin(), part.end());
  }
  return attributes;
}

enum class AttentionKind : uint8_t {
  Plain,    // A query whose scores are all -inf yields zeros.
  Softmax,  // Such a query yields NaN, as it does in a softmax.
  // As Plain, but query i sees only the keys up to i, whatever the others' scores are. A kernel need not read the
  // values that a query does not see.
  Causal,
};

inline Shape attributesOf(AttentionKind kind) {
  return kind == AttentionKind::Plain ? Shape() : Shape{static_cast<int>(kind)};
}

// Of attention or its gradient.
struct AttentionView {
  // The positions of the operands.
  enum Operand : uint8_t { kQuery, kKey, kValue, kScale, kBias, kFactors, kOutputGradient };

  const Node& node;

  bool hasFactors() const { return node.operands.size() > kFactors; }
  AttentionKind kind() const {
    return node.attributes.empty() ? AttentionKind::Plain : static_cast<AttentionKind>(node.attributes[0].constant());
  }
};

inline bool isAttention(const Node& node) { return node.op == Op::Attention || node.op == Op::AttentionGradient; }

}  // namespace sol::ir
