#include "plugins/frameworks/pytorch/operators/packing.h"

#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

// Checks that a vector's elements are positive, and that none is above the one before it.
void checkDescending(Call& c, Value x) {
  require(x.rank() == 1 && x.dtype() == DType::I64 && c.sizes.less(0, x.shape()[0]), "it needs a vector of lengths");
  const Size count = x.shape()[0];
  const Value next = ir::padAxis(x, 0, -1, count, number(x, 1));
  c.check(lessEqual(next, x));
}

// For each number from 0 to below `count`, how many of the vector's elements are above it.
Value countsAbove(Value x, const Size& count) {
  const Value above = less(ramp(*x.graph, count, 0, 2), withAxis(x, 0));
  return take(reduce(Op::ReduceSum, cast(above, DType::I64), {1}), 1, 0);
}

Results pack(Call& c) {
  const Value x = c.flag("batch_first") ? transpose(c.tensor("input"), 0, 1) : c.tensor("input");
  const Value lengths = c.tensor("lengths");
  const Shape sizes = c.tensor("sizes").shape();
  checkDescending(c, lengths);
  c.sizes.requireEqual(lengths.shape()[0], x.shape().at(1));
  c.graph.assume(x.shape()[0] - sizes.at(1));
  const Value counts = countsAbove(lengths, sizes[1]);
  return {Packing(counts, sizes[0], x.shape()[1]).packed(slice(x, 0, 0, sizes[1])), counts};
}

Results pad(Call& c) {
  const Value x = c.tensor("data");
  const Value counts = c.tensor("batch_sizes");
  const Size batch = c.size("batch");
  const Value filling = c.promoted("padding_value");
  Value padded = Packing(counts, x.shape().at(0), batch).padded(c, x, filling);
  if (const Size length = c.size("total_length"); c.sizes.less(0, length)) {
    c.graph.assume(length - counts.shape()[0]);
    padded = ir::padAxis(padded, 0, 0, length, filling);
  }
  return {c.flag("batch_first") ? transpose(padded, 0, 1) : padded, countsAbove(counts, batch)};
}

}  // namespace

Packing::Packing(Value counts, Size rows, Size batch)
    : counts_(counts), ends_(make(Op::ScanSum, {counts}, {0})), rows_(std::move(rows)), batch_(std::move(batch)) {}

Value Packing::active(int rank) const {
  return less(ramp(*counts_.graph, batch_, 1, rank), ir::along(counts_, 0, rank));
}

Value Packing::padded(Call& c, Value packed, Value filling) const {
  // If this network has packed the rows in the same way, it still has them padded, and has checked the counts.
  if (packed.node().op == Op::Gather) {
    const Value source{packed.graph, packed.node().operands.front()};
    if (source.rank() == packed.rank() + 1 && this->packed(source).id == packed.id) {
      c.sizes.requireEqual(source.shape()[0], counts_.shape()[0]);
      c.sizes.requireEqual(source.shape()[1], batch_);
      return select(active(source.rank()), source, filling);
    }
  }
  checkDescending(c, counts_);
  const Value total = take(ends_, 0, counts_.shape()[0] - 1);
  c.check(equal(take(counts_, 0, 0), extent(c.graph, batch_)) & equal(total, extent(c.graph, rows_)));
  const Value rows = withAxis(ends_ - counts_, 1) + ramp(*packed.graph, batch_, 1, 2);
  return select(active(packed.rank() + 1), ir::lookUp(packed, 0, rows), filling);
}

Value Packing::packed(Value padded) const {
  // A row's step is the number of steps that end at or before it.
  const Value zeros = broadcast(number(ends_, 0), {rows_ + 1});
  const Value marks = ir::scatter(Op::ScatterSum, zeros, broadcast(number(ends_, 1), ends_.shape()), {ends_});
  const Value steps = make(Op::ScanSum, {slice(marks, 0, 0, rows_)}, {0});
  const Value sequences = ramp(*padded.graph, rows_) - ir::lookUp(ends_ - counts_, 0, steps);
  return ir::gather(padded, ir::coordinatesInPlaceOf(padded.shape(), 0, {steps, sequences}));
}

void addPacking(Operators& table) {
  table.define("pack_sequences", pack);
  table.define("_pad_packed_sequence", pad);
}

}  // namespace sol::pytorch
