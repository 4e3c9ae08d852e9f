#include "plugins/frameworks/common/operators/windows.h"

#include <cmath>

namespace sol::frontend {

Value withVariablePadding(Value x, Sweep& sweep, Value filling) {
  if (!sweep.isSame() || std::ssize(sweep.extents) != x.rank() - 2) return x;
  for (size_t i = 0; i < sweep.extents.size(); ++i) {
    const auto axis = static_cast<int>(i) + 2;
    if (sweep.padded.contains(i) || !provablyLess(0, sweep.strides[i]) || !provablyLess(1, sweep.reach(i))) continue;
    const Size both = sweep.samePadding(i, x.shape()[axis]);
    if (both.isConstant()) continue;
    const Size before = (max(both, 0) + (sweep.fit == Sweep::Fit::SameLower ? 1 : 0)) / 2;
    x = padAxis(x, axis, before, x.shape()[axis] + both, filling);
    sweep.padded.insert(i);
  }
  return x;
}

Shape Sweep::settle(Call& c, const Shape& input) {
  require(input.size() == extents.size() + 2, "its input has another number of dimensions than its window");
  Shape shape = input;
  for (size_t i = 0; i < extents.size(); ++i) {
    require(c.sizes.fix(extents[i]) > 0 && provablyLess(0, min(strides[i], dilations[i])),
            "its window, strides and dilations must be positive");
    Size& size = shape[i + 2];
    if (isSame() && !padded.contains(i)) {
      Size both = samePadding(i, size);
      if (!both.isConstant() && reach(i) != 1 && c.sizes.less(0, both)) {
        c.graph.assume(both - c.sizes.recorded(both));
        c.graph.assume(c.sizes.recorded(both) - both);
      }
      both = std::max<int64_t>(c.sizes.recorded(both), 0);
      padding[i] = (both + (fit == Fit::SameLower ? 1 : 0)) / 2;
      after[i] = both - padding[i];
      size = ceilDiv(size, strides[i]);
      continue;
    }
    const Size room = size + padding[i] + after[i] - reach(i);
    const bool isCut = clips && c.sizes.less(room, 0);
    overhangs = overhangs || isCut || fit == Fit::Ceiling;
    if (fit == Fit::Ceiling) {
      size = min(ceilDiv(room, strides[i]) + 1, ceilDiv(size + padding[i], strides[i]));
    } else {
      size = (isCut ? ceilDiv(room, strides[i]) : room / strides[i]) + 1;
    }
    require(!c.sizes.less(size, 0), "its input is smaller than its window");
  }
  return shape;
}

Value convolved(Call& c, Value x, Value weights, Sweep sweep, int64_t groups) {
  for (const Size& size : weights.shape()) c.sizes.fix(size);
  c.sizes.requireEqual(x.shape()[1], weights.shape()[1] * groups);
  x = withVariablePadding(x, sweep, number(x, 0));
  const Shape shape = sweep.settle(c, x.shape());
  return make(Op::Conv, {x, weights}, attributesOf(sweep, {groups}), shape);
}

Value pooled(Call& c, Op op, Value x, Sweep sweep) {
  if (op == Op::PoolMax && isFloat(x.dtype())) x = withVariablePadding(x, sweep, number(x, -HUGE_VAL));
  const Shape shape = sweep.settle(c, x.shape());
  return make(op, {x}, attributesOf(sweep, sweep.extents), shape);
}

Value averaged(Call& c, Value x, Sweep sweep, bool countsPadding) {
  const Value sum = pooled(c, Op::PoolSum, x, sweep);
  sweep.settle(c, x.shape());
  const Shape none(sweep.extents.size(), 0);
  if (!sweep.overhangs && (countsPadding || (sweep.padding == none && sweep.after == none)))
    return sum / c.count(product(sweep.extents), x.dtype());
  // Windows at the edges are smaller: count their elements by pooling ones.
  Shape counted{1, 1};
  for (size_t i = 0; i < none.size(); ++i)
    counted.push_back(x.shape()[i + 2] + (countsPadding ? sweep.padding[i] + sweep.after[i] : 0));
  if (countsPadding) sweep.padding = none;
  return sum / make(Op::PoolSum, {broadcast(number(x, 1), counted)}, attributesOf(sweep, sweep.extents), sum.shape());
}

// The factor is worked out once for each channel, so a convolution's epilogue gets three cheap steps.
Value standardized(Call& c, Value x, int axis, Value scale, Value bias, const ir::Moments& moments, Value epsilon) {
  const auto perChannel = [&](Value values) {
    c.sizes.requireEqual(product(values.shape()), x.shape()[axis]);
    return along(cast(values, x.dtype()), axis, x.rank());
  };
  const Value factor = c.binary(Op::Div, cast(scale, x.dtype()), sqrt(cast(moments.variance, x.dtype()) + epsilon));
  return (x - perChannel(moments.mean)) * perChannel(factor) + perChannel(bias);
}

}  // namespace sol::frontend
