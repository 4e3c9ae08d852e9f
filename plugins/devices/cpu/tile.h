#pragma once

#include "plugins/devices/cpu/lowering.h"

namespace sol::cpu {

// The register tile at the heart of matmul, convolution and attention:
//
//   result[row][column] += scalar(row, step, tap) * panel[step][tap][column]
//
// The panel and the result lie in scratch memory. Scalars are read wherever they are, and broadcast.
struct Tile {
  int rows;
  int vectors;
  int lanes;
  Size steps;
  Shape taps;
  Size panel;   // Its offset. Each of its lines has `width` floats.
  Size result;  // Its offset. Its lines have `width` floats too.
  int width;
  std::function<Value(int row, const Size& step, const Shape& tap)> scalar;
  std::function<Value(int vector, const Size& step, const Shape& tap)> vector;  // In place of the panel, if it is set.
  std::optional<Value> resume;                     // Whether to add to the result, rather than start from zero.
  std::function<void(const Size& step)> prefetch;  // Called once in a few steps, if it is set.

  Value (*multiplyAdd)(Value, Value, Value) = ir::loop::fma;

  void emit(Builder& b) const { store(b, sums(b)); }
  // Row by row, in registers.
  std::vector<Value> sums(Builder& b) const;
  void store(Builder& b, const std::vector<Value>& sums) const;
  // From one call of `prefetch` to the next.
  static int stepsAtOnce(const Shape& taps) { return product(taps) == 1 ? 4 : 1; }
};

// The row numbers of a tile that starts at `first`. Those past the end repeat the last, and their results are dropped.
Shape tileRows(Builder& b, const Size& first, int count, const Size& extent);

}  // namespace sol::cpu
