// Which loops a kernel gets, their knobs, and where those start.
#pragma once

#include "plugins/devices/common/workgroup.h"
#include "sdk/determinism.h"

namespace sol::gpu {

// Changes when old schedules lose their meaning.
inline constexpr uint32_t kScheduleVersion = 1;

struct Machine {
  Limits limits;
  uint32_t determinism = 0;

  bool allows(uint32_t liberty) const { return (determinism & liberty) != 0; }
};

// Those from Rows on have knobs.
enum class Loops : uint8_t { Map, Scan, Sort, Scatter, Rows, Depthwise, Attention, Product };
Loops loopsFor(const Kernel& kernel);

// A knob that the loops do not have is 0.
struct Schedule {
  // A workgroup's threads, or with `matrix` its subgroups. For rows, `across` counts its teams.
  int down = 0;
  int across = 0;
  // A thread's tile: rows by vectors of `width`, or fragments by fragments, or queries by keys.
  int rows = 0;
  int vectors = 0;
  int width = 0;
  int depth = 0;    // The steps of a sum that shared memory holds,
  int buffers = 0;  // and how many times over. With 0, each thread reads the operands itself.
  int unroll = 0;
  int team = 0;   // The threads that share one row, or one sum where there are too few rows for a tile.
  int split = 0;  // Long sums are cut into pieces, up to this many workgroups in all.
  int pack = 0;   // The columns' operand is first copied to scratch memory, in the order that threads read it.
  int matrix = 0;
  int winograd = 0;
  int library = 0;  // The vendor's multiplies, where it is installed.

  friend auto operator<=>(const Schedule&, const Schedule&) = default;
};

std::string toText(const Schedule& schedule);
Schedule parseSchedule(std::string_view text, Loops loops);

Schedule heuristic(const Kernel& kernel, const Machine& machine);

struct Product;
// The heuristic one for a product, with or without the matrix instruction.
Schedule tilesFor(const Product& product, const Limits& limits, bool matrix);
bool allowsWinograd(const Kernel& kernel, const Machine& machine);

// How the operand of a reduction, a softmax or a normalisation lies.
struct RowLayout {
  RowLayout(const Kernel& kernel, const Node& node);

  Size count() const { return product(pick(shape, kept)); }
  Size length() const { return product(pick(shape, reduced)); }
  Size runs() const { return length() / width; }

  Shape shape;
  Axes kept;
  Axes reduced;
  bool liesAlong = true;  // A row's elements are neighbours, and otherwise those of different rows are.
  int width;              // Of the runs that a thread reads.
};

// A node's axes as the elements that it is made from lie in memory, outermost first.
Axes memoryOrder(const Kernel& kernel, NodeId node);
// Whether the code for one element is short enough to be repeated.
bool isLight(const Kernel& kernel);
// The value at ordinary sizes.
int64_t typical(const Size& size);
// The least that is not below `count`, from 1 to `most`.
int powerOfTwoFor(int64_t count, int most);

}  // namespace sol::gpu
