#pragma once

#include <vector>

#include "sdk/error.h"

namespace sol::ir {

// One item for each of a tensor's dimensions. Ranks come from outside, so asking for one that is not there fails.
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

}  // namespace sol::ir
