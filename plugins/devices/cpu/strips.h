// A copy of a transposed input of a matmul, in the order in which register tiles read it. In place, each step of a tile
// would touch another page, and often the same set of the cache.
#pragma once

#include "plugins/devices/cpu/product.h"

namespace sol::cpu {

class Strips {
 public:
  // A strip has `rows` columns of the product, and at most `channels`.
  Strips(const Product& product, int rows, int lanes, int64_t channels, Size scratch);

  static bool areWorthCopying(const Product& product, int lanes);

  Size scratchFloats(const Size& columns) const;
  void fetch(Builder& b, const Size& batch, const Size& firstColumn, const Size& endColumn, const Size& firstChannel,
             const Size& channels) const;

  // Strips and channels count from the first that were fetched.
  Value read(Builder& b, const Size& strip, const Size& row, const Size& channel) const;

 private:
  Size slotOf(const Size& strip, const Size& row, const Size& channel) const {
    return scratch_ + strip * stripFloats_ + channel * rows_ + row;
  }

  const Product& p_;
  int rows_;
  int lanes_;
  int64_t stripFloats_;
  Size scratch_;
};

}  // namespace sol::cpu
