#pragma once

#include "plugins/frameworks/common/sizes.h"

namespace sol::frontend {

// All but the last two sizes.
inline Shape leading(Value x) { return {x.shape().begin(), x.shape().end() - std::min(x.rank(), 2)}; }
Value withLeading(Value x, Shape shape);

// These two are as NumPy's.
Value matmul(Sizes& sizes, Value a, Value b);
Value einsum(Sizes& sizes, std::string equation, const std::vector<Value>& tensors);

}  // namespace sol::frontend
