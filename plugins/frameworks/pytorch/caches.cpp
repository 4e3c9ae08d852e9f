// A KV cache as some rows of a longer buffer, which a concatenation then need not copy. docs/formats.md describes the
// two calls.
#include "ir/library/functions.h"
#include "ir/library/integers.h"
#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

constexpr double kLeastScale = 1e-36;

// In the dtype that it is stored in.
Value bufferOf(Call& c, const std::string& name) { return std::get<Value>(c.argument(name).value); }

Value rowsOf(Value rows, std::optional<Value> scales, const Size& start, const Size& count) {
  const int axis = rows.rank() - 2;
  rows.graph->assume(rows.shape().at(axis) - start - count);
  const Value part = slice(rows, axis, start, count);
  return scales ? dequantize(part, slice(*scales, axis, start, count), std::nullopt) : part;
}

std::optional<Value> scalesOf(Call& c) { return c.has("scales") ? std::optional(bufferOf(c, "scales")) : std::nullopt; }

Value cached(Call& c) { return rowsOf(bufferOf(c, "rows"), scalesOf(c), c.size("start"), c.size("length")); }

Value append(Call& c) {
  Value rows = bufferOf(c, "rows");
  std::optional<Value> scales = scalesOf(c);
  Value added = c.tensor("other");
  const int axis = rows.rank() - 2;
  require(axis >= 0 && added.rank() == rows.rank(), "the ranks differ");
  for (int i = 0; i < rows.rank(); ++i) {
    if (i != axis) c.sizes.requireEqual(added.shape()[i], rows.shape()[i]);
  }
  Shape starts(rows.rank());
  starts[axis] = c.size("start") + c.size("length");
  if (scales) {
    const Value scale = reduce(Op::ReduceMax, abs(added), {axis + 1}) / INT8_MAX;
    added = bitcast(added * (1 / larger(scale, kLeastScale)) + ir::kRounder, DType::I32);
    scales = c.updates["scales"] = update(*scales, scale, starts);
  }
  rows = c.updates["rows"] = update(rows, cast(added, rows.dtype()), starts);
  return rowsOf(rows, scales, c.size("start"), c.size("length") + added.shape()[axis]);
}

}  // namespace

void addCaches(Operators& table) {
  table.define("cached", cached);
  table.define("append", append);
}

}  // namespace sol::pytorch
