// Each subgroup multiplies fragments with the device's matrix instruction. No thread knows which of the sums
// it holds, so they reach the epilogue through shared memory.
#include "plugins/devices/common/product.h"

namespace sol::gpu {
namespace {

using ir::loop::Fragment;

Values loadFragments(Builder& b, Fragment role, const Panel& panel, const Size& step, const Size& first, int count,
                     int length) {
  Values fragments;
  fragments.reserve(count);
  for (int i = 0; i < count; ++i) {
    fragments.push_back(b.effect({.code = Code::LoadFragment,
                                  .dtype = panel.array.dtype,
                                  .operands = {b.lower(panel.at((first + i) * length, step)).id},
                                  .immediate = panel.pitch,
                                  .buffer = panel.array.buffer,
                                  .fragment = role,
                                  .alongDepth = panel.alongDepth}));
  }
  return fragments;
}

// `results` has a row of fragments from each row of subgroups: number `row` of theirs.
void writeRow(Workgroup& group, const Product& product, const Tile& tile, const Schedule& s, const Array& results,
              int row) {
  constexpr int kWidth = 4;
  Builder& b = group.b;
  const int height = group.limits.matrixRows;
  const Shape units{s.down, height, tile.columns / kWidth};
  b.loop(group.thread, ir::product(units), group.threads, [&](const Size& unit) {
    const Shape at = place(b, unit, units);
    const Run down = runOf(b, tile.down * tile.rows + (at[0] * s.rows + row) * height + at[1], 1, product.rows.extent);
    const Run across = runOf(b, tile.across * units[2] + at[2], kWidth, product.columns.extent);
    std::vector<Cell> cells;
    cells.reserve(kWidth);
    for (int i = 0; i < kWidth; ++i) {
      cells.push_back({{tile.piece.slot, down.positions[0], across.positions[i]},
                       load(b, results, unit * kWidth + i, {}),
                       both(down.inside[0], across.inside[i])});
    }
    product.write(b, cells);
  });
}

}  // namespace

void lowerFragments(Lowering& out, const Product& product) {
  const Schedule& s = out.schedule;
  const Limits& limits = out.limits;
  if (!product.fragments || s.buffers == 0 || s.depth % std::max(product.fragmentDepth(limits), 8) != 0)
    fail(SOL_INVALID, "the matrix instruction does not suit the device, the operands or the panels");
  const int rows = s.down * s.rows * limits.matrixRows;
  const int columns = s.across * s.vectors * limits.matrixColumns;
  out.add(s.down * s.across * limits.subgroup, Tile::count(product, rows, columns), [&](Workgroup& group) {
    Builder& b = group.b;
    const Tile tile(group, product, rows, columns);
    const Shape own = place(b, group.thread, {s.down, s.across, limits.subgroup});
    const Value zeros =
        b.pure({.code = Code::Splat, .dtype = DType::F32, .operands = {b.real(0).id}, .fragment = Fragment::Sums});
    Values sums;
    while (std::ssize(sums) < int64_t{s.rows} * s.vectors) sums.push_back(b.variable(zeros));

    stagePanels(group, product, tile, s, *product.fragments, [&](const Panel& ofRows, const Panel& ofColumns) {
      for (int step = 0; step < s.depth; step += product.fragmentDepth(limits)) {
        const Values left = loadFragments(b, Fragment::Left, ofRows, step, own[0] * s.rows, s.rows, limits.matrixRows);
        const Values right =
            loadFragments(b, Fragment::Right, ofColumns, step, own[1] * s.vectors, s.vectors, limits.matrixColumns);
        for (size_t i = 0; i < sums.size(); ++i) {
          b.assign(sums[i], b.effect({.code = Code::FragmentProduct,
                                      .dtype = DType::F32,
                                      .operands = {left[i / s.vectors].id, right[i % s.vectors].id, b.read(sums[i]).id},
                                      .fragment = Fragment::Sums}));
        }
      }
    });

    const Array results = group.shared(DType::F32, int64_t{s.down} * limits.matrixRows * columns);
    for (int row = 0; row < s.rows; ++row) {
      for (int v = 0; v < s.vectors; ++v) {
        const Size offset = own[0] * (limits.matrixRows * columns) + (own[1] * s.vectors + v) * limits.matrixColumns;
        b.effect({.code = Code::StoreFragment,
                  .dtype = DType::F32,
                  .operands = {b.read(sums[row * s.vectors + v]).id, b.lower(offset).id},
                  .immediate = columns,
                  .buffer = results.buffer});
      }
      group.barrier();
      writeRow(group, product, tile, s, results, row);
      group.barrier();
    }
  });
}

}  // namespace sol::gpu
