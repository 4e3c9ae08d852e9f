// What ONNX's operators for quantized tensors share with those that ONNX Runtime adds.
#pragma once

#include "ir/library/integers.h"
#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {

// Integers of fewer than 8 bits as u8 or i8. Without a coding, `x` itself.
Value codesIn(Value x, const std::string& coding);
// A scalar, or a vector that is made to lie along the axis. That counts from the end if it is negative.
Value perPlace(Value values, Value x, int axis);
// The operands at these positions. The zero point may be missing, and if it is a vector it lies along the axis.
ir::Centred centred(Call& c, size_t codes, size_t zero, int axis);
// As NumPy's matmul, in i32.
Value integerProduct(Call& c, const ir::Centred& a, const ir::Centred& b);
// The codes for sums * factor, in the zero point's dtype. `roundsWithZero` decides only where halves go.
Value requantized(Value sums, Value factor, Value zero, bool roundsWithZero);
// The codes, the scale and the zero point of DynamicQuantizeLinear.
Results quantizeDynamically(Value x);

}  // namespace sol::onnx
