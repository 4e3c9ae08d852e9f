// Workgroups take pieces of a long sum, where there would otherwise be too few of them. A last program adds the pieces
// in their order.
#include "plugins/devices/common/product.h"

namespace sol::gpu {
namespace {

constexpr int64_t kMostPartialSums = 1 << 26;

void addPieces(Lowering& out, const Product& product, const Array& partials, const Size& pieces) {
  const Size& columns = product.columns.extent;
  const int width = product.dtype == DType::F32 && columns % 4 == 0 && isLight(out.kernel) ? 4 : 1;
  const Shape items{product.batches, product.rows.extent, columns / width};
  out.addThreads(ir::product(items), [&](Builder& b, const Size& item) {
    const Shape at = place(b, item, items);
    const Value total = b.variable(splat(b.real(0), width));
    b.loop(b.name(pieces), [&](const Size& piece) {
      b.assign(total, b.read(total) + loadVector(b, partials, (piece * ir::product(items) + item) * width, width));
    });
    std::vector<Cell> cells;
    for (const Value sum : lanesOf(b.read(total)))
      cells.push_back({{at[0], at[1], at[2] * width + std::ssize(cells)}, sum});
    product.write(b, cells);
  });
}

}  // namespace

void inPieces(Lowering& out, const Product& product, const Size& groups, int turns,
              void (*lower)(Lowering&, const Product&)) {
  const Shape results{product.batches, product.rows.extent, product.columns.extent};
  Size wanted = min(product.depth() / kLeastSteps, out.schedule.split / max(groups, 1));
  if (out.limits.processor != 0) wanted = max(wanted, ceilDiv(product.depth(), kMostTurns / turns + 1));
  const Size pieces = min(wanted, kMostPartialSums / max(ir::product(results), 1));
  const auto split = [&] {
    const Array partials = out.scratch(product.dtype, ir::product(results) * pieces);
    Product part = product;
    part.pieces = pieces;
    part.scratchTaken = ceilDiv(partials.elements, 64) * 64;
    part.write = [&](Builder& b, const std::vector<Cell>& cells) {
      storeCells(b, cells, [&](const Cell& cell) {
        return std::pair(ir::loop::Address{partials, flatten(cell.at, results)}, cell.anchor.value_or(b.real(0)));
      });
    };
    lower(out, part);
    addPieces(out, product, partials, pieces);
  };
  out.either(pieces, 2, [&] { lower(out, product); }, split);
}

Piece::Piece(Builder& b, const Product& product, const Size& slot) : slot(slot), batch(slot) {
  if (product.pieces == 1) return;
  count_ = b.name(product.pieces);
  const Shape at = place(b, slot, {count_, product.batches});
  std::tie(number_, batch) = std::tie(at[0], at[1]);
}

std::pair<Size, Size> Piece::shareOf(Builder& b, const Size& units) const {
  if (count_ == 1) return {0, units};
  const Size each = b.name(ceilDiv(units, count_));
  const Size first = b.name(min(number_ * each, units));
  return {first, b.name(min(each, units - first))};
}

}  // namespace sol::gpu
