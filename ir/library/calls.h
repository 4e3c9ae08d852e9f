// Library calls, and the views that bring their operands into the form that they take.
#pragma once

#include "ir/core/value.h"

namespace sol::ir {

// `x` in another floating-point dtype. The cast goes before any views, and a tensor that was widened is itself again.
Value storedAs(Value x, DType dtype);

// As Op::Matmul plus an optional bias for each column, as one library call. All have one dtype, and so has the result.
Value libraryMatmul(Value a, Value b, std::optional<Value> bias = std::nullopt);

// Of Op::LibraryConv and its gradient.
struct LibraryConvView {
  const Node& node;

  // How many spatial dimensions it has.
  size_t rank() const { return (node.attributes.size() - 2) / 4; }
  const Size& stride(size_t i) const { return node.attributes[i]; }
  const Size& dilation(size_t i) const { return node.attributes[rank() + i]; }
  const Size& padding(size_t i) const { return node.attributes[2 * rank() + i]; }
  const Size& outputPadding(size_t i) const { return node.attributes[3 * rank() + i]; }
  bool isTransposed() const { return node.attributes[4 * rank()] != 0; }
  const Size& groups() const { return node.attributes.back(); }
};

// The window's padding is the same on both sides. With `outputPadding`, the convolution is a transposed one.
Value libraryConvolution(Value x, Value weights, Window window, int64_t groups, std::optional<Shape> outputPadding);

}  // namespace sol::ir
