// Matrix products, convolutions and their gradients, all as batches of [rows, depth] x [depth, columns].
#pragma once

#include "plugins/devices/common/lowering.h"

namespace sol::gpu {

struct Product {
  // An operand: the rows' or the columns'.
  struct Side {
    Size extent;
    bool liesAlongDepth;
    // `step` has a coordinate for each axis of the depth. It may be out of range only if `lanes` say so.
    std::function<Value(Builder&, const Size& batch, const Size& position, const Shape& step, const Lanes&)> read;
  };

  DType dtype;
  Size batches;
  Shape depths;  // The axes that are summed over, outermost first.
  Side rows;
  Side columns;
  // Each cell is at [batch, row, column].
  std::function<void(Builder&, std::vector<Cell>)> write;
  bool inFloat16 = false;  // Whether the operands may be rounded to that.
  bool writesImage = false;

  Size depth() const { return product(depths); }
  Product transposed() const;
};

// Its columns are what lies innermost in the output.
Product productOf(const Kernel& kernel, const Machine& machine);

// A side with fewer than this does not fill a tile.
inline constexpr int64_t kFewRows = 4;

// Chooses at each launch among the three below.
void lowerProduct(Lowering& out, const Product& product);
void lowerFewRows(Lowering& out, const Product& product);
void lowerTiles(Lowering& out, const Product& product);
void lowerFragments(Lowering& out, const Product& product);

// A workgroup's tile of the result.
struct Tile {
  Tile(Workgroup& group, const Product& product, int rows, int columns);
  static Size count(const Product& product, int rows, int columns);

  int rows;
  int columns;
  Size batch;
  Size down;  // Counting tiles.
  Size across;
};

// Where the operands of some steps of the sum lie in shared memory: step by step, `pitch` elements apart.
struct Panel {
  Array array;
  Size start;
  int pitch;
};

// Takes a tile's operands through shared memory, `schedule.depth` steps at a time, and has `multiply` use them there.
// Steps past the end are zeros.
void stagePanels(Workgroup& group, const Product& product, const Tile& tile, const Schedule& schedule, DType stored,
                 const std::function<void(const Panel& rows, const Panel& columns)>& multiply);

}  // namespace sol::gpu
