#include "ir/op.h"

#include <array>

namespace sol::ir {
namespace {

using enum Family;
using enum Domain;

constexpr auto kOps = std::to_array<OpInfo>({
    {Op::Input, "input", Leaf, 0, Any},
    {Op::Constant, "constant", Leaf, 0, Any},
    {Op::Iota, "iota", Leaf, 0, Any},
    {Op::Extent, "extent", Leaf, 0, Any},
    {Op::Cast, "cast", Elementwise, 1, Any},
    {Op::Bitcast, "bitcast", Elementwise, 1, Number},
    {Op::Neg, "neg", Elementwise, 1, Number},
    {Op::Abs, "abs", Elementwise, 1, Number},
    {Op::Not, "not", Elementwise, 1, Bits},
    {Op::Floor, "floor", Elementwise, 1, Float},
    {Op::Sqrt, "sqrt", Elementwise, 1, Float},
    {Op::Exp, "exp", Elementwise, 1, Float},
    {Op::Log, "log", Elementwise, 1, Float},
    {Op::Tanh, "tanh", Elementwise, 1, Float},
    {Op::Erf, "erf", Elementwise, 1, Float},
    {Op::Erfc, "erfc", Elementwise, 1, Float},
    {Op::Sin, "sin", Elementwise, 1, Float},
    {Op::Cos, "cos", Elementwise, 1, Float},
    {Op::Atan, "atan", Elementwise, 1, Float},
    {Op::Scramble, "scramble", Elementwise, 1, Integer},
    {Op::Add, "add", Elementwise, 2, Number},
    {Op::Sub, "sub", Elementwise, 2, Number},
    {Op::Mul, "mul", Elementwise, 2, Number},
    {Op::Div, "div", Elementwise, 2, Number},
    {Op::Rem, "rem", Elementwise, 2, Number},
    {Op::Max, "max", Elementwise, 2, Any},
    {Op::Min, "min", Elementwise, 2, Any},
    {Op::And, "and", Elementwise, 2, Bits},
    {Op::Or, "or", Elementwise, 2, Bits},
    {Op::Xor, "xor", Elementwise, 2, Bits},
    {Op::ShiftLeft, "shift_left", Elementwise, 2, Integer},
    {Op::ShiftRight, "shift_right", Elementwise, 2, Integer},
    {Op::Equal, "equal", Elementwise, 2, Any},
    {Op::Less, "less", Elementwise, 2, Any},
    {Op::LessEqual, "less_equal", Elementwise, 2, Any},
    {Op::Select, "select", Elementwise, 3, Any},
    {Op::Reshape, "reshape", View, 1, Any},
    {Op::Permute, "permute", View, 1, Any},
    {Op::Slice, "slice", View, 1, Any},
    {Op::Broadcast, "broadcast", View, 1, Any},
    {Op::Pad, "pad", Assembly, 2, Any},
    {Op::Concat, "concat", Assembly, -1, Any},
    {Op::Gather, "gather", Assembly, -1, Any},
    {Op::ReduceSum, "reduce_sum", Reduction, 1, Number},
    {Op::ReduceMax, "reduce_max", Reduction, 1, Any},
    {Op::ReduceMin, "reduce_min", Reduction, 1, Any},
    {Op::ReduceProduct, "reduce_product", Reduction, 1, Number},
    {Op::ScanSum, "scan_sum", Serial, 1, Number},
    {Op::ScanMax, "scan_max", Serial, 1, Any},
    {Op::ScanMin, "scan_min", Serial, 1, Any},
    {Op::ScanProduct, "scan_product", Serial, 1, Number},
    {Op::Argsort, "argsort", Serial, 1, Integer},
    {Op::ScatterSet, "scatter_set", Scatter, -1, Any},
    {Op::ScatterSum, "scatter_sum", Scatter, -1, Number},
    {Op::ScatterMax, "scatter_max", Scatter, -1, Any},
    {Op::ScatterMin, "scatter_min", Scatter, -1, Any},
    {Op::ScatterProduct, "scatter_product", Scatter, -1, Number},
    {Op::Matmul, "matmul", Contraction, 2, Float},
    {Op::Conv, "conv", Contraction, 2, Float},
    {Op::PoolSum, "pool_sum", Contraction, 1, Number},
    {Op::PoolMax, "pool_max", Contraction, 1, Number},
    {Op::PoolPlace, "pool_place", Contraction, 1, Number},
    {Op::ConvGradient, "conv_gradient", Contraction, 2, Float},
    {Op::Branch, "branch", Control, -1, Any},
    {Op::Recur, "recur", Control, -1, Any},
    {Op::Relu, "relu", Elementwise, 1, Number, true},
    {Op::Clamp, "clamp", Elementwise, 3, Number, true},
    {Op::Sigmoid, "sigmoid", Elementwise, 1, Float, true},
    {Op::Silu, "silu", Elementwise, 1, Float, true},
    {Op::Gelu, "gelu", Elementwise, 1, Float, true},
    {Op::GeluTanh, "gelu_tanh", Elementwise, 1, Float, true},
    {Op::Trunc, "trunc", Elementwise, 1, Float, true},
    {Op::Round, "round", Elementwise, 1, Float, true},
    {Op::Expm1, "expm1", Elementwise, 1, Float, true},
    {Op::Log1p, "log1p", Elementwise, 1, Float, true},
    {Op::Pow, "pow", Elementwise, 2, Float, true},
    {Op::Atan2, "atan2", Elementwise, 2, Float, true},
    {Op::Surrogate, "surrogate", Elementwise, 2, Float, true},
    {Op::Pack, "pack", Elementwise, 1, Any, true},
    {Op::Softmax, "softmax", Reduction, 1, Float, true},
    {Op::Normalize, "normalize", Reduction, 2, Float, true},
    {Op::Attention, "attention", Contraction, -1, Float, true},
    {Op::AttentionGradient, "attention_gradient", Contraction, 7, Float, true},
});

constexpr bool rowsFollowTheEnum() {
  for (size_t i = 0; i < kOps.size(); ++i) {
    if (static_cast<size_t>(kOps[i].op) != i) return false;
  }
  return true;
}
static_assert(rowsFollowTheEnum());

}  // namespace

const OpInfo& infoOf(Op op) { return kOps.at(static_cast<size_t>(op)); }

std::optional<Op> opNamed(std::string_view name) {
  for (const OpInfo& info : kOps) {
    if (info.name == name) return info.op;
  }
  return std::nullopt;
}

Op combinerOf(Op op) {
  switch (op) {
    case Op::ReduceMax:
    case Op::ScanMax:
    case Op::ScatterMax:
    case Op::PoolMax:
    case Op::PoolPlace: return Op::Max;
    case Op::ReduceMin:
    case Op::ScanMin:
    case Op::ScatterMin: return Op::Min;
    case Op::ReduceProduct:
    case Op::ScanProduct:
    case Op::ScatterProduct: return Op::Mul;
    default: return Op::Add;
  }
}

}  // namespace sol::ir
