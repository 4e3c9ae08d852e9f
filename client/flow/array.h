// The tensors that a flow works on. They lie on the host, in row-major order.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "sdk/dtype.h"

namespace sol::flow {

// What is known of a dimension. Any other number makes it variable, and dimensions that share one are equal.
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
  // As "float32[2, 3]".
  std::string text() const;

  DType dtype = DType::F32;
  std::vector<int64_t> shape;
  std::shared_ptr<char> data;  // Null only for a place in a list that has not been set.
  std::shared_ptr<const std::vector<Label>> labels;
  int64_t variable = 0;  // Its number on a tape, if it wants a gradient.
};

// Aligned for any vector. Null if there is too little.
std::shared_ptr<char> allocate(size_t bytes);

// Of floats of one type and shape.
void addTo(Array& sum, const Array& term);

// Along an axis of the whole. Unless it `keeps` that axis, the parts lack it. For `split`, the lengths add up to it.
Array join(std::span<const Array> parts, int64_t axis, bool keeps);
std::vector<Array> split(const Array& whole, int64_t axis, const std::vector<int64_t>& lengths, bool keeps);
size_t axisIn(int64_t axis, size_t rank);

}  // namespace sol::flow
