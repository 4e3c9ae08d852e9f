// How a tensor of [batch, channels, height, width] lies in a texture.
//
// A texel has four consecutive channels of one pixel. An image has one plane of texels for each four channels. Its
// planes lie side by side, and the batch's images one below another. When the texture is as high as the device allows,
// the next images start a new column.
#pragma once

#include <utility>

#include "ir/core/shape.h"

namespace sol::ir {

inline constexpr int kTexel = 4;

// The x and y of the texel that holds the element `at`.
inline std::pair<Size, Size> texelOf(const Shape& shape, int greatestHeight, const Shape& at) {
  const Size inColumn = greatestHeight / shape[2];
  const Size column = provablyNonNegative(inColumn - shape[0]) ? 0 : at[0] / inColumn;
  return {(column * ceilDiv(shape[1], kTexel) + at[1] / kTexel) * shape[3] + at[3],
          (at[0] - column * inColumn) * shape[2] + at[2]};
}

// The texture's width and height, in texels.
inline std::pair<Size, Size> textureExtents(const Shape& shape, int greatestHeight) {
  const Size inColumn = greatestHeight / shape[2];
  return {ceilDiv(shape[0], inColumn) * ceilDiv(shape[1], kTexel) * shape[3], min(shape[0], inColumn) * shape[2]};
}

}  // namespace sol::ir
