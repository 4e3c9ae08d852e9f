// A product with hardly any rows only streams the columns' operand. A team shares the sum for each few results.
#include "plugins/devices/common/product.h"

namespace sol::gpu {

void lowerFewRows(Lowering& out, const Product& product) {
  const bool alongDepth = product.columns.liesAlongDepth;
  const int threads = std::max(out.schedule.team, std::min(out.limits.threads, out.limits.processor != 0 ? 16 : 128));
  const Teams teams{out.schedule.team, threads / out.schedule.team, alongDepth};
  int run = product.dtype == DType::F32 ? out.limits.vector : 1;
  while (run > 1 && (alongDepth ? product.depth() : product.columns.extent) % run != 0) run /= 2;
  const int steps = alongDepth ? run : 1;
  const int width = alongDepth ? 1 : run;
  const Shape items{product.pieces * product.batches, product.rows.extent, product.columns.extent / width};

  out.add(threads, ceilDiv(ir::product(items), teams.count), [&](Workgroup& group) {
    Builder& b = group.b;
    const Run own = runOf(b, teams.item(group), 1, ir::product(items));
    const Shape at = place(b, own.positions[0], items);
    const Piece piece(b, product, at[0]);
    const Size runs = product.depth() / steps;
    const auto add = [&](const Size& counter, Value total) {
      const Size first = b.name(counter, runs) * steps;
      Values left;
      Values right;
      for (int i = 0; i < run; ++i) {
        const Shape step = unflatten(first + i / width, product.depths);
        left.push_back(product.rows.read(b, piece.batch, at[1], step, {}));
        right.push_back(product.columns.read(b, piece.batch, at[2] * width + i % width, step, {}));
      }
      return fma(join(left), join(right), total);
    };
    const auto [begin, count] = piece.shareOf(b, runs);
    Values sums = lanesOf(teams.accumulate(group, Op::Add, product.dtype, run, begin, begin + count, add));
    for (; std::ssize(sums) > width; sums.resize(sums.size() / 2)) {
      for (size_t i = 0; i < sums.size() / 2; ++i) sums[i] = sums[i] + sums[i + sums.size() / 2];
    }
    sums = teams.combine(group, Op::Add, sums);
    const Condition leads = both(own.inside[0], below(b, teams.member(group), 1));
    std::vector<Cell> cells;
    cells.reserve(width);
    for (int i = 0; i < width; ++i) cells.push_back({{at[0], at[1], at[2] * width + i}, sums[i], leads});
    product.write(b, cells);
  });
}

}  // namespace sol::gpu
