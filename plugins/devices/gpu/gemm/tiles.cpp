// The tiled GEMM of Volkov and Demmel, "Benchmarking GPUs to Tune Dense Linear Algebra" (2008).
//
//   a workgroup of `down` x `across` threads takes one tile of C
//     for each `depth` steps of K: all threads copy those parts of A and B to shared memory (staging.cpp)
//       each thread adds their outer products to its `rows` x `vectors` x `width` accumulators, in registers
//     the epilogue, from the registers
//
// With `buffers` at 0, each thread reads its operands from global memory itself, which suits a CPU's caches.
#include <numeric>

#include "plugins/devices/gpu/gemm/contraction.h"

namespace sol::gpu {
namespace {

class ThreadTile {
 public:
  ThreadTile(Workgroup& group, const Contraction& contraction, const Schedule& schedule, const Tile& tile)
      : b_(group.b),
        contraction_(contraction),
        s_(schedule),
        tile_(tile),
        own_(place(b_, group.thread, {schedule.down, schedule.across})),
        readsRowsAsVectors_(group.limits.processor == 0 && contraction.dtype == DType::F32 && schedule.rows % 4 == 0) {
    while (std::ssize(accumulators_) < int64_t{s_.rows} * s_.vectors)
      accumulators_.push_back(b_.variable(splat(b_.real(0), s_.width)));
  }

  void multiplyPanels(const Panel& rows, const Panel& columns) const {
    const int unroll = std::gcd(s_.unroll, s_.depth);
    b_.loop(s_.depth / unroll, [&](const Size& turn) {
      for (int i = 0; i < unroll; ++i) {
        const Size step = turn * unroll + i;
        Values left;
        while (std::ssize(left) < s_.rows) {
          const Size offset = rows.start + step * rows.pitch + own_[0] * s_.rows + std::ssize(left);
          for (const Value x : lanesOf(loadVector(b_, rows.array, offset, readsRowsAsVectors_ ? 4 : 1)))
            left.push_back(x);
        }
        Values right;
        for (int v = 0; v < s_.vectors; ++v)
          right.push_back(
              loadVector(b_, columns.array, columns.start + step * columns.pitch + vectorOf(v) * s_.width, s_.width));
        add(left, right);
      }
    });
  }

  // Reads the operands from global memory, with a loop for each axis of K.
  void multiplyDirectly(Shape step = {}) const {
    const Size& extent = contraction_.axesOfK[step.size()];
    step.emplace_back();
    // Split-K divides the outermost axis.
    const auto loop = [&](const Size& count, const std::function<void(const Size&)>& body) {
      if (step.size() > 1 || contraction_.splits == 1) return b_.loop(count, body);
      const auto [first, own] = tile_.split.shareOf(b_, count);
      b_.loop(first, first + own, 1, [&](const Size& position) { body(b_.name(position, count)); });
    };
    if (step.size() < contraction_.axesOfK.size()) {
      return loop(extent, [&](const Size& position) {
        step.back() = position;
        multiplyDirectly(step);
      });
    }
    int unroll = s_.unroll;
    while (extent % unroll != 0) --unroll;
    loop(extent / unroll, [&](const Size& turn) {
      for (int i = 0; i < unroll; ++i) {
        step.back() = turn * unroll + i;
        Values left;
        for (int row = 0; row < s_.rows; ++row)
          left.push_back(contraction_.a.read(b_, tile_.split.batch, rowRun(row).positions[0], step, {}));
        Values right;
        for (int v = 0; v < s_.vectors; ++v) {
          Values lanes;
          for (const Size& column : columnRun(v, contraction_.b.extent).positions)
            lanes.push_back(contraction_.b.read(b_, tile_.split.batch, column, step, {}));
          right.push_back(join(lanes));
        }
        add(left, right);
      }
    });
  }

  void writeUnrolled() const {
    for (int i = 0; i < std::ssize(accumulators_); ++i)
      write(i / s_.vectors, i % s_.vectors, b_.read(accumulators_[i]));
  }

  // Emits the epilogue for one row, in a loop. Registers cannot be indexed, so the accumulators shift up by a row.
  void writeInLoop() const {
    b_.loop(s_.rows, [&](const Size& row) {
      for (int v = 0; v < s_.vectors; ++v) write(row, v, b_.read(accumulators_[v]));
      for (size_t i = s_.vectors; i < accumulators_.size(); ++i)
        b_.assign(accumulators_[i - s_.vectors], b_.read(accumulators_[i]));
    });
  }

 private:
  // Neighbouring threads have neighbouring vectors.
  Size vectorOf(int v) const { return own_[1] + v * s_.across; }
  Run rowRun(const Size& row) const {
    return runOf(b_, tile_.down * tile_.rows + own_[0] * s_.rows + row, 1, contraction_.a.extent);
  }
  Run columnRun(int v, const Size& extent) const {
    return runOf(b_, tile_.across * (s_.across * s_.vectors) + vectorOf(v), s_.width, extent);
  }

  void add(const Values& left, const Values& right) const {
    for (size_t i = 0; i < accumulators_.size(); ++i)
      b_.assign(accumulators_[i], fma(left[i / right.size()], right[i % right.size()], b_.read(accumulators_[i])));
  }

  void write(const Size& row, int v, Value sums) const {
    const Run down = rowRun(row);
    const Run across = columnRun(v, contraction_.writtenColumns.value_or(contraction_.b.extent));
    std::vector<Cell> cells;
    cells.reserve(s_.width);
    for (int i = 0; i < s_.width; ++i) {
      cells.push_back({{tile_.split.slot, down.positions[0], across.positions[i]},
                       laneOf(sums, i),
                       both(down.inside[0], across.inside[i])});
    }
    contraction_.write(b_, cells);
  }

  Builder& b_;
  const Contraction& contraction_;
  const Schedule& s_;
  const Tile& tile_;
  Shape own_;
  bool readsRowsAsVectors_;
  Values accumulators_;
};

}  // namespace

void lowerTiles(Lowering& out, const Contraction& contraction) {
  const Schedule& s = out.schedule;
  if (s.width > (contraction.dtype == DType::F32 ? out.limits.vector : 1))
    fail(SOL_INVALID, "the device lacks vectors of {} {}", s.width, nameOf(contraction.dtype));
  const int rows = s.down * s.rows;
  const int columns = s.across * s.vectors * s.width;
  out.add(s.down * s.across, Tile::count(contraction, rows, columns), [&](Workgroup& group) {
    const Tile tile(group, contraction, rows, columns);
    const ThreadTile own(group, contraction, s, tile);
    if (s.buffers == 0) {
      own.multiplyDirectly();
    } else {
      stagePanels(group, contraction, tile, s, contraction.dtype,
                  [&](const Panel& left, const Panel& right) { own.multiplyPanels(left, right); });
    }
    if (isLight(out.kernel) && out.limits.processor == 0) return own.writeUnrolled();
    own.writeInLoop();
  });
}

}  // namespace sol::gpu
