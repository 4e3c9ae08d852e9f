// Contractions with an M below 4 (GEMV), as in decoding a token. They only stream B from global memory, so nothing is
// staged. A team of threads computes one element of C, or one vector along N: each member sums a part of K in
// registers, and the team then adds up those sums.
#include "plugins/devices/gpu/gemm/contraction.h"

namespace sol::gpu {

void lowerGemv(Lowering& out, const Contraction& contraction) {
  const bool alongK = contraction.b.liesAlongK;
  const int threads = std::max(out.schedule.team, std::min(out.limits.threads, out.limits.processor != 0 ? 16 : 128));
  const Teams teams{out.schedule.team, threads / out.schedule.team, alongK};
  int run = contraction.dtype == DType::F32 ? out.limits.vector : 1;
  while (run > 1 && (alongK ? contraction.k() : contraction.b.extent) % run != 0) run /= 2;
  const int steps = alongK ? run : 1;
  const int width = alongK ? 1 : run;
  const Shape items{contraction.splits * contraction.batches, contraction.a.extent, contraction.b.extent / width};

  out.add(threads, ceilDiv(ir::product(items), teams.count), [&](Workgroup& group) {
    Builder& b = group.b;
    const Run own = runOf(b, teams.item(group), 1, ir::product(items));
    const Shape at = place(b, own.positions[0], items);
    const Split split(b, contraction, at[0]);
    const Size runs = contraction.k() / steps;
    const auto add = [&](const Size& counter, Value total) {
      const Size first = b.name(counter, runs) * steps;
      Values left;
      Values right;
      for (int i = 0; i < run; ++i) {
        const Shape step = unflatten(first + i / width, contraction.axesOfK);
        left.push_back(contraction.a.read(b, split.batch, at[1], step, {}));
        right.push_back(contraction.b.read(b, split.batch, at[2] * width + i % width, step, {}));
      }
      return fma(join(left), join(right), total);
    };
    const auto [begin, count] = split.shareOf(b, runs);
    Values sums = lanesOf(teams.accumulate(group, Op::Add, contraction.dtype, run, begin, begin + count, add));
    for (; std::ssize(sums) > width; sums.resize(sums.size() / 2)) {
      for (size_t i = 0; i < sums.size() / 2; ++i) sums[i] = sums[i] + sums[i + sums.size() / 2];
    }
    sums = teams.combine(group, Op::Add, sums);
    const Condition leads = both(own.inside[0], below(b, teams.member(group), 1));
    std::vector<Cell> cells;
    cells.reserve(width);
    for (int i = 0; i < width; ++i) cells.push_back({{at[0], at[1], at[2] * width + i}, sums[i], leads});
    contraction.write(b, cells);
  });
}

}  // namespace sol::gpu
