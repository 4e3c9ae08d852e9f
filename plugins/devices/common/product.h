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
    // Where that element lies in an input, if it does. Only a matmul's operands have it.
    std::function<std::optional<ir::loop::Address>(const Size& batch, const Size& position, const Size& step)> locate;
  };

  DType dtype;
  Size batches;
  Shape depths;  // The axes that are summed over, outermost first.
  Side rows;
  Side columns;
  // Each cell is at [batch, row, column].
  std::function<void(Builder&, std::vector<Cell>)> write;
  std::optional<DType> fragments;  // Of the operands, if the matrix instruction may take them.
  bool writesImage = false;
  std::optional<Size> writtenColumns;  // If the operand has been padded to more.
  Size pieces = 1;                     // Of each sum, which are written as that many times the batches.
  Size scratchTaken;                   // The elements that those take.

  int fragmentDepth(const Limits& limits) const {
    return fragments == DType::F32 ? limits.matrixSingleDepth : limits.matrixDepth;
  }
  Size depth() const { return product(depths); }
  Product transposed() const;
  // Whether one load gets `width` neighbouring columns.
  bool hasColumnVectors(int width) const;
};

// Its columns are what lies innermost in the output.
Product productOf(const Kernel& kernel, const Machine& machine);

// A side with fewer than this does not fill a tile.
inline constexpr int64_t kFewRows = 4;

// Chooses at each launch among the four below.
void lowerProduct(Lowering& out, const Product& product);
void lowerFewRows(Lowering& out, const Product& product);
void lowerTiles(Lowering& out, const Product& product);
void lowerPacked(Lowering& out, const Product& product);
void lowerFragments(Lowering& out, const Product& product);

// In a piece of a sum.
inline constexpr int64_t kLeastSteps = 256;
// Calls `lower` for the whole sums, which would take `groups` workgroups, and for pieces of them. A thread's
// loops take `turns` for each step.
void inPieces(Lowering& out, const Product& product, const Size& groups, int turns,
              void (*lower)(Lowering&, const Product&));

// A program that the vendor's library may replace, and another for the epilogue if there is one.
void lowerForLibrary(Lowering& out, const Product& product);

// One piece of one batch's sums.
class Piece {
 public:
  Piece(Builder& b, const Product& product, const Size& slot);
  // The first of the depth's `units` that are its own, and their number.
  std::pair<Size, Size> shareOf(Builder& b, const Size& units) const;

  Size slot;   // The batch that is written,
  Size batch;  // and the one that is read.

 private:
  Size number_;
  Size count_ = 1;
};

// A workgroup's tile of the result.
struct Tile {
  Tile(Workgroup& group, const Product& product, int rows, int columns);
  static Size count(const Product& product, int rows, int columns);

  int rows;
  int columns;
  Piece piece;
  Size down;  // Counting tiles.
  Size across;

 private:
  Tile(Builder& b, const Product& product, int rows, int columns, const Shape& at)
      : rows(rows), columns(columns), piece(b, product, at[0]), down(at[1]), across(at[2]) {}
};

// Where the operands of some steps of the sum lie in shared memory: step by step, `pitch` elements apart, or
// `alongDepth` position by position.
struct Panel {
  Array array;
  Size start;
  int pitch;
  bool alongDepth;

  Size at(const Size& position, const Size& step) const {
    return start + (alongDepth ? position * pitch + step : step * pitch + position);
  }
};

// Takes a tile's operands through shared memory, `schedule.depth` steps at a time, and has `multiply` use them there.
// Steps past the end are zeros.
void stagePanels(Workgroup& group, const Product& product, const Tile& tile, const Schedule& schedule, DType stored,
                 const std::function<void(const Panel& rows, const Panel& columns)>& multiply);

}  // namespace sol::gpu
