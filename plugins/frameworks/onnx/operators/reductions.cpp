#include <cmath>

#include "ir/library/control.h"
#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {
namespace {

using Reduction = Value (*)(Value, const Axes&);

Value reduction(Call& c, Reduction function) {
  const Value x = c[0];
  Axes axes = settled(wrapped(listed(c, "axes", 1), x.rank()));
  if (!c.flag("noop_with_empty_axes") && axes.empty()) axes = ir::axesBetween(0, x.rank());
  const Value result = function(x, axes);
  return c.flag("keepdims", true) ? result : withoutAxes(result, axes);
}

Value sum(Value x, const Axes& axes) { return total(Op::ReduceSum, x, axes); }

// For what integers have no operator for.
template <Reduction function>
Value inFloats(Value x, const Axes& axes) {
  return isFloat(x.dtype()) ? function(x, axes) : cast(function(cast(x, DType::F64), axes), x.dtype());
}

// ONNX Runtime's mean of no elements is 0.
Value meanOrZero(Value x, const Axes& axes) {
  return product(pick(x.shape(), axes)) == 0 ? sum(x, axes) : average(x, axes);
}

Value length(Value x, const Axes& axes) { return sqrt(sum(x * x, axes)); }
Value logSum(Value x, const Axes& axes) { return log(sum(x, axes)); }

Value place(Call& c, bool largest) {
  const int axis = c.axis("axis", c[0].rank(), 0);
  require(c.sizes.less(0, c[0].shape()[axis]), "it has no elements to choose from");
  const Value result = placeOfExtreme(c[0], axis, largest, c.flag("select_last_index"));
  return c.flag("keepdims", true) ? result : withoutAxes(result, {axis});
}

Value scan(Call& c, Op op) {
  return running(op, c[0], wrapped(c.integerIn(1), c[0].rank()), c.flag("exclusive"), c.flag("reverse"));
}

// Each prefix needs a shift of its own, so this goes by doubling strides, and not by a scan.
Value logCumulativeSum(Call& c) {
  Value x = c[0];
  const int axis = c.axis("axis", x.rank(), 0);
  const Size size = x.shape()[axis];
  for (int64_t stride = 1; c.sizes.less(stride, size); stride *= 2)
    x = logAddExp(x, padAxis(x, axis, stride, size, number(x, -HUGE_VAL)));
  return x;
}

Value likelihoodLoss(Call& c, Value logarithms) {
  const Value target = cast(c[1], DType::I64);
  const bool skips = c.has("ignore_index");
  const Value counts =
      skips ? ~equal(target, extent(c.graph, c.integers("ignore_index").at(0))) : scalarOf(c.graph, DType::Bool, 1);
  const Value index = checkedIndex(select(counts, target, 0), logarithms.shape()[1], false);
  const Value chosen = take(gather(logarithms, coordinatesAlong(withAxis(index, 1), 1)), 1, 0);
  const Value weight =
      select(counts, c.given(2) ? lookUp(c[2], 0, index) : broadcast(number(chosen, 1), index.shape()), 0);
  const Value losses = select(counts, -chosen * weight, 0);
  const std::string how = c.choice("reduction", "mean sum none");
  const auto all = [](Value x) { return reshape(sum(x, ir::axesBetween(0, x.rank())), {}); };
  return how == "none" ? losses : how == "sum" ? all(losses) : all(losses) / all(weight);
}

// The stable order of a matrix's columns, compared from the first row on. It sorts by each row, from the last.
Value lexicographicOrder(Value columns) {
  const Size size = columns.shape()[1];
  if (columns.shape()[0] == 1) return sortedPositions(take(columns, 0, 0), 0, false, size);
  const auto sortByRow = [&](ir::Region&, const ir::Values& order, const ir::Values& rows) {
    return ir::Values{lookUp(order[0], 0, sortedPositions(lookUp(rows[0], 0, order[0]), 0, false, size))};
  };
  return ir::scan({ramp(*columns.graph, size)}, {columns}, true, sortByRow)[0];
}

// The positions of the slices along the axis in sorted order, and which of those start a run of equal slices.
struct Runs {
  explicit Runs(Call& c)
      : x(c.has("axis") ? c[0] : reshape(c[0], {product(c[0].shape())})), axis(c.axis("axis", x.rank(), 0)) {
    require(x.rank() > 0, "a scalar has no axis");
    const Size size = x.shape()[axis];
    Axes order = ir::axesBetween(0, x.rank());
    order.erase(order.begin() + axis);
    const Size width = product(pick(x.shape(), order));
    order.push_back(axis);
    const Value columns = reshape(permute(detached(x), order), {width, size});
    sources = lexicographicOrder(columns);
    const Value sorted = lookUp(columns, 1, sources);
    const Value differs = ~equal(sorted, padAxis(sorted, 1, 1, size, number(x, 0)));
    starts = equal(ramp(c.graph, size), 0) | less(0, take(sum(cast(differs, DType::I32), {0}), 0, 0));
  }

