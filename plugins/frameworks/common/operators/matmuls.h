#pragma once

#include "plugins/frameworks/common/call.h"

namespace sol::frontend {

// All but the last two sizes.
inline Shape leading(Value x) { return {x.shape().begin(), x.shape().end() - std::min(x.rank(), 2)}; }
Value withLeading(Value x, Shape shape);

// matmul and einsum follow NumPy's rules.
Value matmul(Sizes& sizes, Value a, Value b);
Value einsum(Sizes& sizes, std::string equation, const std::vector<Value>& tensors);
// The matmul of the call's first two operands, each of which is transposed if the flag of that name is set.
Value transposedMatmul(Call& c, const char* first, const char* second);

}  // namespace sol::frontend
