// Functions and reductions, as ONNX, TensorFlow and NumPy all have them.
#pragma once

#include "plugins/frameworks/common/call.h"

namespace sol::frontend {

inline Value ceiling(Value x) { return isFloat(x.dtype()) ? -floor(-x) : x; }
inline Value rounded(Value x) { return isFloat(x.dtype()) ? make(Op::Round, {x}) : x; }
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
// It has no slope at its bounds.
Value limited(Value x, Value low, Value high);
// In the base's dtype. A small constant exponent becomes products.
Value power(Call& c, Value base, Value exponent);
// a / b, or the normalisation that it completes.
Value quotient(Call& c, Value a, Value b);

// In rising order, and each once.
Axes settled(Axes axes);
// The reduced dimensions remain, in these four.
Value total(Op op, Value x, const Axes& axes);
Value average(Value x, const Axes& axes);
Value logSumExp(Value x, const Axes& axes);
// Of the first or the last of the largest or smallest elements, or of the first NaN.
Value placeOfExtreme(Value x, int axis, bool largest, bool last = false);
// For a sum of exponentials, it keeps the terms that are tiny beside a 1: that is a certain class's log-probability.
Value carefulLog(Value x);
Value logSoftmax(Value x, int axis);
// `op` is a scan.
Value running(Op op, Value x, int axis, bool exclusive, bool reverse);
// The values, and where they lie.
std::vector<Value> firstInOrder(Call& c, Value x, int axis, const Size& count, bool descending);

}  // namespace sol::frontend
