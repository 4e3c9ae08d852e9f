// Interpolation and grid sampling.
#include <cmath>

#include "ir/library/resampling.h"
#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

using ir::Filter;

// One dimension of an interpolation.
struct Resize {
  int axis;
  Size from;
  Size to;
  double factor = 0;  // Given by the caller, in place of to / from.
};

Size scaled(Call& c, const Size& size, double factor) {
  constexpr int64_t kDenominator = 1024;
  const double numerator = factor * kDenominator;
  if (numerator == std::floor(numerator)) return size * countOf(numerator) / kDenominator;
  return countOf(static_cast<double>(c.sizes.fix(size)) * factor);
}

std::vector<Resize> resizesOf(Call& c, Value x) {
  const int spatial = x.rank() - 2;
  require(spatial <= 3, "it has too many dimensions");
  std::vector<Resize> resizes;
  for (int i = 0; i < spatial; ++i) {
    Resize resize{i + 2, x.shape()[i + 2]};
    resize.factor = c.has("scale_factors")
                        ? std::get<double>(c.list("scale_factors").at(i).value)
                        : c.literal(spatial == 1 ? "scales" : fmt::format("scales_{}", "dhw"[3 - spatial + i]), 0);
    require(resize.factor <= 0 || resize.factor > 1.0 / kMaxElements, "its scale factor is too small");
    resize.to = c.has("output_size") ? c.shape("output_size").at(i) : scaled(c, resize.from, resize.factor);
    require(c.sizes.recorded(resize.to) > 0, "its result would be empty");
    c.graph.assume(resize.to - 1);
    // At these sizes some of PyTorch's kernels ignore the factor, and others do not.
    for (const int times : {1, 2}) {
      require(resize.factor <= 0 || resize.factor == times || !c.sizes.equal(resize.to, resize.from * times),
              "a scale factor that rounds to a whole multiple is not supported");
    }
    resizes.push_back(resize);
  }
  return resizes;
}

// The distance between two results, in elements of the input.
Value stepOf(Call& c, const Resize& resize, DType dtype) {
  const auto real = [&](const Size& size) { return cast(extent(c.graph, size), dtype); };
  if (c.flag("align_corners")) return real(resize.from - 1) / real(max(resize.to - 1, 1));
  return resize.factor > 0 ? number(real(0), 1 / resize.factor) : real(resize.from) / real(resize.to);
}

Value nearest(Call& c, double offset) {
  Value x = c.tensor(c.which({"self", "input"}));
  for (const Resize& resize : resizesOf(c, x)) {
    if (resize.to == resize.from) continue;
    const Value positions = (cast(ramp(c.graph, resize.to), DType::F32) + offset) * stepOf(c, resize, DType::F32);
    x = lookUp(x, resize.axis, cast(cast(positions, DType::I32), DType::I64));
  }
  return x;
}

Value interpolate(Call& c, Filter filter, bool smooth) {
  require(isFloat(c.dtype), "only floating point is supported");
  Value x = c.tensor(c.which({"self", "input"}));
  const bool aligned = c.flag("align_corners");
  const std::vector<Resize> resizes = resizesOf(c, x);
  // The innermost dimension needs gathers, so it goes first, when there are usually fewest elements.
  for (auto resize = resizes.rbegin(); resize != resizes.rend(); ++resize) {
    if (resize->to == resize->from) continue;
    if (smooth) {
      require(!aligned, "antialiasing with aligned corners is not supported");
      const double step = static_cast<double>(c.sizes.fix(resize->from)) / static_cast<double>(c.sizes.fix(resize->to));
      x = resampleSmoothly(x, resize->axis, resize->to, resize->factor > 0 ? 1 / resize->factor : step, filter);
      continue;
    }
    const double centre = aligned ? 0 : 0.5;
    const Value positions = (cast(ramp(c.graph, resize->to), c.dtype) + centre) * stepOf(c, *resize, c.dtype) - centre;
    x = resample(x, resize->axis, filter == Filter::Linear ? larger(positions, 0) : positions, filter);
  }
  return x;
}

