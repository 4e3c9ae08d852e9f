// What the two ways to lower reductions share. A row is all the elements that one reduction combines.
#pragma once

#include "plugins/devices/gpu/lowering/lowering.h"

namespace sol::gpu {

// How the operand of a reduction, a softmax or a normalisation lies.
struct RowLayout {
  explicit RowLayout(const Site& site);

  Size count() const { return product(pick(shape, kept)); }
  Size length() const { return product(pick(shape, reduced)); }
  // The coordinates of an element, from its row's number and its position in that row.
  Shape at(const Size& row, const Size& position) const;

  Shape shape;
  Axes kept;
  Axes reduced;
  bool liesAlong = true;  // Whether the innermost axis in memory is a reduced one.
  // The neighbouring elements that a thread reads at a time, which are called a run. They are of one row if it lies
  // along, and otherwise of as many rows.
  int width = 1;
};

// Whether the kernel's rows are columns in memory, and nothing but its results for each row reads its reductions.
bool reducesColumns(const Site& site, const RowLayout& layout);
void lowerColumns(Lowering& out, const RowLayout& layout);

}  // namespace sol::gpu
