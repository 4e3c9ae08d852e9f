#include "ir/core/shape.h"

#include <algorithm>
#include <numeric>

namespace sol::ir {

std::string Type::text() const { return std::string(nameOf(dtype)) + textOf(shape); }

std::string textOf(std::span<const Size> sizes) {
  std::string text;
  for (const Size& size : sizes) text += (text.empty() ? "" : ", ") + size.text();
  return "[" + text + "]";
}

Size product(std::span<const Size> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), Size(1), std::multiplies<>());
}

Axes axesBetween(int first, int last) {
  Axes axes(std::max(last - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Axes axesOf(std::span<const Size> attributes) {
  return mapped(attributes, [](const Size& attribute) {
    return static_cast<int>(std::clamp<int64_t>(attribute.constant(), -1, INT32_MAX));
  });
}

Axes withAxisAt(int rank, int axis, int position) {
  Axes order = axesBetween(0, rank);
  order.erase(order.begin() + axis);
  order.insert(order.begin() + position, axis);
  return order;
}

bool isPermutation(const Axes& axes, int rank) { return std::ranges::is_permutation(axes, axesBetween(0, rank)); }

Axes inverse(const Axes& permutation) {
  Axes result(permutation.size());
  for (size_t i = 0; i < permutation.size(); ++i) result[permutation[i]] = static_cast<int>(i);
  return result;
}

Shape pick(const Shape& shape, const Axes& axes) {
  return mapped(axes, [&](int axis) { return shape[axis]; });
}

Size flatten(std::span<const Size> coordinates, std::span<const Size> shape) {
  Size position = 0;
  for (size_t i = 0; i < shape.size(); ++i) position = position * shape[i] + coordinates[i];
  return position;
}

Shape unflatten(const Size& position, std::span<const Size> shape) {
  Shape coordinates;
  Size above = 0;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == 1) {
      coordinates.emplace_back(0);
      continue;
    }
    const Size through = position / product(shape.subspan(i + 1));
    coordinates.push_back(through - above * shape[i]);
    above = through;
  }
  return coordinates;
}

std::vector<ReshapeGroup> reshapeGroups(const Shape& from, const Shape& to) {
  const auto fromRank = static_cast<int>(from.size());
  const auto toRank = static_cast<int>(to.size());
  std::vector<ReshapeGroup> groups;
  int fromStart = 0;
  int toStart = 0;
  const auto close = [&](int fromEnd, int toEnd) {
    groups.push_back({axesBetween(fromStart, fromEnd), axesBetween(toStart, toEnd)});
    fromStart = fromEnd;
    toStart = toEnd;
  };
  for (int i = 1; i <= fromRank; ++i) {
    const Size elements = product(pick(from, axesBetween(fromStart, i)));
    for (int j = toStart; j <= toRank && elements != 0; ++j) {
      if (product(pick(to, axesBetween(toStart, j))) == elements) {
        close(i, j);
        break;
      }
    }
  }
  if (fromStart < fromRank || toStart < toRank) close(fromRank, toRank);
  return groups;
}

}  // namespace sol::ir
