// A weight gradient by Winograd's F(3 x 3, 4 x 4) or F(5 x 5, 2 x 2). It is a convolution too, in which a tile of the
// output gradient is the filter, and the taps are the outputs. The 6 x 6 inputs under a tile and the tile itself are
// transformed to 36 points. At each point, the sum over the tiles is a matmul of [channels, tiles] x [tiles, N]. The
// inverse transform is linear, so it comes once, after all tiles.
#pragma once

#include "plugins/devices/cpu/gradient/pixel_box.h"

namespace sol::cpu {

class WinogradGradient {
 public:
  // The height and width of a tile of the output gradient.
  static int tileSide(const Contraction& contraction);

  WinogradGradient(Builder& b, const Contraction& contraction, const PixelBox& box, const PixelBox::Capacity& capacity,
                   int rows, int lanes, const Size& scratch);

  // Where the scratch memory that it takes ends.
  Size scratchEnd() const { return scratchEnd_; }

  void clear() const;
  // Whether the box in scratch memory is finite, and its rounding errors would be about those of the direct method.
  Value suits(const Shape& counts) const;
  // Adds that box to the sums at the points.
  void add(const Shape& counts, const Size& channels, const Size& panels) const;
  // Calls `sink` with the gradient of each tap of one channel and one vector of filters.
  void finish(const Size& channel, const Size& vector, const std::function<void(int tap, Value sum)>& sink) const;

 private:
  Shape tilesIn(const Shape& counts) const;
  void forEachTile(const Shape& counts, const std::function<void(const Size& tile, const Shape& corner)>& body) const;
  Size sumAt(const Size& point, const Size& channel) const { return sums_ + point * sumStride_ + channel * sumLine_; }

  Builder& b_;
  const PixelBox& box_;
  int rows_;
  int vectors_;
  int lanes_;
  int side_;
  int taps_;  // The filter's height and width.
  // In floats: one channel's sums and one tile's inputs at a point, and all that a point has of each.
  Size sumLine_;
  Size inputLine_;
  Size sumStride_;
  Size inputStride_;
  Size gradientStride_;
  Size panelFloats_;
  // Offsets in scratch memory.
  Size sums_;
  Size inputs_;
  Size gradients_;
  Size scratchEnd_;
};

}  // namespace sol::cpu
