// The tensors that a program works on. They are in host memory, in row-major order.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/executor/sizes.h"
#include "sdk/dtype.h"

namespace sol::program {

// Says whether a dimension is variable. A label of 0 or more makes it so, and dimensions with the same one are equal.
using Label = int64_t;
inline constexpr Label kSteady = -1;  // It is fixed until it is seen to change.
inline constexpr Label kPinned = -2;  // Each size gets a plan of its own.
Label freshLabel();

struct Array {
  static Array blank(DType dtype, std::vector<int64_t> shape);
  static Array zeros(DType dtype, std::vector<int64_t> shape);
  static Array of(int64_t number);
  // The caller keeps that memory alive.
  static Array borrowed(DType dtype, std::vector<int64_t> shape, void* data);

  int64_t count() const;
  int64_t bytes() const { return count() * bytesOf(dtype); }
  Label label(size_t axis) const { return labels ? (*labels)[axis] : kSteady; }
  int64_t integer(int64_t position) const;
  double real(int64_t position) const;
  Array copy() const;
  SolView view() const {
    return {data.get(), false, static_cast<int32_t>(dtype), static_cast<int32_t>(shape.size()), shape.data(), nullptr};
  }
  // As "float32[2, 3]".
  std::string text() const;

  DType dtype = DType::F32;
  std::vector<int64_t> shape;
  std::shared_ptr<char> data;  // Null only for a list element that has not been set.
  std::shared_ptr<const std::vector<Label>> labels;
  int64_t variable = 0;  // Its number on a tape, if it wants a gradient.
};

inline std::vector<SolView> viewsOf(std::span<const Array> arrays) {
  std::vector<SolView> views;
  views.reserve(arrays.size());
  for (const Array& x : arrays) views.push_back(x.view());
  return views;
}

// Aligned for any vector load. Null if out of memory.
std::shared_ptr<char> allocate(size_t bytes);

// Both must be floats of the same dtype and shape.
void addTo(Array& sum, const Array& term);

// Concat (with `keeps`) or stack along an axis, and the inverse. For `split`, the lengths must add up to the axis.
Array join(std::span<const Array> parts, int64_t axis, bool keeps);
std::vector<Array> split(const Array& whole, int64_t axis, const std::vector<int64_t>& lengths, bool keeps);
size_t axisIn(int64_t axis, size_t rank);

}  // namespace sol::program
