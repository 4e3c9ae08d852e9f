// The operators. Each has a row in one of the files of ir/ops, which says all that the passes know about it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "ir/core/shape.h"

namespace sol::ir {

// The comments give the (operands) and the [attributes]. Read those through ir/core/views.h.
// Elementwise operands all have the result's shape: broadcasting and conversion are nodes of their own.
// A "declared" shape is the node's own, which nothing else implies. An operator with several results yields a tuple,
// which only Result reads.
enum class Op : uint8_t {
  Input,     // [position]
  Constant,  // One value, at a declared shape.
  Iota,      // [axis]: each element's coordinate, at a declared shape.
  Extent,    // [size], as a scalar.

  Cast,
  Bitcast,  // To a dtype of the same width.
  Neg,
  Abs,
  Not,
  Floor,
  Sqrt,
  Exp,
  Log,
  Tanh,
  Erf,
  Erfc,
  Sin,
  Cos,
  Atan,
  Hash,  // Of u32: a one-to-one function in which each bit affects all others.
  Add,
  Sub,
  Mul,
  Div,  // Integers round towards zero, and a divisor of 0 gives 0.
  Rem,  // Exact, and with the sign of the numerator. An integer divisor of 0 gives 0.
  Max,  // Like Min, keeps NaN.
  Min,
  And,
  Or,
  Xor,
  ShiftLeft,   // Like ShiftRight, shifts out every bit if the count is negative or too large.
  ShiftRight,  // Keeps the sign.
  Equal,
  Less,
  LessEqual,
  Select,

  Reshape,    // To a declared shape.
  Permute,    // [axes...]: result dimension i is operand dimension axes[i].
  Slice,      // [starts..., steps...], with a declared shape. A step may be negative.
  Broadcast,  // Stretches dimensions of size 1 to a declared shape.

  Pad,     // (x, scalar) [elements before each dimension...], with a declared shape.
  Concat,  // [axis]
  Gather,  // (x, one i64 tensor of coordinates for each of its dimensions). Coordinates are clamped into range.
  Update,  // (x, part) [starts...]: x, with `part` in place of the slice that starts there.

  ReduceSum,  // [axes...], which remain with size 1.
  ReduceMax,
  ReduceMin,
  ReduceProduct,

  ScanSum,  // [axis]: each element combined with all before it.
  ScanMax,
  ScanMin,
  ScanProduct,
  Argsort,  // [axis]: a stable ascending argsort of integers. The declared shape may keep only the first few.
  // (integers, i64 ranks) [axis]: the elements of Argsort at those ranks, which are clamped into range. The ranks have
  // the integers' shape, except along the axis.
  ArgNth,

  // (x, updates, one i64 tensor of coordinates for each of x's dimensions, in the shape of the updates). The updates
  // apply in row-major order, and coordinates are clamped into range.
  ScatterSet,
  ScatterSum,
  ScatterMax,
  ScatterMin,
  ScatterProduct,

  Matmul,   // [..., m, k] x [..., k, n] with equal leading sizes, or [..., k] x [k, n].
  Conv,     // (x, weights) [strides..., dilations..., padding before..., groups], with a declared shape.
  PoolSum,  // [strides..., dilations..., padding before..., window...], with a declared shape.
  PoolMax,
  PoolPlace,  // As PoolMax: the argmax in the window (first maximum or last NaN) as i32, or -1 if there is none.
  // (x, the gradient of its convolution) [strides..., dilations..., padding before..., parts, groups]: the gradient of
  // the weights, in a declared shape. `parts` is 1, or else the batch size, to stack per-sample gradients.
  ConvGradient,

  Result,  // (tuple) [number]
  // (condition, arguments...): the outputs of the first region if the condition holds, and else those of the second.
  If,
  // (states..., sequences..., arguments...) [steps, the number of states, that of sequences, 1 to go backwards]: runs
  // the region on (states..., a row of each sequence..., arguments...). Its outputs are the next states, and then rows.
  // The results are the last states, and then those rows, each stacked in the order of the sequences.
  Scan,
  // (condition, states..., arguments...) [the number of states]: for as long as the condition holds, the region makes
  // the next (condition, states...) of (states..., arguments...). The results are the last states.
  While,

  Relu,
  Clamp,  // (x, low, high)
  Sigmoid,
  Silu,
  Gelu,
  GeluTanh,
  Trunc,
  Round,  // Halves go to the even neighbour.
  Expm1,
  Log1p,
  Pow,
  PowOfMagnitude,  // (x, y): x^y for an x that is not negative, and without Pow's special cases.
  Atan2,
  // (value, stand-in) [optional tag]: the value, with the gradient going to the stand-in. Tags keep equal ones apart.
  CustomGradient,
  Pack,       // The identity. Unless it is decomposed, it is materialized in row-major order.
  Softmax,    // [axis]
  Normalize,  // (x, scalar epsilon) [axes...]: zero mean and unit variance.
  // [axis]: the orthonormal Walsh-Hadamard transform, which is its own inverse. The length is a power of 2.
  Hadamard,
  // (query, key, value, scalar scale, bias, an optional factor for each weight, optional key bounds) [nothing, or an
  // AttentionKind]. AttentionView describes the operands.
  Attention,
  // As Attention, with two more results for each query: its highest score, and 1 / the softmax's sum. They are the two
  // parts of its log-sum-exp, kept apart because a mask of the lowest float would absorb the second.
  AttentionForward,
  // (Attention's six operands, the output gradient, AttentionForward's two statistics, the sum of the output times its
  // gradient for each query, optional key bounds) [as Attention's]: the gradients of query, key and value.
  AttentionBackward,
  // As Attention, for each part of AttentionView::kKeysOfPart keys by itself, and without dividing by the softmax's
  // sum. The results are [..., queries, parts, width or 1]: the weighted values, the highest score, and that sum.
  PartialAttention,
  // [axes...]: the sum of the squared distances from the mean, which a device can find in one pass over memory.
  ReduceSquares,

