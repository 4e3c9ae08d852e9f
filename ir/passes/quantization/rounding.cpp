#include "ir/passes/quantization/rounding.h"

#include <cmath>
#include <numbers>

#include "ir/library/arrays.h"
#include "ir/library/functions.h"
#include "ir/library/integers.h"

namespace sol::ir {
namespace {

// Its reciprocal is finite. NaN and infinity stay in a scale, and so reach the results that they would have reached.
constexpr double kLeastScale = 1e-36;

// A group's candidates put its extreme at these codes, counted from the zero point. Beyond 8, the extreme is clipped.
constexpr int kCandidates = 16;
constexpr double kFirstExtreme = 6.9;
constexpr double kLastExtreme = 9.15;

Value reciprocal(Value scale) { return select(less(abs(scale), kLeastScale), 0, 1 / scale); }

Value centredNibbles(Value weights, Value inverse) {
  constexpr int kMiddle = GroupedMatmulView::kMiddle;
  return smaller(larger(weights * inverse, -kMiddle), kMiddle - 1) + kRounder - kRounder;
}

// A channel that calibration has hardly seen may still come to life, and one without weights may have other readers.
Value withFloor(Value magnitudes) {
  constexpr double kFloor = 0.05;
  const Value finite = select(less(magnitudes, HUGE_VAL), magnitudes, 0);
  return larger(finite, larger(mean(finite, {0}) * kFloor, std::sqrt(kLeastScale)));
}

}  // namespace

Rounded roundedToBytes(Value weights, const Axes& axes, DType ofScales) {
  const Value scale = cast(reduce(Op::ReduceMax, abs(weights), axes) / INT8_MAX, ofScales);
  const Value whole = smaller(larger(weights * reciprocal(cast(scale, DType::F32)), -INT8_MAX), INT8_MAX) + kRounder;
  return {cast(bitcast(whole, DType::I32), DType::I8), scale};
}

Rounded roundedToNibbles(Value weights, std::optional<Value> importance) {
  const Value high = reduce(Op::ReduceMax, weights, {2});
  const Value low = reduce(Op::ReduceMin, weights, {2});
  const Value extreme = make(Op::Pack, {select(less(high, -low), low, high)});
  const auto scaleOf = [&](Value candidate) {
    const Value code = candidate * ((kLastExtreme - kFirstExtreme) / (kCandidates - 1)) + kFirstExtreme;
    return cast(-extreme / code, DType::BF16);
  };
  const Value candidates = cast(ramp(*weights.graph, kCandidates, 2, 3), DType::F32);
  const Value scales = withAxis(cast(scaleOf(candidates), DType::F32), 3);
  // Relative to the scale, whose square could underflow.
  const Value steps = withAxis(weights, 2) * reciprocal(scales);
  const Value miss = steps - centredNibbles(steps, number(steps, 1));
  const Value squares = importance ? miss * miss * withAxis(*importance, 2) : miss * miss;
  const Value relative = withoutAxes(scales, {3}) * reciprocal(extreme);
  const Value errors = withoutAxes(reduce(Op::ReduceSum, squares, {3}), {3}) * relative * relative;
  const Value best =
      reduce(Op::ReduceMax, select(equal(errors, reduce(Op::ReduceMin, errors, {2})), candidates, 0), {2});
  const Value scale = scaleOf(best);
  const Value codes = centredNibbles(weights, reciprocal(cast(scale, DType::F32))) + GroupedMatmulView::kMiddle;
  return {cast(binary(Op::And, bitcast(codes + kRounder, DType::I32), 15), DType::U8), scale};
}

Grid::Grid(Value low, Value high)
    : scale(larger(high / UINT8_MAX - low / UINT8_MAX, kLeastScale)),
      zero(isZeroConstant(low) ? constant(*low.graph, {DType::U8, {}}, {}) : saturatedByte(-low / scale + kRounder)) {}

Value cutToBFloat(Value x) {
  constexpr double kMeanLoss = 0x1p-9 / std::numbers::ln2;  // Relative, of dropping 16 bits.
  const Value upper = binary(Op::ShiftRight, bitcast(x * (1 + kMeanLoss), DType::U32), 16);
  return cast(bitcast(cast(upper, DType::U16), DType::BF16), DType::F32);
}

bool isNonNegative(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  const auto holdsFor = [&](NodeId operand) { return isNonNegative(graph, operand); };
  if (node.op == Op::Constant) return node.value.real >= 0;
  if (node.op == Op::Clamp) return holdsFor(node.operands[1]) && holdsFor(node.operands[2]);
  if (node.op == Op::PoolMax || node.op == Op::PoolSum || node.family() == Family::View)
    return holdsFor(node.operands[0]);
  return node.op == Op::Relu;
}

Value roundedDynamically(Value x, const Axes& axes, bool startsAtZero) {
  const auto [low, high] = rangeOf(x, axes);
  const Grid grid(startsAtZero ? number(x, 0) : low, high);
  return dequantize(quantize(x * (1 / grid.scale), number(x, 1), grid.zero), grid.scale, grid.zero);
}

Value smoothingFactors(Value ofInput, std::optional<Value> ofWeights) {
  const Value root = sqrt(withFloor(ofInput));
  return ofWeights ? root / sqrt(withFloor(*ofWeights)) : root;
}

}  // namespace sol::ir
