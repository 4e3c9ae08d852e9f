// Order statistics, which select elements by their ranks and sort nothing. NaN is the largest number.
#include "plugins/frameworks/pytorch/operators/indexing.h"
#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

// PyTorch refuses the quantiles of more elements.
constexpr int64_t kMostForQuantiles = 1 << 24;

// The operand as a tensor with at least one dimension, and the axis. Without "dim", all elements are one row.
std::pair<Value, int> rowsOf(Call& c) {
  const Value x = c.has("dim") ? atLeastVector(c.tensor()) : c.view(c.tensor(), {-1});
  const int axis = c.axis("dim", x.rank(), -1);
  c.graph.assume(x.shape()[axis] - 1);
  return {x, axis};
}

Value rankOf(Value x, const Size& rank) { return reshape(extent(*x.graph, rank), Shape(x.rank(), 1)); }

Value countNumbers(Value x, int axis) { return reduce(Op::ReduceSum, cast(~isNan(x), DType::I64), {axis}); }

// The elements at these positions, and the positions.
Results picked(Call& c, Value x, int axis, Value positions) {
  Results found{gather(x, coordinatesAlong(positions, axis)), positions};
  const bool keeps = c.flag("keepdim") && c.tensor().rank() > 0;
  for (Value& value : found) value = keeps ? value : take(value, axis, 0);
  return found;
}

// The lower of the middle two. Unless NaN is skipped, the first one wins.
Results median(Call& c, bool skipsNan) {
  const auto [x, axis] = rowsOf(c);
  const Value none = extent(c.graph, x.shape()[axis]);
  const Value middle = skipsNan ? larger(countNumbers(x, axis) - 1, 0) / 2 : rankOf(x, (x.shape()[axis] - 1) / 2);
  Value position = ir::rankedPositions(x, axis, middle);
  if (!skipsNan && isFloat(x.dtype())) {
    const Value firstNan = reduce(Op::ReduceMin, select(isNan(x), iota(c.graph, x.shape(), axis), none), {axis});
    position = select(less(firstNan, none), firstNan, position);
  }
  Results results = picked(c, x, axis, position);
  if (c.has("dim")) return results;
  // Here, ties share the gradient.
  const Value ties = cast(equal(x, results[0]) | (isNan(x) & isNan(results[0])), c.dtype);
  const Value shared = reduce(Op::ReduceSum, select(equal(ties, 0), 0, x), {0}) / reduce(Op::ReduceSum, ties, {0});
  return customGradient(results[0], reshape(shared, {}));
}

// PyTorch does not say which of several equal elements it picks. Here it is the one that a stable sort would.
Results kthValue(Call& c) {
  const Value x = atLeastVector(c.tensor());
  const int axis = c.axis("dim", x.rank(), -1);
  const Size k = c.size("k");
  c.graph.assume(k - 1);
  c.graph.assume(x.shape()[axis] - k);
  return picked(c, x, axis, ir::rankedPositions(x, axis, rankOf(x, k - 1)));
}

// As in PyTorch, the ranks are worked out in the operand's dtype, and a row with a NaN takes its last element.
Value quantile(Call& c, bool skipsNan) {
  const auto [x, axis] = rowsOf(c);
  const Size length = x.shape()[axis];
  require(c.sizes.less(length, kMostForQuantiles + 1), "it has too many elements");
  const Value given = c.promoted("q");
  c.check(lessEqual(0, given) & lessEqual(given, 1));
  const Value q = ir::along(given, axis, x.rank());
  const Value numbers = cast(countNumbers(x, axis), x.dtype());
  const Value last = c.count(length - 1);
  const Value ranks = skipsNan ? larger(q * (numbers - 1), 0) : select(lessEqual(numbers, last), last, q * last);
  const std::string how = c.text("interpolation", "linear");
  const auto at = [&, x = x, axis = axis](Value whole) {
    return gather(x, coordinatesAlong(ir::rankedPositions(x, axis, cast(whole, DType::I64)), axis));
  };
  const Value below = make(Op::Floor, {ranks});
  const Value above = -make(Op::Floor, {-ranks});
  Value found = at(how == "higher" ? above : how == "nearest" ? make(Op::Round, {ranks}) : below);
  if (how == "linear" || how == "midpoint") {
    const Value weight = how == "linear" ? ranks - below : number(ranks, 0.5);
    const Value gap = at(above) - found;
    found = select(less(weight, 0.5), found + weight * gap, at(above) - gap * (1 - weight));
  }

  // The quantiles' own dimension comes first.
  Shape shape = x.shape();
  shape[axis] = 1;
  if (!c.flag("keepdim")) shape.erase(shape.begin() + axis);
  if (c.flag("keepdim") && (!c.has("dim") || c.tensor().rank() == 0)) shape.assign(c.tensor().rank(), 1);
  shape.insert(shape.begin(), given.shape().begin(), given.shape().end());
  return reshape(permute(found, ir::withAxisAt(x.rank(), axis, 0)), shape);
}

}  // namespace

void addSelections(Operators& table) {
  table.define("median", [](Call& c) { return median(c, false); });
  table.define("nanmedian", [](Call& c) { return median(c, true); });
  table.define("kthvalue", kthValue);
  table.define("quantile", [](Call& c) { return quantile(c, false); });
  table.define("nanquantile", [](Call& c) { return quantile(c, true); });
}

}  // namespace sol::pytorch
