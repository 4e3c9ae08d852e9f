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

// Of the results in shared memory. The padding spreads a fragment's rows over the banks.
int pitchOf(const Tile& tile, const Limits& limits) { return tile.columns + (limits.processor == 0 ? 8 : 0); }

// Applies the epilogue to `results`, in shared memory, which holds row number `row` of each subgroup's fragments of C.
void writeRow(Workgroup& group, const Contraction& contraction, const Tile& tile, const Schedule& s, Array results,
              int row) {
  results.steady = true;  // Until the next barrier, which is after the loop that holds these loads.
  Builder& b = group.b;
  const int width = b.conventions().widestBytes > 0 ? 8 : 4;
  const int height = group.limits.mmaM;
  const Shape units{s.down, height, tile.columns / width};
  b.loop(group.thread, ir::product(units), group.threads, [&](const Size& unit) {
    const Shape at = place(b, unit, units);
    const Run down = runOf(b, tile.down * tile.rows + (at[0] * s.rows + row) * height + at[1], 1, contraction.a.extent);
    const Run across = runOf(b, tile.across * units[2] + at[2], width, contraction.b.extent);
    std::vector<Cell> cells;
    cells.reserve(width);
    const Size first = (at[0] * height + at[1]) * pitchOf(tile, group.limits) + at[2] * width;
    for (int i = 0; i < width; ++i) {
      cells.push_back({{tile.split.slot, down.positions[0], across.positions[i]},
                       load(b, results, first + i, {}),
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

    const auto read = [&](const Panel& ofRows, const Panel& ofColumns, int number) {
      const int step = number * contraction.mmaK(limits);
      Values operands = loadFragments(b, Fragment::A, ofRows, step, own[0] * s.rows, s.rows, limits.mmaM);
      for (const Value right :
           loadFragments(b, Fragment::B, ofColumns, step, own[1] * s.vectors, s.vectors, limits.mmaN))
        operands.push_back(right);
      return operands;
    };
    const auto multiply = [&](const Values& in) {
      for (size_t i = 0; i < sums.size(); ++i) {
        b.assign(sums[i],
                 b.effect({.code = Code::Mma,
                           .dtype = DType::F32,
                           .operands = {in[i / s.vectors].id, in[s.rows + i % s.vectors].id, b.read(sums[i]).id},
                           .fragment = Fragment::C}));
      }
    };
    const Steps steps{s.depth / contraction.mmaK(limits), read, multiply};
    const auto multiplyPanels = [&](const Panel& ofRows, const Panel& ofColumns) {
      for (int step = 0; step < steps.count; ++step) multiply(read(ofRows, ofColumns, step));
    };
    stagePanels(group, contraction, tile, s, *contraction.mmaType, multiplyPanels, &steps);

    const int pitch = pitchOf(tile, limits);
    const Array results = group.shared(DType::F32, int64_t{s.down} * limits.mmaM * pitch);
    for (int row = 0; row < s.rows; ++row) {
      for (int v = 0; v < s.vectors; ++v) {
        const Size offset = own[0] * (limits.mmaM * pitch) + (own[1] * s.vectors + v) * limits.mmaN;
        b.effect({.code = Code::StoreFragment,
                  .dtype = DType::F32,
                  .operands = {b.read(sums[row * s.vectors + v]).id, b.lower(offset).id},
                  .immediate = pitch,
                  .buffer = results.buffer});
      }
      group.barrier();
      writeRow(group, contraction, tile, s, results, row);
      group.barrier();
    }
  });
}

}  // namespace sol::gpu
