// The two operands of a weight gradient, copied to scratch memory a box of pixels at a time. A box spans some of the
// output gradient's images, lines and columns. The copy of the input has all that the windows of those pixels read,
// with its zero padding, so that the arithmetic needs no checks, and whatever computes an operand runs once for each
// element.
//
// The input lies in planes of one vector of channels, or of one channel if it is not channels-last. The output gradient
// lies in panels of several vectors.
#pragma once

#include "plugins/devices/cpu/gemm/contraction.h"

namespace sol::cpu {

// Whether neighbouring channels of a weight gradient's operand are neighbours in memory.
bool isChannelsLast(const Contraction& contraction, int operand, int lanes);

class PixelBox {
 public:
  struct Capacity {
    int64_t pixels;
    int64_t channels;  // Of the input.
    int64_t panels;
    int panelVectors;
    int granule = 1;  // Lines and columns come in multiples of this, filled up with zeros.
    // Whether to keep, for each pixel of both operands, the sum of its channels' absolute values.
    bool measures = false;
    bool pairs = false;  // Whether boxes should have two equal halves, for pairUp().
  };
  // A task's channels of one operand.
  struct Channels {
    Size first;
    Size count;
  };

  // It takes the start of scratch memory.
  PixelBox(Builder& b, const Contraction& contraction, int lanes, const Capacity& capacity);

  Size scratchFloats() const { return scratchFloats_; }
  // The most pixels of a box.
  Size pixels() const { return product(box_); }

  // Copies each box of a part of the batch in turn, and calls `body` with its counts of images, lines and so on.
  void forEach(const Size& part, const Channels& ofInput, const Channels& ofGradient,
               const std::function<void(const Shape& counts)>& body) const;

  // For operands that hold bfloat16. If the box has two equal halves, this makes a word of each element of the first
  // and its like in the second. Returns whether it has, and the counts of one half.
  std::pair<Value, Shape> pairUp(Shape counts, const Size& channels, const Size& panels) const;

  // Offsets in scratch memory. An input lies at the sum of the first three. Channels count from the task's first, and
  // pixels from the box's.
  Size channelOffset(const Size& channel) const;
  Size pixelOffset(const Shape& pixel) const;
  Size tapOffset(const Shape& tap) const;
  Size gradientAt(const Size& panel, const Shape& pixel) const;
  // An input's magnitude is a vector, whose lanes are still to be added. It lies where this channel would.
  Size magnitudeOffset() const { return channelOffset(planes_ * planeChannels_); }
  Size gradientMagnitudeAt(const Shape& pixel) const { return magnitudes_ + flatten(pixel, sides_); }

 private:
  // One dimension of the input's copy. It is `unfolded`, with a run of pixels for each tap, if windows lie so far apart
  // or are so sparse that this takes less memory than the range that they cover.
  struct Axis {
    Size taps = 1;
    Size stride = 1;
    Size dilation = 1;
    Size padding = 0;
    bool isUnfolded = false;
    Size pitch;     // In floats, from one element to the next.
    Size tapPitch;  // And from one tap's run to the next's.

    Size covered(const Size& pixels) const { return (pixels - 1) * stride + (taps - 1) * dilation + 1; }
    Size runs() const { return isUnfolded ? taps : 1; }
    Size lengthOfRun(const Size& pixels) const { return isUnfolded ? pixels : covered(pixels); }
  };
  // A place that a copy has reached, in the dimensions so far.
  struct Cursor {
    Shape source;
    Size slot;
    Lanes inside;
  };

  void copyInput(const Shape& start, const Shape& counts, const Channels& channels, size_t axis,
                 const Cursor& at) const;
  void copyGradient(const Shape& start, const Shape& counts, const Channels& channels, Shape pixel) const;
  // Copies one pixel's channels, and zeros up to `vectors`. Returns their magnitude.
  Value copyPixel(int operand, const Cursor& at, const Channels& channels, const Size& vectors,
                  const std::function<Size(const Size& vector)>& slotOf) const;
  void prefetchAhead(int operand, Shape pixel, const Size& channel) const;
  Value read(int operand, Shape pixel, const Size& channel, const Lanes& lanes) const;
  const Shape& shapeOf(int operand) const { return c_.kernel()[c_.node().operands[operand]].type.shape; }

  Builder& b_;
  const Contraction& c_;
  int lanes_;
  Capacity capacity_;
  int planeChannels_;
  int64_t planes_;
  Shape extents_;  // The images of one part, and the output gradient's other sizes.
  Shape box_;
  Shape sides_;  // The same as `box_`, named.
  std::vector<Axis> axes_;
  Size planeFloats_;
  Size panelFloats_;
  Size gradient_;
  Size magnitudes_;
  Size scratchFloats_;
};

}  // namespace sol::cpu
