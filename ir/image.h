// How a tensor of [batch, channels, height, width] lies in an image.
//
// A texel has four consecutive channels of one pixel. A picture's planes of texels lie side by side, and the pictures
// one below another. When the image is as high as the device allows, the next pictures start a new column.
#pragma once

#include <utility>

#include "ir/shape.h"

namespace sol::ir {

inline constexpr int kTexel = 4;

// The x and y of an element.
inline std::pair<Size, Size> texelOf(const Shape& shape, int greatestHeight, const Shape& at) {
  const Size inColumn = greatestHeight / shape[2];
  const Size column = provablyNonNegative(inColumn - shape[0]) ? 0 : at[0] / inColumn;
  return {(column * ceilDiv(shape[1], kTexel) + at[1] / kTexel) * shape[3] + at[3],
          (at[0] - column * inColumn) * shape[2] + at[2]};
}

// Its width and height.
inline std::pair<Size, Size> imageExtents(const Shape& shape, int greatestHeight) {
  const Size inColumn = greatestHeight / shape[2];
  return {ceilDiv(shape[0], inColumn) * ceilDiv(shape[1], kTexel) * shape[3], min(shape[0], inColumn) * shape[2]};
}

}  // namespace sol::ir
