// Operators that make tensors from sizes and numbers.
#include <cmath>

#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

Value filled(Call& c, double value) {
  c.ignore("self");
  c.ignore("stride");  // The recorder leaves those with gaps to PyTorch.
  const Shape shape = c.has("size") ? c.shape("size") : c.has("self") ? c.tensor().shape() : Shape{};
  for (const Size& size : shape) c.graph.assume(size);
  return broadcast(c.promoted(c.which({"s", "value", "fill_value"}), value), shape);
}

Value arange(Call& c) {
  if (c.is<double>("start") || c.is<double>("end") || c.is<double>("step")) {
    const double start = c.literal("start", 0);
    const double step = c.literal("step", 1);
    require(isFloat(c.dtype) || (start == std::trunc(start) && step == std::trunc(step)), "integers need whole steps");
    const int64_t count = countOf(std::ceil((c.literal("end") - start) / step));
    return cast(cast(ramp(c.graph, count), DType::F64) * step + start, c.dtype);
  }
  const Size start = c.size("start", 0);
  const int64_t step = c.sizes.fix(c.size("step", 1));
  const Size span = (c.size("end") - start) * (step < 0 ? -1 : 1);
  c.graph.assume(span);
  const Value steps = ramp(c.graph, ceilDiv(span, max(Size(step), Size(step) * -1)));
  return cast(start == 0 && step == 1 ? steps : steps * extent(c.graph, step) + extent(c.graph, start), c.dtype);
}

// Each half counts from its own end, so that both ends are exact.
Value linspace(Call& c) {
  require(isFloat(c.dtype) && !isHalf(c.stored), "only float32 and float64 are supported");
  const Size steps = c.size("steps");
  c.graph.assume(steps);
  const Value start = c.promoted("start");
  const Value end = c.promoted("end");
  const Value position = cast(ramp(c.graph, steps), DType::F64);
  const auto wide = [](Value x) { return cast(x, DType::F64); };
  const Value step = wide((end - start) / c.count(max(steps - 1, 1)));
  const Value fromEnd = wide(end) - step * (wide(extent(c.graph, steps - 1)) - position);
  return cast(select(less(position, wide(extent(c.graph, max(steps / 2, 1)))), wide(start) + step * position, fromEnd),
              c.dtype);
}

Value oneHot(Call& c) {
  const Size classes = c.size("num_classes", -1);
  require(c.sizes.less(0, classes), "without num_classes, its size depends on values");
  const Value index = c.checkedIndex(c.tensor(), classes, false);
  return cast(equal(withAxis(index, index.rank()), ramp(c.graph, classes)), c.dtype);
}

}  // namespace

void addFactories(Operators& table) {
  table.define("zeros zeros_like new_zeros zero full full_like new_full fill scalar_tensor",
               [](Call& c) { return filled(c, 0); });
  table.define("empty empty_like new_empty empty_strided new_empty_strided", [](Call& c) { return filled(c, 0); });
  table.define("ones ones_like new_ones", [](Call& c) { return filled(c, 1); });
  table.define("arange", arange);
  table.define("linspace", linspace);
  table.define("one_hot", oneHot);
  table.define("eye", [](Call& c) {
    const Size rows = c.size("n");
    const Shape shape{rows, c.size("m", rows)};
    return cast(equal(iota(c.graph, shape, 0), iota(c.graph, shape, 1)), c.dtype);
  });
}

}  // namespace sol::pytorch
