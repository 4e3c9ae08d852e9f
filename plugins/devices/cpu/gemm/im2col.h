#pragma once

#include "plugins/devices/cpu/gemm/words.h"

namespace sol::cpu {

// Operand A of the channels-last GEMM, whose microkernel broadcasts one element at a time. A "column" is a position
// along M. The input of a matmul or a pointwise convolution is read in place, if that takes a plain load. Otherwise the
// part that a block of columns reads is copied to scratch memory, with its zero padding. Unlike in a full im2col, each
// element is copied once, and the taps are offsets into the copy.
//
// It copies whole "lines": all that has one coordinate along the first spatial dimension, such as a row of an image.
class Im2col {
 public:
  // Its channels are the `words`, and a Reader's are their parts.
  Im2col(const Contraction& contraction, DType working, int lanes, const Words& words, Size scratch);

  // The scratch memory that a block of that many columns takes.
  Size scratchFloats(const Size& columns) const;
  // The scratch memory that one more column takes, roughly.
  int64_t floatsPerColumn() const;

  void fetch(Builder& b, const Size& batch, const Size& begin, const Size& end);
  using Reader = std::function<Value(const Size& channel, const Shape& tap)>;
  Reader reader(Builder& b, const Size& batch, const Size& column) const;
  // The column may be out of range. For an input that is copied, it prefetches that place in the next block.
  void prefetch(Builder& b, const Size& batch, const Size& column, const Size& channel) const;

 private:
  // The coordinates of a column's first tap in the padded input, with the batch's images one below the other.
  Shape cornerOf(const Size& column) const;
  Size slotOf(const Shape& place, const Size& channel) const;
  // The input's coordinates for a place and one of the contraction's channels. It narrows `lanes` to those inside.
  Shape sourceOf(Builder& b, const Size& batch, const Shape& place, const Size& channel, Lanes& lanes) const;
  // What an integer convolution reads in the padding of the image at `source`.
  Value fillFor(Builder& b, const Shape& source) const;
  Value byte(Builder& b, const Size& batch, const Shape& place, const Size& channel, const Lanes& lanes) const;
  // The word at that place.
  Value element(Builder& b, const Size& batch, const Shape& place, const Size& channel, Lanes lanes) const;
  // The element's address in the input, if reading it takes only a plain load.
  std::optional<ir::loop::Address> plainAddress(Shape at, DType working) const;
  Value read(Builder& b, Shape at, const Lanes& lanes) const;
  void copyPixel(Builder& b, const Size& batch, const Shape& place, const Size& start) const;
  void copyLine(Builder& b, const Size& batch, const Size& line) const;

  const Contraction& c_;
  int lanes_;
  Words words_;
  int channelAxis_;
  Size channels_;
  Size scratch_;
  bool inWords_;  // Whether the input has each word in one piece.
  bool copied_;
  bool planar_ = false;  // Whether a line has each channel's pixels together, as the input does.
  ir::Window window_;    // Empty for a matmul or a pointwise convolution. Each column is then a line.
  Shape outputs_;
  Shape padded_;
  Size channelStride_;
  Size pixelStride_;
  Size lineFloats_;
  Size firstLine_;
  Size lines_;  // Of the block that has been fetched.
};

}  // namespace sol::cpu
