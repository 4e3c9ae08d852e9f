// Workgroups take pieces of a long sum, where there would otherwise be too few of them. A last program adds the pieces
// in their order. The vendor's library writes its sums in the same way.
#include <algorithm>

#include "plugins/devices/common/product.h"

namespace sol::gpu {
namespace {

constexpr int64_t kMostPartialSums = 1 << 26;

Product toPartials(Product product, const Array& partials, const Size& pieces) {
  const Shape results{product.batches, product.rows.extent, product.columns.extent};
  product.pieces = pieces;
  product.scratchTaken = ceilDiv(partials.elements, 64) * 64;
  product.write = [=](Builder& b, const std::vector<Cell>& cells) {
    storeCells(b, cells, [&](const Cell& cell) {
      return std::pair(ir::loop::Address{partials, flatten(cell.at, results)}, cell.anchor.value_or(b.real(0)));
    });
  };
  return product;
}

// Its buffer, and its strides as code.h has them.
std::pair<int, Shape> stridesOf(const Product& product, const Product::Side& side, DType dtype) {
  const Shape any{Size::index(0, product.batches), Size::index(1, side.extent), Size::index(2, product.depth())};
  const auto offset = [&](const Size& batch, const Size& position, const Size& step) {
    const auto address = side.locate ? side.locate(batch, position, step) : std::nullopt;
    if (!address || address->array.dtype != dtype)
      fail(SOL_INVALID, "the library takes only tensors of one dtype as they are");
    return std::pair(address->array.buffer, address->offset);
  };
  const auto [buffer, start] = offset(0, 0, 0);
  const Shape strides{start, product.batches == 1 ? 0 : offset(1, 0, 0).second - start, offset(0, 1, 0).second - start,
                      offset(0, 0, 1).second - start};
  const Size batch = product.batches == 1 ? 0 : any[0];
  if (offset(batch, any[1], any[2]).second != start + batch * strides[1] + any[1] * strides[2] + any[2] * strides[3] ||
      (strides[2] != 1 && strides[3] != 1))
    fail(SOL_INVALID, "the library takes only matrices that lie row by row or column by column");
  return {buffer, strides};
}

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
    lower(out, toPartials(product, partials, pieces));
    addPieces(out, product, partials, pieces);
  };
  out.either(pieces, 2, [&] { lower(out, product); }, split);
}

void lowerForLibrary(Lowering& out, const Product& product) {
  constexpr int64_t kSpareElements = 8 << 20;
  const auto sample = product.rows.locate ? product.rows.locate(0, 0, 0) : std::nullopt;
  if (out.limits.library == 0 || product.dtype != DType::F32 || !sample || !isFloat(sample->array.dtype))
    fail(SOL_INVALID, "the library does not suit the device or the kernel");
  const DType dtype = sample->array.dtype;
  const Shape extents{product.batches, product.rows.extent, product.columns.extent, product.depth()};
  const ir::Port& output = out.kernel.outputs().front();
  const bool direct = output.node == out.anchor && std::ranges::is_sorted(output.order);
  const Array sums{ir::loop::kScratch, DType::F32, extents[0] * extents[1] * extents[2]};
  const Product part = direct ? product : toPartials(product, sums, 1);
  const LibraryProduct call{dtype,
                            product.fragments == DType::F32 && out.limits.matrixRounds != 0,
                            extents,
                            {stridesOf(product, product.rows, dtype), stridesOf(product, product.columns, dtype)},
                            part.scratchTaken * bytesOf(DType::F32),
                            static_cast<int>(out.kernel.inputs().size()) + (direct ? 0 : 1)};
  out.scratch(DType::F32, part.scratchTaken + kSpareElements);
  (out.schedule.matrix != 0 ? lowerFragments : lowerTiles)(out, part);
  if (!out.parts.empty()) out.parts.back().product = call;
  if (!direct) addPieces(out, product, sums, 1);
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
