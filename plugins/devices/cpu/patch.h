#pragma once

#include "plugins/devices/cpu/product.h"

namespace sol::cpu {

// The input that some consecutive columns of a product read, for kernels that broadcast it number by number. It is read
// in place if that takes a plain load. Otherwise it is copied to scratch memory, with its padding, in whole lines: all
// that has one coordinate along the first dimension of the window.
class Patch {
 public:
  // If it is `paired`, each of its channels is a pair of the product's.
  Patch(const Product& product, DType working, int lanes, bool paired, Size scratch);

  // For that many columns.
  Size scratchFloats(const Size& columns) const;
  // The scratch memory that one more column takes, roughly.
  int64_t floatsPerColumn() const;

  void fetch(Builder& b, const Size& batch, const Size& begin, const Size& end);
  using Reader = std::function<Value(const Size& channel, const Shape& tap)>;
  Reader reader(Builder& b, const Size& batch, const Size& column) const;
  // Does nothing for an input that is copied. The column may be out of range.
  void prefetch(Builder& b, const Size& batch, const Size& column, const Size& channel) const;

 private:
  // Of a column's first tap in the padded input, with the images one below the other.
  Shape cornerOf(const Size& column) const;
  Size slotOf(const Shape& place, const Size& channel) const;
  // The element at that place, or zero in the padding.
  Value element(Builder& b, const Size& batch, const Shape& place, const Size& channel, Lanes lanes) const;
  // Where the input has it, if that takes a plain load.
  std::optional<ir::loop::Address> plainAddress(Shape at, DType working) const;
  Value read(Builder& b, Shape at, const Lanes& lanes) const;
  void copyLine(Builder& b, const Size& batch, const Size& line) const;

  const Product& p_;
  int lanes_;
  bool paired_;
  int channelAxis_;
  Size channels_;
  Size scratch_;
  bool copied_;
  bool planar_ = false;  // Whether a line has each channel's pixels together, as the input does.
  ir::Window window_;    // Empty if columns do not overlap or skip. Each is then a line.
  Shape outputs_;
  Shape padded_;
  Size channelStride_;
  Size pixelStride_;
  Size lineFloats_;
  Size firstLine_;
};

}  // namespace sol::cpu
