#pragma once

#include "plugins/frameworks/common/call.h"

namespace sol::frontend {

// All but the last two sizes.
inline Shape leading(Value x) { return {x.shape().begin(), x.shape().end() - std::min(x.rank(), 2)}; }
Value withLeading(Value x, Shape shape);

// Stands in for Op::Matmul, with the same operands and the same result. If it is empty, that operator is used.
using Product = std::function<Value(Value a, Value b)>;

// matmul and einsum follow NumPy's rules.
Value matmul(Sizes& sizes, Value a, Value b, const Product& multiply = {});
Value einsum(Sizes& sizes, std::string equation, const std::vector<Value>& tensors, const Product& multiply = {});
// The matmul of the call's first two operands, each of which is transposed if the flag of that name is set.
Value transposedMatmul(Call& c, const char* first, const char* second);

}  // namespace sol::frontend
