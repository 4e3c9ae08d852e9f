// Operators that follow the order of the elements along one dimension.
#include "plugins/frameworks/pytorch/operators/indexing.h"
#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

// Runs `body` on a tensor with at least one dimension.
Results alongAxis(Call& c, Value x, const std::function<Results(Value, int)>& body) {
  Results results = body(atLeastVector(x), c.axis("dim", x.rank(), -1));
  for (Value& result : results) result = x.rank() == 0 ? c.view(result, {}) : result;
  return results;
}

// PyTorch keeps the running total of floats in double precision.
Results accumulate(Call& c, Op op) {
  return alongAxis(c, c.promoted(), [&](Value x, int axis) {
    return cast(make(op, {cast(x, isFloat(c.dtype) && !isHalf(c.stored) ? DType::F64 : c.dtype)}, {axis}), c.dtype);
  });
}

// With the last position at which each was reached.
Results runningExtreme(Call& c, Op op) {
  return alongAxis(c, c.tensor(), [&](Value x, int axis) {
    const Value extreme = make(op, {x}, {axis});
    const Value reached = select(equal(x, extreme) | isNan(x), iota(c.graph, x.shape(), axis), 0);
    const Value positions = make(Op::ScanMax, {reached}, {axis});
    return Results{customGradient(extreme, gather(x, coordinatesAlong(positions, axis))), positions};
  });
}

// The first `count` elements in sorted order, and their positions.
Results sorted(Value x, int axis, bool descending, const Size& count) {
  x.graph->assume(count);
  x.graph->assume(x.shape()[axis] - count);
  const Value positions = sortedPositions(x, axis, descending, count);
  return {gather(x, coordinatesAlong(positions, axis)), positions};
}

Results sort(Call& c) {
  c.ignore("stable");
  return alongAxis(c, c.tensor(),
                   [&](Value x, int axis) { return sorted(x, axis, c.flag("descending"), x.shape()[axis]); });
}

// PyTorch does not say in which order it lists equal elements, or unsorted ones. Here they are sorted, and stably.
Results topK(Call& c) {
  require(c.flag("sorted", true), "with sorted=False, only PyTorch knows the order");
  return alongAxis(c, c.tensor(),
                   [&](Value x, int axis) { return sorted(x, axis, c.flag("largest", true), c.size("k")); });
}

Value differences(Call& c) {
  Value x = c.promoted();
  const int axis = c.axis("dim", x.rank(), -1);
  const int64_t times = c.integer("n", 1);
  require(times <= 1024, "its order is too high");
  for (const std::string name : {"prepend", "append"}) {
    c.ignore(name);
    require(!c.has(name) || times > 0 || !c.tracked, "with n=0, PyTorch gives the unused ends no gradient");
    if (!c.has(name) || times == 0) continue;
    const Value end = c.promoted(name);
    for (int i = 0; i < x.rank(); ++i) {
      if (i != axis) c.sizes.requireEqual(end.shape().at(i), x.shape()[i]);
    }
    x = concat(name == "prepend" ? std::vector{end, x} : std::vector{x, end}, axis);
  }
  for (int64_t i = 0; i < times && c.sizes.less(0, x.shape().at(axis)); ++i) {
    const Size count = x.shape()[axis] - 1;
    x = binary(c.dtype == DType::Bool ? Op::Xor : Op::Sub, slice(x, axis, 1, count), slice(x, axis, 0, count));
  }
  return x;
}

Value logSoftmax(Value x, int axis) {
  const Value shifted = x - detached(reduce(Op::ReduceMax, x, {axis}));
  const Value logs = shifted - log(reduce(Op::ReduceSum, exp(shifted), {axis}));
  return customGradient(logs, x - reduce(Op::ReduceSum, x * detached(exp(logs)), {axis}));
}

Value safeSoftmax(Value x, int axis) {
  const Value masked = equal(reduce(Op::ReduceMax, x, {axis}), -std::numeric_limits<double>::infinity());
  return select(masked, 0, softmax(customGradient(x, select(masked, 0, x)), axis));
}

}  // namespace

void addSequences(Operators& table) {
  table.define("cumsum", [](Call& c) { return accumulate(c, Op::ScanSum); });
  table.define("cumprod", [](Call& c) { return accumulate(c, Op::ScanProduct); });
  table.define("cummax", [](Call& c) { return runningExtreme(c, Op::ScanMax); });
  table.define("cummin", [](Call& c) { return runningExtreme(c, Op::ScanMin); });
  table.define("sort", sort);
  table.define("argsort", [](Call& c) { return sort(c)[1]; });
  table.define("topk", topK);
  table.define("diff", differences);
  for (const auto& [names, function] : {std::pair("softmax _softmax special_softmax", &softmax),
                                        std::pair("log_softmax _log_softmax special_log_softmax", &logSoftmax),
                                        std::pair("_safe_softmax", &safeSoftmax)}) {
    table.define(names, [function](Call& c) {
      c.ignore("half_to_float");
      return alongAxis(c, c.promoted(), function);
    });
  }
}

}  // namespace sol::pytorch
