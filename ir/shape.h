#pragma once

#include <span>
#include <string>
#include <vector>

#include "ir/dimensions.h"
#include "ir/size.h"
#include "sdk/dtype.h"

namespace sol::ir {

// A tensor's sizes, or the coordinates of one of its elements.
using Shape = Dimensions<Size>;

// A list of dimensions. As a layout, it gives them as they lie in memory, outermost first.
using Axes = Dimensions<int>;

struct Type {
  DType dtype;
  Shape shape;

  int rank() const { return static_cast<int>(shape.size()); }
  std::string text() const;
  friend std::strong_ordering operator<=>(const Type&, const Type&) = default;
};

std::string textOf(std::span<const Size> sizes);
Size product(std::span<const Size> sizes);

// first, first + 1, ... up to but not including last.
Axes axesBetween(int first, int last);
Axes axesOf(std::span<const Size> attributes);
bool isPermutation(const Axes& axes, int rank);
Axes inverse(const Axes& permutation);
Shape pick(const Shape& shape, const Axes& axes);

// The row-major position of `coordinates` in `shape`, and back.
Size flatten(std::span<const Size> coordinates, std::span<const Size> shape);
Shape unflatten(const Size& position, std::span<const Size> shape);

// Runs of dimensions that hold the same elements before and after a reshape.
struct ReshapeGroup {
  Axes from;
  Axes to;
};
std::vector<ReshapeGroup> reshapeGroups(const Shape& from, const Shape& to);

}  // namespace sol::ir
