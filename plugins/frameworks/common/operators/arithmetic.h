// Functions and reductions, as several frameworks have them.
#pragma once

#include "plugins/frameworks/common/call.h"

namespace sol::frontend {

inline Value ceiling(Value x) { return isFloat(x.dtype()) ? -floor(-x) : x; }
inline Value roundedBy(Op op, Value x) { return isFloat(x.dtype()) ? make(op, {x}) : x; }
inline Value rounded(Value x) { return roundedBy(Op::Round, x); }
inline Value sine(Value x) { return make(Op::Sin, {x}); }
inline Value cosine(Value x) { return make(Op::Cos, {x}); }
inline Value relu(Value x) { return isFloat(x.dtype()) ? make(Op::Relu, {x}) : larger(x, 0); }
inline Value isFinite(Value x) { return ~(isNan(x) | isInfinite(x)); }
inline Value softplus(Value x) { return logAddExp(x, number(x, 0)); }
inline Value softsign(Value x) { return x / (abs(x) + 1); }
Value tangent(Value x);
// Keeps NaN.
Value sign(Value x);
Value elu(Value x, Value alpha);
// Clamps x, with a zero gradient at the bounds.
Value limited(Value x, Value low, Value high);
// In the base's dtype. A small constant exponent becomes multiplications.
Value power(Call& c, Value base, Value exponent);
// Combines all of the call's operands, from left to right.
Value folded(Call& c, Op op);
// a / b, or a fused normalization if this division completes that pattern.
Value quotient(Call& c, Value a, Value b);

// Sorts the axes and removes duplicates.
Axes settled(Axes axes);
// These four reductions keep the reduced dimensions, with size 1.
Value total(Op op, Value x, const Axes& axes);
Value average(Value x, const Axes& axes);
Value logSumExp(Value x, const Axes& axes);
// Argmax or argmin: the first or the last position of the extreme. A NaN counts as the extreme.
Value placeOfExtreme(Value x, int axis, bool largest, bool last = false);
// A log that, for a sum of exponentials, keeps terms that are tiny beside 1, as a confident log-probability needs.
Value carefulLog(Value x);
inline Value softmax(Value x, int axis) { return make(Op::Softmax, {x}, {axis}); }
Value logSoftmax(Value x, int axis);
// A cumulative sum or product. `op` is one of the IR's Scan operators, such as ScanProduct.
Value running(Op op, Value x, int axis, bool exclusive, bool reverse);
// Top-k: the first `count` values in sorted order, and their indices.
std::vector<Value> firstInOrder(Call& c, Value x, int axis, const Size& count, bool descending);

}  // namespace sol::frontend
