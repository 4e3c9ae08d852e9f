// Matmul, convolution and the gradient of its weights, all as batches of [M, K] x [K, N], and their algorithms' parts.
#pragma once

#include "ir/schedule/contraction.h"
#include "plugins/devices/gpu/lowering/lowering.h"

namespace sol::gpu {

struct Contraction {
  // A, whose extent is M, or B, whose extent is N.
  struct Side {
    Size extent;
    bool liesAlongK;
    // `step` has a coordinate for each axis of K. It may be out of range only if `lanes` say so.
    std::function<Value(Builder&, const Size& batch, const Size& position, const Shape& step, const Lanes&)> read;
    // Where that element lies in an input, if it does. Only a matmul's operands have it.
    std::function<std::optional<ir::loop::Address>(const Size& batch, const Size& position, const Size& step)> locate;
  };

  DType dtype;
  Size batches;
  Shape axesOfK;  // The axes that are summed over, outermost first.
  Side a;
  Side b;
  // Each cell is at [batch, row, column].
  std::function<void(Builder&, std::vector<Cell>)> write;
  std::optional<DType> mmaType;  // The operands' dtype on tensor cores, if those may be used.
  bool writesTexture = false;
  std::optional<Size> writtenColumns;  // The true N, if B has been padded to more.
  Size splits = 1;                     // The parts of split-K. Each is written as a batch of its own.
  Size scratchTaken;                   // The elements of scratch memory that split-K's partial sums take.

  int mmaK(const Limits& limits) const { return mmaType == DType::F32 ? limits.mmaSingleK : limits.mmaK; }
  Size k() const { return product(axesOfK); }
  Contraction transposed() const;
  // Whether one load gets `width` neighbouring elements of B along N.
  bool hasColumnVectors(int width) const;
};

// It is transposed if need be, so that N is what lies innermost in the output.
Contraction contractionOf(const Site& site);

// Chooses at each launch among the four below.
void lowerContraction(Lowering& out, const Contraction& contraction);
void lowerGemv(Lowering& out, const Contraction& contraction);
void lowerTiles(Lowering& out, const Contraction& contraction);
void lowerPacked(Lowering& out, const Contraction& contraction);
void lowerMma(Lowering& out, const Contraction& contraction);

bool allowsWinograd(const Site& site);
void lowerWinograd(Lowering& out);

// The fewest steps of K that are worth a split of their own.
inline constexpr int64_t kLeastSteps = 256;
// Calls `lower` for the whole of K, which would take `groups` workgroups, and for split-K. Each launch takes one of the
// two by its sizes. `turns` is how many loop iterations a thread takes for each step of K (see kMostTurns).
void withSplitK(Lowering& out, const Contraction& contraction, const Size& groups, int turns,
                void (*lower)(Lowering&, const Contraction&));

// A program that the vendor's library may replace, and another for the epilogue if there is one.
void lowerForLibrary(Lowering& out, const Contraction& contraction);

// The part of K, and the batch, that a workgroup or a team works on under split-K.
class Split {
 public:
  Split(Builder& b, const Contraction& contraction, const Size& slot);
  // K has `units` units in all. Returns the first that belongs to this split, and how many do.
  std::pair<Size, Size> shareOf(Builder& b, const Size& units) const;

  Size slot;   // The batch that is written: split number * batches + batch.
  Size batch;  // The batch that is read.

 private:
  Size number_;
  Size count_ = 1;
};

// A workgroup's tile of the result.
struct Tile {
  Tile(Workgroup& group, const Contraction& contraction, int rows, int columns);
  static Size count(const Contraction& contraction, int rows, int columns);

  int rows;
  int columns;
  Split split;
  Size down;    // The tile's number along M.
  Size across;  // The tile's number along N.

 private:
  Tile(Builder& b, const Contraction& contraction, int rows, int columns, const Shape& at)
      : rows(rows), columns(columns), split(b, contraction, at[0]), down(at[1]), across(at[2]) {}
};

// One operand's block in shared memory. Steps of K lie `pitch` elements apart. With `alongK`, it is contiguous along K
// instead, and positions along M or N lie `pitch` apart.
struct Panel {
  Array array;
  Size start;
  int pitch;
  bool alongK;

  Size at(const Size& position, const Size& step) const {
    return start + (alongK ? position * pitch + step : step * pitch + position);
  }
};

// The multiplication of two panels, in steps that each read their operands into registers first.
struct Steps {
  int count;
  std::function<Values(const Panel& rows, const Panel& columns, int step)> read;
  std::function<void(const Values& operands)> multiply;
};

// The main loop over K. It stages `schedule.depth` steps of A and B in shared memory, and calls `multiply` on them.
// With two buffers, the next steps load meanwhile. More than two serve only with `steps`, which then does the
// multiplying. Steps past the end are zeros.
void stagePanels(Workgroup& group, const Contraction& contraction, const Tile& tile, const Schedule& schedule,
                 DType stored, const std::function<void(const Panel& rows, const Panel& columns)>& multiply,
                 const Steps* steps = nullptr);

}  // namespace sol::gpu
