#pragma once

#include <span>
#include <string>
#include <vector>

#include "ir/core/size.h"
#include "sdk/dtype.h"
#include "sdk/error.h"

namespace sol::ir {

// A vector with one item for each dimension of a tensor. Ranks come from user input, so indexing is bounds-checked.
template <class T>
class Dimensions : public std::vector<T> {
  using Items = std::vector<T>;

 public:
  using Items::Items;
  Dimensions() = default;
  Dimensions(Items items) : Items(std::move(items)) {}  // NOLINT(google-explicit-constructor)

  T& operator[](size_t i) { return this->data()[checked(i)]; }
  const T& operator[](size_t i) const { return this->data()[checked(i)]; }
  T& front() { return (*this)[0]; }
  const T& front() const { return (*this)[0]; }
  T& back() { return (*this)[this->size() - 1]; }
  const T& back() const { return (*this)[this->size() - 1]; }

 private:
  size_t checked(size_t i) const {
    if (i >= this->size()) fail(SOL_UNSUPPORTED, "it uses dimension {} of {}", static_cast<int64_t>(i), this->size());
    return i;
  }
};

// The result of `function` for each of the items, on which it is called in order.
template <class Items, class Function>
auto mapped(const Items& items, const Function& function) {
  std::vector<std::decay_t<decltype(std::invoke(function, *items.begin()))>> results;
  results.reserve(items.size());
  for (const auto& item : items) results.push_back(std::invoke(function, item));
  return results;
}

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
// Row-major order, with `axis` moved to `position`.
Axes withAxisAt(int rank, int axis, int position);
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