Value sampleGrid(Call& c) {
  enum Padding : uint8_t { kZeros, kBorder, kReflection };
  require(!isHalf(c.stored), "PyTorch rounds its coordinates to 16 bits, which moves them to other pixels");
  const Value x = c.promoted("input");
  const Value grid = c.promoted("grid");
  require(x.rank() <= 5, "it has too many dimensions");
  c.sizes.requireEqual(x.shape().at(0), grid.shape().at(0));
  c.sizes.fix(grid.shape().back());
  const Filter filter =
      std::array{Filter::Linear, Filter::Nearest, Filter::Cubic}.at(c.integer("interpolation_mode", 0));
  const int64_t padding = c.integer("padding_mode", kZeros);
  const double margin = c.flag("align_corners") ? 0 : 0.5;
  const auto spanOf = [&](int axis) { return c.count(x.shape()[axis] - 1) + 2 * margin; };
  const auto bound = [&](Value position, int axis) {
    if (padding == kReflection) {
      const Value period = larger(spanOf(axis), 0.5) * 2;
      const Value within = abs(position + margin) - floor(abs(position + margin) / period) * period;
      position = smaller(within, period - within) - margin;
    }
    if (padding == kZeros) return position;
    const Value last = c.count(x.shape()[axis] - 1);
    const Value sloping = select(lessEqual(position, 0) | lessEqual(last, position), 0, position);
    return customGradient(smaller(larger(position, 0), last), sloping);
  };
  std::vector<Value> positions;
  for (int axis = 2; axis < x.rank(); ++axis) {
    const Value unit = withAxis(take(grid, grid.rank() - 1, x.rank() - 1 - axis), 1);
    const Value position = (unit + 1) * (spanOf(axis) * 0.5) - margin;
    positions.push_back(filter == Filter::Cubic ? position : bound(position, axis));
  }
  return sampleAt(x, positions, filter,
                  [&](Value tap, int axis) { return filter == Filter::Cubic ? bound(tap, axis) : tap; });
}

Value affineGrid(Call& c) {
  const Shape size = c.shape("size");
  const auto spatial = static_cast<int>(size.size()) - 2;
  Shape shape(spatial + 2, 1);
  shape.front() = c.tensor("theta").shape().at(0);
  shape.back() = spatial;
  const auto column = [&](int i) { return c.view(take(c.tensor("theta"), 2, i), shape); };
  Value result = column(spatial);
  for (int i = 0; i < spatial; ++i) {
    const Size& count = size[size.size() - 1 - i];
    const Value twice = cast(ramp(c.graph, count, spatial - i, spatial + 2), c.dtype) * 2 - c.count(count - 1);
    result = result + column(i) * (twice / c.count(c.flag("align_corners") ? max(count - 1, 1) : count));
  }
  return result;
}

}  // namespace

void addResampling(Operators& table) {
  table.define("upsample_nearest1d upsample_nearest2d upsample_nearest3d", [](Call& c) { return nearest(c, 0); });
  table.define("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
               [](Call& c) { return nearest(c, 0.5); });
  table.define("upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
               [](Call& c) { return interpolate(c, Filter::Linear, false); });
  table.define("upsample_bicubic2d", [](Call& c) { return interpolate(c, Filter::Cubic, false); });
  table.define("_upsample_bilinear2d_aa", [](Call& c) { return interpolate(c, Filter::Linear, true); });
  table.define("_upsample_bicubic2d_aa", [](Call& c) { return interpolate(c, Filter::Cubic, true); });
  table.define("grid_sampler grid_sampler_2d grid_sampler_3d", sampleGrid);
  table.define("affine_grid_generator", affineGrid);
}

}  // namespace sol::pytorch
