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

// Which of its tuple's results a Result node is.
inline int numberOf(const Node& result) { return static_cast<int>(result.attributes.front().constant()); }

struct ExtentView {
  const Node& node;

  const Size& size() const { return node.attributes.front(); }
};

struct SliceView {
  const Node& node;

  const Size& start(size_t axis) const { return node.attributes[axis]; }
  int64_t step(size_t axis) const { return node.attributes[node.attributes.size() / 2 + axis].constant(); }
};

struct UpdateView {
  const Node& node;

  NodeId base() const { return node.operands[0]; }
  NodeId part() const { return node.operands[1]; }
  const Shape& starts() const { return node.attributes; }
};

struct ScanView {
  const Node& node;

  const Graph& body() const { return *node.regions.front(); }
  const Size& steps() const { return node.attributes[0]; }
  int states() const { return static_cast<int>(node.attributes[1].constant()); }
  int sequences() const { return static_cast<int>(node.attributes[2].constant()); }
  bool reverses() const { return node.attributes[3] != 0; }
  // The position of the first argument, among the operands and among the body's inputs.
  int firstArgument() const { return states() + sequences(); }
};

struct WhileView {
  const Node& node;

  const Graph& body() const { return *node.regions.front(); }
  int states() const { return static_cast<int>(node.attributes[0].constant()); }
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
  const Shape& weights = isConvolution(node.op) ? graph[node.operands[1]].type.shape : node.type.shape;
  const bool weighted = isConvolution(node.op) || node.op == Op::ConvGradient;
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

// Where in its word a 4-bit code lies, in bits. The low halves of the bytes have the first four, so that one mask makes
// four consecutive bytes of them.
inline constexpr int kNibblesInWord = 8;
inline Size nibbleShift(const Size& place) { return place % 4 * 8 + place / 4 * 4; }

// Of a Dequantize whose scale is 1 and whose zero point is 0.
inline bool onlyConverts(const Graph& graph, const Node& node) {
  const auto is = [&](size_t operand, Scalar value) {
    return graph[node.operands[operand]].op == Op::Constant && graph[node.operands[operand]].value == value;
  };
  return node.op == Op::Dequantize && is(1, {0, 1}) && is(2, {});
}

// result[m][n] = the sum over the groups g of K, and over each k in g, of
//
//   codes[m][k] * scales[m][g] * ((weights[k][n] - middle) * weightScales[g][n] + offsets[g][n])
//
// The weights lie in blocks of N, which is declared, and so do their scales and offsets.
//
// A last operand of i64[batch] may choose a matrix for each of a batch of inputs, as a mixture of experts does. The
// matrices' blocks then follow each other, and a choice is clamped into range.
struct GroupedMatmulView {
  enum Operand : uint8_t {
    kCodes,         // i8[..., K]
    kScales,        // f32[..., groups]
    kCorrections,   // i32[..., groups]: -middle times the sum of the group's codes.
    kWords,         // Nibbles as i32[blocks, K / 8, kBlock], for Unpack. Bytes as u8[blocks, K / 4, kBlock, 4].
    kWeightScales,  // f32[blocks, groups, kBlock]
    kOffsets,       // As the weights' scales. It may be left out.
  };
  static constexpr int kBlock = 16;
  static constexpr int kMiddle = 8;  // Of nibbles.
  static constexpr int kMiddleOfBytes = 128;
  static constexpr int kGroupUnit = 32;  // Each group is a multiple of it.

  const Graph& graph;
  const Node& node;

  bool hasBytes() const { return graph[node.operands[kWords]].type.dtype == DType::U8; }
  int middle() const { return hasBytes() ? kMiddleOfBytes : kMiddle; }
  bool hasChoices() const { return graph[node.operands.back()].type.dtype == DType::I64; }
  bool hasOffsets() const { return node.operands.size() - (hasChoices() ? 1 : 0) > kOffsets; }
};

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

// Of any of the attention operators.
//
// The key bounds are two i32 operands after all others, with one element for each query: its first key, and the key
// after its last. Its bias is -inf outside them, so a kernel may skip those keys.
struct AttentionView {
  // The positions of the operands. Only AttentionBackward has the last four.
  enum Operand : uint8_t { kQuery, kKey, kValue, kScale, kBias, kFactors, kOutputGradient, kPeak, kNorm, kDelta };
  static constexpr int64_t kKeysOfPart = 256;

  const Node& node;

  // How many operands come before the key bounds, if there are any.
  size_t unbounded() const { return node.op == Op::AttentionBackward ? kDelta + 1 : kFactors + 1; }
  bool hasFactors() const { return node.operands.size() > kFactors; }
  bool hasBounds() const { return node.operands.size() > unbounded(); }
  NodeId firstKeys() const { return node.operands[unbounded()]; }
  NodeId endKeys() const { return node.operands[unbounded() + 1]; }
  AttentionKind kind() const {
    return node.attributes.empty() ? AttentionKind::Plain : static_cast<AttentionKind>(node.attributes[0].constant());
  }
};

inline bool isAttention(const Node& node) {
  return node.op == Op::Attention || node.op == Op::AttentionForward || node.op == Op::AttentionBackward ||
         node.op == Op::PartialAttention;
}

// Whether a gather takes whole matrices from a stack, as when a matmul chooses among the weights of several experts.
inline bool picksWholeMatrices(const Graph& graph, const Node& node) {
  if (node.op != Op::Gather || node.type.rank() != 3 || node.operands.size() != 4) return false;
  const Node& choice = graph[node.operands[1]];
  const auto staysInPlace = [&](int axis) {
    const Node& coordinate = graph[node.operands[axis + 1]];
    const bool isConstantAlong = choice.op == Op::Broadcast && graph[choice.operands[0]].type.shape[axis] == 1;
    return coordinate.op == Op::Iota && axisOf(coordinate) == axis && isConstantAlong;
  };
  return staysInPlace(1) && staysInPlace(2);
}

}  // namespace sol::ir
