#include <algorithm>
#include <cmath>

#include "ir/library/resampling.h"
#include "plugins/frameworks/common/operators/resizing.h"
#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {
namespace {

// What happens along one axis.
struct Change {
  int axis;
  Size size;
  Value scale;       // A float32 scalar.
  double start = 0;  // These two are of the region, as shares of the input.
  double end = 1;
};

std::vector<Change> changesOf(Call& c, bool crops) {
  const Shape& shape = c.raw(0).shape();
  const Axes axes = c.has("axes") ? wrapped(c.integers("axes"), c.raw(0).rank()) : ir::axesBetween(0, c.raw(0).rank());
  std::vector<double> scales = c.has("scales") ? c.reals("scales") : c.realsIn(c.version < 11 ? 1 : 2);
  const Shape sizes = scales.empty() ? usable(c, c.sizesIn(3)) : Shape();
  require(scales.size() + sizes.size() == axes.size(), "it needs a scale or a size for each axis");
  const std::string policy = c.choice("keep_aspect_ratio_policy", "stretch not_larger not_smaller");
  std::vector<double> ratios;
  for (size_t i = 0; i < sizes.size() && policy != "stretch"; ++i)
    ratios.push_back(static_cast<double>(c.sizes.fix(sizes[i])) / static_cast<double>(c.sizes.fix(shape[axes[i]])));
  const std::vector<double> region = crops ? c.realsIn(1) : std::vector<double>();
  std::vector<Change> changes;
  for (size_t i = 0; i < axes.size(); ++i) {
    const Size& size = shape[axes[i]];
    Change& change = changes.emplace_back(Change{axes[i]});
    if (crops) std::tie(change.start, change.end) = std::pair(region.at(i), region.at(axes.size() + i));
    if (!ratios.empty()) {
      const double ratio = policy == "not_larger" ? std::ranges::min(ratios) : std::ranges::max(ratios);
      change.size = countOf(ratio * static_cast<double>(size.constant()) + 0.5);
      change.scale = scalarOf(c.graph, DType::F32, ratio);
    } else if (scales.empty()) {
      change.size = sizes[i];
      change.scale = sizes[i] == size ? scalarOf(c.graph, DType::F32, 1)
                                      : c.count(sizes[i], DType::F32) / c.count(size, DType::F32);
    } else {
      require(scales[i] > 0, "a scale is not positive");
      change.size = scaledSize(c.sizes, size, static_cast<float>(scales[i]));
      change.scale = scalarOf(c.graph, DType::F32, scales[i]);
    }
  }
  return changes;
}

// ONNX Runtime copies its input if no size changes, whatever the scales and the region are. With `sparesAxes`, it also
// leaves an axis whose scale is 1 alone. `shifts` says that sampling at that scale would move the elements.
std::vector<Change> withoutIdle(Call& c, std::vector<Change> changes, bool shifts, bool sparesAxes) {
  const auto keepsSize = [&](const Change& change) { return c.sizes.equal(change.size, c[0].shape()[change.axis]); };
  const auto isGiven = [](const Change& change) { return change.scale.node().op == Op::Constant; };
  if ((shifts || std::ranges::all_of(changes, isGiven)) && std::ranges::all_of(changes, keepsSize)) return {};
  std::erase_if(changes, [&](const Change& change) {
    const bool hasUnitScale = isGiven(change) ? change.scale.node().value.real == 1 : shifts && keepsSize(change);
    return hasUnitScale && (!shifts || sparesAxes || change.axis < 2);
  });
  return changes;
}

Value positionsOf(Call& c, const Change& change, const std::string& mode) {
  const Value place = cast(ramp(c.graph, change.size), DType::F32);
  const Value from = c.count(c.raw(0).shape()[change.axis], DType::F32);
  const Value to = c.count(change.size, DType::F32);
  const Value centred = (place + 0.5) / change.scale - 0.5;
  if (mode == "half_pixel") return centred;
  if (mode == "asymmetric") return place / change.scale;
  if (mode == "tf_half_pixel_for_nn") return (place + 0.5) / change.scale;
  if (mode == "pytorch_half_pixel") return select(equal(to, 1), 0, centred);
  if (mode == "half_pixel_symmetric") return from * 0.5 * (1 - to / (change.scale * from)) + centred;
  if (mode == "align_corners") return select(equal(to, 1), 0, place * (from - 1) / (to - 1));
  const Value span = (from - 1) * (change.end - change.start);
  return select(equal(to, 1), span * 0.5, place * span / (to - 1)) + (from - 1) * change.start;
}

// For antialiasing. A ratio of variable sizes gets the taps of the next power of 2, so that few plans serve all ratios.
void widen(Call& c, Interpolation& how, const Change& change) {
  const Size& from = c[0].shape()[change.axis];
  how.variableStretch.reset();
  if (change.scale.node().op == Op::Constant || (from.isConstant() && change.size.isConstant())) {
    how.stretch = std::max(1 / c.folding.realsOf(change.scale).front(), 1.0);
    return;
  }
  int64_t bound = 1;
  while (c.sizes.recorded(change.size) > 0 && c.sizes.less(change.size * bound, from)) bound *= 2;
  how.stretch = static_cast<double>(bound);
  how.variableStretch = larger(1 / change.scale, 1);
}

Value resize(Call& c) {
  const std::string filter = c.choice("mode", "nearest linear bilinear cubic");
  const std::string mode = c.version < 11
                               ? "asymmetric"
                               : c.choice("coordinate_transformation_mode",
                                          "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric "
                                          "tf_half_pixel_for_nn tf_crop_and_resize");
  const bool crops = mode == "tf_crop_and_resize";
  const std::string rounding = c.choice("nearest_mode", "round_prefer_floor round_prefer_ceil floor ceil");
  const bool smooths = c.flag("antialias");
  const double outside = c.real("extrapolation_value", 0);
  Interpolation how{filter == "cubic", c.real("cubic_coeff_a", -0.75), 1, c.flag("exclude_outside")};
  require(filter == "nearest" || isFloat(c[0].dtype()), "it interpolates only floats");
  Value x = c[0];
  const bool shifts = crops || mode == "tf_half_pixel_for_nn";
  for (const Change& change : withoutIdle(c, changesOf(c, crops), shifts, filter == "nearest" || crops)) {
    const Value at = positionsOf(c, change, mode);
    const Value last = c.count(x.shape()[change.axis] - 1, DType::F32);
    if (smooths) widen(c, how, change);
    // Before opset 11, growing rounds down and shrinking rounds up.
    const Value nearest = c.version < 11                     ? select(less(change.scale, 1), ceiling(at), floor(at))
                          : rounding == "floor"              ? floor(at)
                          : rounding == "ceil"               ? ceiling(at)
                          : rounding == "round_prefer_floor" ? ceiling(at - 0.5)
                                                             : floor(at + 0.5);
    x = filter == "nearest" ? picked(x, change.axis, nearest) : interpolated(x, change.axis, at, how);
    if (crops) x = select(along(less(at, 0) | less(last, at), change.axis, x.rank()), outside, x);
  }
  return x;
}

Value sampleGrid(Call& c) {
  const Value x = c[0];
  const Value grid = cast(c[1], x.dtype());
  const std::string mode = c.choice("mode", "linear bilinear nearest cubic bicubic");
  const ir::Filter filter = mode == "nearest"         ? ir::Filter::Nearest
                            : mode.ends_with("cubic") ? ir::Filter::Cubic
                                                      : ir::Filter::Linear;
  const std::string padding = c.choice("padding_mode", "zeros border reflection");
  const bool corners = c.flag("align_corners");
  require(grid.rank() == x.rank() && x.rank() > 2 && x.rank() <= 5, "its grid does not fit its input");
  c.sizes.requireEqual(grid.shape()[0], x.shape()[0]);
  const auto bound = [&](Value at, int axis) {
    if (padding == "zeros") return at;
    const Value size = c.count(x.shape()[axis], x.dtype());
    if (padding == "reflection") {
      const Value span = corners ? size - 1 : size;
      const double edge = corners ? 0 : -0.5;
      at = select(equal(span, 0), 0, span - abs(binary(Op::Rem, abs(at - edge), span * 2) - span) + edge);
    }
    return smaller(larger(at, 0), size - 1);
  };
  std::vector<Value> positions;
  for (int axis = 2; axis < x.rank(); ++axis) {
    const Value share = withAxis(take(grid, x.rank() - 1, x.rank() - 1 - axis), 1) + 1;
    const Value size = c.count(x.shape()[axis], x.dtype());
    const Value at = corners ? share * 0.5 * (size - 1) : (share * size - 1) * 0.5;
    positions.push_back(filter == ir::Filter::Cubic ? at : bound(at, axis));
  }
  return sampleAt(x, positions, filter, bound);
}

Value affineGrid(Call& c) {
  const Value theta = c[0];
  const Shape shape = usable(c, c.sizesIn(1));
  const int spatial = static_cast<int>(shape.size()) - 2;
  const bool corners = c.flag("align_corners");
  // Of [batch, ..., coordinate].
  const auto column = [&](int i) {
    Shape aligned(spatial + 2, 1);
    std::tie(aligned.front(), aligned.back()) = std::pair(theta.shape()[0], spatial);
    return c.sizes.view(take(theta, 2, i), aligned);
  };
  Value grid = column(spatial);
  for (int i = 0; i < spatial; ++i) {
    const Value place = cast(ramp(c.graph, shape[i + 2], i + 1, spatial + 2), theta.dtype()) * 2;
    const Value size = c.count(shape[i + 2], theta.dtype());
    grid = grid + ((corners ? place / larger(size - 1, 1) : (place + 1) / size) - 1) * column(spatial - 1 - i);
  }
  return grid;
}

}  // namespace

void addResampling(Operators& table) {
  table.define("Resize Upsample", resize, {.needs = {1, 2, 3}});
  table.define("GridSample", sampleGrid);
  table.define("AffineGrid", affineGrid, {.needs = {1}});
}

}  // namespace sol::onnx