  Value x;
  int axis;
  Value sources{};
  Value starts{};
};

Results unique(Call& c) {
  const Runs runs(c);
  const Size count = c.sizeIn(c.operands.size() - 1);
  const Size size = runs.sources.shape()[0];
  const Value starts = truePositions(c, runs.starts, count);
  const Value firsts = lookUp(runs.sources, 0, starts);
  const Value order = c.flag("sorted", true) ? ramp(c.graph, count) : sortedPositions(firsts, 0, false, count);
  const Value run = lookUp(make(Op::ScanSum, {cast(runs.starts, DType::I64)}, {0}) - 1, 0,
                           sortedPositions(runs.sources, 0, false, size));
  const Value lengths = padAxis(starts, 0, -1, count, extent(c.graph, size)) - starts;
  return {lookUp(runs.x, runs.axis, lookUp(firsts, 0, order)), lookUp(firsts, 0, order),
          lookUp(sortedPositions(order, 0, false, count), 0, run), lookUp(lengths, 0, order)};
}

}  // namespace

void addReductions(Operators& table) {
  for (const auto& [name, function] : std::initializer_list<std::pair<const char*, Reduction>>{
           {"ReduceSum", sum},
           {"ReduceMean", meanOrZero},
           {"ReduceMax", [](Value x, const Axes& axes) { return total(Op::ReduceMax, x, axes); }},
           {"ReduceMin", [](Value x, const Axes& axes) { return total(Op::ReduceMin, x, axes); }},
           {"ReduceProd", [](Value x, const Axes& axes) { return total(Op::ReduceProduct, x, axes); }},
           {"ReduceL1", [](Value x, const Axes& axes) { return sum(abs(x), axes); }},
           {"ReduceSumSquare", [](Value x, const Axes& axes) { return sum(x * x, axes); }},
           {"ReduceL2", inFloats<length>},
           {"ReduceLogSum", inFloats<logSum>},
           {"ReduceLogSumExp", inFloats<logSumExp>}})
    table.define(name, [function](Call& c) { return reduction(c, function); }, {.needs = {1}});
  table.define("ArgMax", [](Call& c) { return place(c, true); });
  table.define("ArgMin", [](Call& c) { return place(c, false); });
  table.define("CumSum", [](Call& c) { return scan(c, Op::ScanSum); }, {.needs = {1}});
  table.define("CumProd", [](Call& c) { return scan(c, Op::ScanProduct); }, {.needs = {1}});
  table.define("LogCumSumExp", logCumulativeSum);
  const auto top = [](Call& c) {
    c.ignore({"sorted"});
    const Size count = c.version < 10 ? c.integer("k", 1) : c.sizeIn(1);
    return firstInOrder(c, c[0], c.axis("axis", c[0].rank(), -1), count, c.flag("largest", true));
  };
  table.define("TopK", top, {.needs = {1}});
  table.define("Unique", unique, {.count = [](Call& c) { return trueCount(Runs(c).starts); }});
  table.define("NegativeLogLikelihoodLoss", [](Call& c) { return likelihoodLoss(c, c[0]); });
  table.define("SoftmaxCrossEntropyLoss",
               [](Call& c) { return Results{likelihoodLoss(c, logSoftmax(c[0], 1)), logSoftmax(c[0], 1)}; });
}

}  // namespace sol::onnx
