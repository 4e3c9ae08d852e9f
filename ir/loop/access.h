// Memory access at symbolic offsets, with the cheapest instruction that an offset allows.
#pragma once

#include "ir/loop/builder.h"

namespace sol::ir::loop {

// The lanes that a piece of code works on.
struct Lanes {
  int count = 1;
  std::optional<Value> mask;  // The active lanes. Without a mask, all are active.
  // Whether coordinates that are the same in all lanes may be out of range, so that a scalar load must clamp them.
  bool mayStray = false;

  Lanes where(Value condition) const { return {count, mask ? compute(Op::And, {*mask, condition}) : condition, true}; }
  // `value` in the active lanes, and `filler` in the others.
  Value fill(Value value, Value filler) const { return mask ? select(*mask, value, filler) : value; }
};

struct Array {
  int buffer;
  DType dtype;
  Size elements;
  bool steady = false;  // The function never writes it, so equal loads can be merged. Inputs need not set it.
};

// Whether `offset` is always a multiple of `width` in an array that starts at one.
bool isAligned(const Array& array, const Size& offset, int width);

// An offset that is the same in all lanes gives a scalar.
Value load(Builder& b, const Array& array, const Size& offset, const Lanes& lanes);
void store(Builder& b, const Array& array, const Size& offset, const Lanes& lanes, Value value);

// Into the second-level cache. The offset may be out of range.
void prefetch(Builder& b, const Array& array, const Size& offset);

// For Builder::call().
Value pointerTo(Builder& b, const Array& array, const Size& offset);

// Unmasked access to the task's scratch memory, in the builder's working dtype.
Value loadScratch(Builder& b, const Size& offset, int lanes);
void storeScratch(Builder& b, const Size& offset, Value value);

// Calls `body` for the positions from `begin` to `end`, a vector at a time. Only a vector that crosses `extent` is
// partial: `begin` is a multiple of `lanes`, and so is `end` unless it is `extent`.
using VectorBody = std::function<void(const Size& index, const Size& first, const Lanes& lanes)>;
void forEachVector(Builder& b, const Size& begin, const Size& end, const Size& extent, int lanes,
                   const VectorBody& body);

// One vector, masked unless `extent` is a multiple of the lanes.
void withVector(Builder& b, const Size& first, const Size& extent, int lanes, const VectorBody& body);

// Calls `body` for each tap of a window, in row-major order. Small windows are unrolled.
void forEachTap(Builder& b, const Shape& extents, const std::function<void(const Shape&)>& body);

// A rough cost of the loads and stores that probe()'s `emit` makes, to compare ways of vectorizing a loop.
struct AccessCost {
  int regular = 0;    // Loads and stores.
  int irregular = 0;  // Gathers and scatters.
  int divisions = 0;  // Of vectors of coordinates.
  int total() const { return 1 + regular + 4 * irregular + divisions; }
};
AccessCost probe(const std::function<void(Builder&)>& emit);

}  // namespace sol::ir::loop
