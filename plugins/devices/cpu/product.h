#pragma once

#include "plugins/devices/cpu/lowering.h"

namespace sol::cpu {

// A matmul or a convolution, seen as a batch of matrix products:
//
//   result[row][column] = the sum over channels and taps of weight[row][channel][tap] * input[channel][tap][column]
//
// Rows are output features, and columns are pixels or tokens.
class Product {
 public:
  Product(const Kernel& kernel, NodeId anchor);

  Size batches() const;
  Size rows() const;
  Size columns() const { return product(pick(node_.type.shape, columnAxes_)); }
  Size channels() const { return weightShape()[conv() ? 1 : weightShape().size() - 2]; }
  const Shape& taps() const { return taps_; }
  Size depth() const { return channels() * product(taps_); }

  Value weight(Builder& b, const Size& batch, const Size& row, const Size& channel, const Shape& tap,
               const Lanes& lanes = {}) const;
  void prefetchWeight(Builder& b, const Size& batch, const Size& row, const Size& channel) const;
  // Zero in masked lanes and in the padding.
  Value input(Builder& b, const Size& batch, const Size& column, const Size& channel, const Shape& tap,
              const Lanes& lanes) const;
  // Applies the epilogue to a sum, and stores the outcome.
  void write(Builder& b, const Size& batch, const Size& row, const Size& column, const Lanes& lanes, Value sum) const;

 private:
  bool conv() const { return node_.op == Op::Conv; }
  Value zero(Builder& b) const { return b.constant(node_.type.dtype, {}); }
  const Shape& weightShape() const { return kernel_[node_.operands[1]].type.shape; }
  Shape weightAt(const Size& batch, const Size& row, const Size& channel, const Shape& tap) const;
  Shape positionOf(const Size& batch, const Size& column) const;

  const Kernel& kernel_;
  const Node& node_;
  int featureAxis_;
  Axes batchAxes_;
  Axes columnAxes_;
  Shape taps_;
};

}  // namespace sol::cpu
