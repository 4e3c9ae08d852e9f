// What ONNX's attention operators share with those that ONNX Runtime adds.
#pragma once

#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {

// From [batch, token, features] to [batch, head, token, width]. A tensor of four dimensions is returned as it is.
Value inHeads(Call& c, Value x, int64_t heads);
// The reverse.
Value mergedHeads(Value x);
// Rotary position embedding of x[batch, head, token, width], by angles of [batch or 1, token, pair]. The features past
// the last pair stay as they are. A pair is two neighbours if `interleaved`, and else one feature from each half.
Value rotated(Call& c, Value x, Value cosines, Value sines, bool interleaved);

}  // namespace sol::onnx
