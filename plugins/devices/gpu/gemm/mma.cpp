// The tiled GEMM on tensor cores (MMA).
//
//   a workgroup of `down` x `across` subgroups (warps) takes one tile of C
//     for each `depth` steps of K: all threads copy those parts of A and B to shared memory (staging.cpp)
//       each subgroup loads fragments of A and B, and adds their products to its `rows` x `vectors` fragments of C
//
// No thread knows which elements of C it holds, so they reach the epilogue through shared memory.
#include "plugins/devices/gpu/gemm/contraction.h"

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
                                  .alongK = panel.alongK}));
  }
  return fragments;
}

// Applies the epilogue to `results`, in shared memory, which holds row number `row` of each subgroup's fragments of C.
void writeRow(Workgroup& group, const Contraction& contraction, const Tile& tile, const Schedule& s,
              const Array& results, int row) {
  constexpr int kWidth = 4;
  Builder& b = group.b;
  const int height = group.limits.mmaM;
  const Shape units{s.down, height, tile.columns / kWidth};
  b.loop(group.thread, ir::product(units), group.threads, [&](const Size& unit) {
    const Shape at = place(b, unit, units);
    const Run down = runOf(b, tile.down * tile.rows + (at[0] * s.rows + row) * height + at[1], 1, contraction.a.extent);
    const Run across = runOf(b, tile.across * units[2] + at[2], kWidth, contraction.b.extent);
    std::vector<Cell> cells;
    cells.reserve(kWidth);
    for (int i = 0; i < kWidth; ++i) {
      cells.push_back({{tile.split.slot, down.positions[0], across.positions[i]},
                       load(b, results, unit * kWidth + i, {}),
                       both(down.inside[0], across.inside[i])});
    }
    contraction.write(b, cells);
  });
}

}  // namespace

void lowerMma(Lowering& out, const Contraction& contraction) {
  const Schedule& s = out.schedule;
  const Limits& limits = out.limits;
  if (!contraction.mmaType || s.buffers == 0 || s.depth % std::max(contraction.mmaK(limits), 8) != 0)
    fail(SOL_INVALID, "the matrix instruction does not suit the device, the operands or the panels");
  const int rows = s.down * s.rows * limits.mmaM;
  const int columns = s.across * s.vectors * limits.mmaN;
  out.add(s.down * s.across * limits.subgroup, Tile::count(contraction, rows, columns), [&](Workgroup& group) {
    Builder& b = group.b;
    const Tile tile(group, contraction, rows, columns);
    const Shape own = place(b, group.thread, {s.down, s.across, limits.subgroup});
    const Value zeros =
        b.pure({.code = Code::Splat, .dtype = DType::F32, .operands = {b.real(0).id}, .fragment = Fragment::C});
    Values sums;
    while (std::ssize(sums) < int64_t{s.rows} * s.vectors) sums.push_back(b.variable(zeros));

    stagePanels(group, contraction, tile, s, *contraction.mmaType, [&](const Panel& ofRows, const Panel& ofColumns) {
      for (int step = 0; step < s.depth; step += contraction.mmaK(limits)) {
        const Values left = loadFragments(b, Fragment::A, ofRows, step, own[0] * s.rows, s.rows, limits.mmaM);
        const Values right = loadFragments(b, Fragment::B, ofColumns, step, own[1] * s.vectors, s.vectors, limits.mmaN);
        for (size_t i = 0; i < sums.size(); ++i) {
          b.assign(sums[i], b.effect({.code = Code::Mma,
                                      .dtype = DType::F32,
                                      .operands = {left[i / s.vectors].id, right[i % s.vectors].id, b.read(sums[i]).id},
                                      .fragment = Fragment::C}));
        }
      }
    });

    const Array results = group.shared(DType::F32, int64_t{s.down} * limits.mmaM * columns);
    for (int row = 0; row < s.rows; ++row) {
      for (int v = 0; v < s.vectors; ++v) {
        const Size offset = own[0] * (limits.mmaM * columns) + (own[1] * s.vectors + v) * limits.mmaN;
        b.effect({.code = Code::StoreFragment,
                  .dtype = DType::F32,
                  .operands = {b.read(sums[row * s.vectors + v]).id, b.lower(offset).id},
                  .immediate = columns,
                  .buffer = results.buffer});
      }
      group.barrier();
      writeRow(group, contraction, tile, s, results, row);
      group.barrier();
    }
  });
}

}  // namespace sol::gpu
