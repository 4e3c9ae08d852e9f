#pragma once

#include "plugins/devices/cpu/lowering.h"

namespace sol::cpu {

// A matmul, a convolution or the gradient of its weights, seen as a batch of matrix products:
//
//   result[row][column] = the sum over channels and taps of weight[row][channel][tap] * input[channel][tap][column]
//
// Rows are output features, and columns are pixels or tokens. For the gradient, the cotangent is the weight, channels
// are pixels, and columns are the elements of one filter.
class Product {
 public:
  Product(const Kernel& kernel, NodeId anchor);

  const Kernel& kernel() const { return kernel_; }
  const Node& node() const { return node_; }
  Size batches() const { return batches_; }
  Size rows() const { return rows_; }
  Size columns() const { return product(pick(node_.type.shape, columnAxes_)); }
  Size channels() const { return channels_; }
  const Shape& taps() const { return taps_; }
  Size depth() const { return channels() * product(taps_); }
  bool isGradient() const { return node_.op == Op::ConvGradient; }

  bool hasFeaturesInnermost() const;
  // Whether columns count the pixels in row-major order.
  bool hasOrderedColumns() const;
  bool weightsLieAlongChannels(int lanes) const;
  bool weightsLieAlongRows(int lanes) const;
  bool inputLiesAlongColumns(int lanes) const;
  bool inputLiesAlongChannels(int lanes) const;

  Shape resultAt(const Size& batch, const Size& row, const Size& column) const;
  std::optional<ir::loop::Address> weightAddress(const Size& batch, const Size& row, const Size& channel,
                                                 const Shape& tap, bool converted = false) const;
  // The input's coordinates under the first tap, if there is no padding.
  Shape inputAt(const Size& batch, const Size& column, const Size& channel) const;
  Value weight(Builder& b, const Size& batch, const Size& row, const Size& channel, const Shape& tap,
               const Lanes& lanes = {}) const;
  void prefetchWeight(Builder& b, const Size& batch, const Size& row, const Size& channel) const;
  // Zero in masked lanes and in the padding.
  Value input(Builder& b, const Size& batch, const Size& column, const Size& channel, const Shape& tap,
              const Lanes& lanes) const;
  // Applies the epilogue to a sum, and stores the outcome.
  void write(Builder& b, const Size& batch, const Size& row, const Size& column, const Lanes& lanes, Value sum) const;

 private:
  Value zero(Builder& b) const { return b.constant(node_.type.dtype, {}); }
  const Shape& shapeOf(int operand) const { return kernel_[node_.operands[operand]].type.shape; }
  Shape weightAt(const Size& batch, const Size& row, const Size& channel, const Shape& tap) const;
  // In a matmul's operand, for that element of the result.
  Shape factorAt(int operand, Shape result, const Size& channel) const;

  const Kernel& kernel_;
  const Node& node_;
  Axes batchAxes_;  // Of a matmul. A convolution's batches divide its rows' one axis.
  Axes rowAxes_;
  Axes columnAxes_;
  Size batches_;
  Size rows_;
  Size channels_;
  Shape taps_;
};

// The `tiled` loops, and where the weights allow it, others for so few columns that most of a tile would idle.
Grid withFewColumns(Builder& b, const Product& product, const Machine& machine, const std::function<Grid()>& tiled);

}  // namespace sol::cpu