  MultiplyAdd,  // (a, b, c): a * b + c in float32, rounded once.
  Quantize,     // (x, scale, u8 zero point): x / scale, rounded to even, plus the zero point, and saturated.
  // (codes, scale, zero point) [nothing, or 4]: (codes - zero point) * scale. With the 4, codes and zero points fit
  // that many bits. It is never materialized unasked: each kernel that reads it has it as a prologue.
  Dequantize,
  Unpack,         // (i32 words) [axis]: the eight 4-bit codes in each word, as u8. nibbleShift() gives their order.
  IntegerMatmul,  // As Matmul, of u8 by i8. The sums are i32, and wrap rather than saturate.
  IntegerConv,    // (x, weights, fill): likewise as Conv. The padding reads as `fill`, one for all or for each sample.
  // A matmul by weights of 4 or 8 bits, in which each group of K has scales of its own. GroupedMatmulView describes it.
  GroupedMatmul,
  // (weights, statistics of the layer's inputs) [1 if the layer keeps more bits]: the weights. See docs/formats.md.
  Calibrated,

  // Calls of the framework's own kernels, in the order of SolFunction. sol/plan.h gives their operands and attributes.
  // Each yields a tuple, and computes in its operands' dtype.
  LibraryMatmul,
  LibraryConv,
  LibraryConvGradient,
  LibraryAttention,
  LibraryAttentionGradient,
};

enum class Family : uint8_t {
  Leaf,
  Elementwise,
  View,       // Only changes the coordinates of its operand's elements.
  Assembly,   // Takes each element from one of several places: pad, concat, gather and update.
  Reduction,  // Combines the elements along its axes.
  Serial,     // Walks along its axis in order.
  Scatter,
  Contraction,
  Control,
  Result,
  Library,  // It is a step of the plan, and no kernel computes it.
};

// The element types that an operator takes.
enum class Domain : uint8_t { Any, Number, Float, Integer, Bits };

// What a precision mode does to an operator, unless the user's settings say otherwise.
enum class PrecisionClass : uint8_t {
  Exempt,  // It does no floating-point arithmetic, and is in none of the settings' lists.
  Always,  // Its operands are rounded to 16 bits, and its result may be kept so.
  Follow,  // Its result may be kept at 16 bits if its operands are.
  Never,   // It keeps float32.
};

// Where the layout of an operator's result comes from.
enum class LayoutRule : uint8_t {
  Operands,  // From an operand. One whose layout comes from a contraction wins over one from an input.
  RowMajor,
  Device,  // The device's choice between channels-first and channels-last.
};

class Graph;
class Signature;
struct Node;
struct Pullback;
struct Value;

struct OpInfo {
  Op op;
  std::string_view name;  // In the text form and in stored graphs.
  Family family;
  int operands;  // -1 for one or more.
  Domain domain;
  PrecisionClass precision;
  // The result's type. Fails if the operands or the attributes do not fit.
  Type (*infer)(const Signature& signature);
  // The vector-Jacobian product: this node's term of one floating-point operand's gradient. Null if there is no rule.
  Value (*gradient)(const Pullback& pullback, size_t operand) = nullptr;
  // A composite's definition in other operators. Null for a primitive.
  Value (*decompose)(const Node& node, const std::vector<Value>& operands) = nullptr;
  // A contraction's arithmetic for each element of the result, with a multiply-add counting as two.
  Size (*cost)(const Graph& graph, const Node& node) = nullptr;
  LayoutRule layout = LayoutRule::Operands;
  // For LayoutRule::Device: the result's channels-last or channels-first layout.
  Axes (*channelLayout)(const Graph& graph, const Node& node, bool channelsLast) = nullptr;
  // The elementwise operator that a reduction, a scan, a scatter or a pool repeats.
  Op combiner = Op::Add;
  // Whether it only moves or converts elements, and so takes 16-bit floats as they are.
  bool takesHalves = false;

  // For an operator with several results, these two stand in for `infer` and `decompose`.
  std::vector<Type> (*inferTuple)(const Signature& signature) = nullptr;
  std::vector<Value> (*decomposeTuple)(const Node& node, const std::vector<Value>& operands) = nullptr;

  bool isComposite() const { return decompose != nullptr || decomposeTuple != nullptr; }
};

// All rows, in the order of the enumerators. ir/ops/table.cpp defines it.
std::span<const OpInfo> operators();

inline const OpInfo& infoOf(Op op) { return operators()[static_cast<size_t>(op)]; }
inline Op combinerOf(Op op) { return infoOf(op).combiner; }
inline bool isMatmul(Op op) { return op == Op::Matmul || op == Op::IntegerMatmul; }
inline bool isConvolution(Op op) { return op == Op::Conv || op == Op::IntegerConv; }
inline bool isComparison(Op op) { return op == Op::Equal || op == Op::Less || op == Op::LessEqual; }

inline std::optional<Op> opNamed(std::string_view name) {
  for (const OpInfo& info : operators()) {
    if (info.name == name) return info.op;
  }
  return std::nullopt;
}

}  // namespace sol::ir
