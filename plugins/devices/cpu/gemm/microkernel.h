// The microkernel of matmul, convolution and attention. It keeps rows x vectors accumulators in registers, and for each
// step along K loads the vectors, broadcasts a scalar for each row, and multiplies and adds:
//
//   result[row][column] += scalar(row, step, tap) * panel[step][tap][column]
//
// The panel and the result lie in scratch memory. Scalars are read wherever they are.
#pragma once

#include "plugins/devices/cpu/gemm/words.h"

namespace sol::cpu {

struct Microkernel {
  int rows;
  int vectors;
  int lanes;
  Size steps;
  Shape taps;
  Size panel;   // The packed operand's offset. Each of its lines has `width` floats.
  Size result;  // The result's offset. Each of its lines has `width` floats.
  int width;
  std::function<Value(int row, const Size& step, const Shape& tap)> scalar;
  std::function<Value(int vector, const Size& step, const Shape& tap)> vector;  // In place of the panel, if it is set.
  std::optional<Value> resume;                     // Whether to add to the result, rather than start from zero.
  std::function<void(const Size& step)> prefetch;  // Called once in a few steps, if it is set.

  Words words;  // With two parts for each word, `scalar` and `vector` get twice the steps.

  void emit(Builder& b) const { store(b, accumulators(b)); }
  // Emits the loop over K, and returns the accumulators in row-major order.
  std::vector<Value> accumulators(Builder& b) const;
  void store(Builder& b, const std::vector<Value>& accumulators) const;
  // The steps from one call of `prefetch` to the next.
  static int stepsAtOnce(const Shape& taps) { return product(taps) == 1 ? 4 : 1; }
  // Where accumulator number `i` lies in the result.
  Size slotOf(int i) const { return result + i / vectors * width + i % vectors * lanes; }
};

// The row numbers of a tile that starts at `first`. Those past the end repeat the last, and their results are dropped.
Shape tileRows(Builder& b, const Size& first, int count, const Size& extent);

}  // namespace sol::cpu
