#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace sol::ir {

// Elementwise operands all have the result's shape: broadcasting and conversion are nodes of their own.
// A "declared" shape is the node's own, which nothing else implies.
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
  Scramble,  // Of u32: a one-to-one function in which each bit affects all others.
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

  ReduceSum,  // [axes...], which remain with size 1.
  ReduceMax,
  ReduceMin,
  ReduceProduct,

  ScanSum,  // [axis]: each element combined with all before it.
  ScanMax,
  ScanMin,
  ScanProduct,
  Argsort,  // [axis]: where the smallest integers lie, in stable rising order. The declared shape says how many.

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
  PoolPlace,  // As PoolMax: the number of the tap with the first maximum or the last NaN, as i32. -1 if there is none.
  // (x, the cotangent of its convolution) [strides..., dilations..., padding before..., parts, groups]: the gradient of
  // the weights, in a declared shape. `parts` is 1, or else the batch size, to stack a gradient for each of its
  // members.
  ConvGradient,

  Branch,  // (condition, arguments...): the output of the first region if it holds, else of the second.
  // (first state, sequence, arguments...): the state after each row of the sequence, stacked. The region makes the
  // next state of (state, row, arguments...).
  Recur,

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
  Atan2,
  // (value, stand-in) [optional tag]: the value, with the gradient going to the stand-in. Tags keep equal ones apart.
  Surrogate,
  Pack,       // The operand. Unless it is decomposed, it is stored, in row-major order.
  Softmax,    // [axis]
  Normalize,  // (x, scalar epsilon) [axes...]: zero mean and unit variance.
  // (query, key, value, scalar scale, bias, an optional factor for each weight) [nothing, or an AttentionKind, which
  // library/layers.h describes]
  Attention,
  // (Attention's six operands, its cotangent) [as Attention's]: the gradients of query, key and value, stacked. They
  // are equally wide, and padded with zeros to be equally long.
  AttentionGradient,
};

enum class Family : uint8_t {
  Leaf,
  Elementwise,
  View,       // Renames elements.
  Assembly,   // Chooses each element from several places.
  Reduction,  // Works along its axes.
  Serial,     // Walks along its axis in order.
  Scatter,
  Contraction,
  Control,
};

// The element types that an operator takes. Only those that move or convert elements take 16-bit floats.
enum class Domain : uint8_t { Any, Number, Float, Integer, Bits };

struct OpInfo {
  Op op;
  std::string_view name;
  Family family;
  int operands;  // -1 for one or more.
  Domain domain;
  bool composite = false;  // Defined in composites.cpp.
};

const OpInfo& infoOf(Op op);
std::optional<Op> opNamed(std::string_view name);

inline bool isComparison(Op op) { return op == Op::Equal || op == Op::Less || op == Op::LessEqual; }

// The elementwise operator that a reduction, a scan, a scatter or a pool repeats.
Op combinerOf(Op op);

}  // namespace sol::ir
