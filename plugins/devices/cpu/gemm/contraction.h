// A contraction's elements, for the CPU's kernels. `position` counts along M and `feature` along N.
#pragma once

#include "ir/schedule/contraction.h"
#include "plugins/devices/cpu/lowering/lowering.h"

namespace sol::cpu {

// Reads and writes the elements of an ir::ContractionShape. Here A is called the input, and B the weight:
//
//   result[feature][position] = sum over channel, tap of weight[feature][channel][tap] * input[channel][tap][position]
//
// For the gradient of a convolution's weights, the "weight" is the output gradient, the "channels" are its pixels, and
// the positions are the elements of one filter.
class Contraction : public ir::ContractionShape {
 public:
  explicit Contraction(const Site& site);

  // Packing pays only if several filters read each packed input.
  bool hasFewFilters() const { return provablyLess(n(), 3); }
  bool isChannelsLast() const;
  // Whether M counts the pixels in row-major order.
  bool hasRowMajorM() const;
  // Whether vectors along that dimension of the operand can be loaded without a gather.
  bool weightsLieAlongChannels(int lanes) const;
  bool weightsLieAlongN(int lanes) const;
  bool inputLiesAlongM(int lanes) const;
  bool inputLiesAlongChannels(int lanes) const;

  Shape resultAt(const Size& batch, const Size& feature, const Size& position) const;
  std::optional<ir::loop::Address> weightAddress(const Size& batch, const Size& feature, const Size& channel,
                                                 const Shape& tap, bool converted = false) const;
  // The input's coordinates under the first tap, if there is no padding.
  Shape inputAt(const Size& batch, const Size& position, const Size& channel) const;
  Value weight(Builder& b, const Size& batch, const Size& feature, const Size& channel, const Shape& tap,
               const Lanes& lanes = {}) const;
  // The same, given what is `stored` at its address.
  Value weightFrom(Builder& b, Value stored, const Size& batch, const Size& feature, const Size& channel,
                   const Shape& tap, const Lanes& lanes) const;
  void prefetchWeight(Builder& b, const Size& batch, const Size& feature, const Size& channel) const;
  // Zero in masked lanes and in the padding.
  Value input(Builder& b, const Size& batch, const Size& position, const Size& channel, const Shape& tap,
              const Lanes& lanes) const;
  // Applies the epilogue to a sum, and stores the outcome.
  void write(Builder& b, const Size& batch, const Size& feature, const Size& position, const Lanes& lanes,
             Value sum) const;

 private:
  Value zeroOf(Builder& b, int operand) const { return b.constant(kernel_[node_.operands[operand]].type.dtype, {}); }
  Shape weightAt(const Size& batch, const Size& feature, const Size& channel, const Shape& tap) const;
  // The coordinates in a matmul's operand that this element of the result reads at `channel`.
  Shape factorAt(int operand, Shape result, const Size& channel) const;

  Axes batchAxes_;  // Of a matmul. A convolution's batches divide N's one axis.
  Axes nAxes_;
  Axes mAxes_;
};

// Emits the `tiled` loops. If B's layout allows it, it also emits a GEMV, which runs instead when M is below 4.
Grid withGemv(Builder& b, const Contraction& contraction, const Machine& machine, const std::function<Grid()>& tiled);

}  // namespace sol::cpu
