#include "ir/library/calls.h"
#include "plugins/frameworks/pytorch/library.h"
#include "plugins/frameworks/pytorch/operators/windows.h"
#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

ir::Window windowOf(Call& c, const Shape& extents) {
  const auto spatial = static_cast<int>(extents.size());
  for (const Size& size : extents) c.sizes.fix(size);
  return {extents, c.perDimension("stride", spatial, 1), c.perDimension("dilation", spatial, 1),
          c.is<std::string>("padding") ? Shape(spatial, 0) : c.perDimension("padding", spatial, 0)};
}

Value forward(Call& c, Value x, Value weight, ir::Window window, int64_t groups) {
  c.sizes.requireEqual(x.shape().at(1), weight.shape().at(1) * groups);
  const bool same = c.is<std::string>("padding") && c.text("padding", "") == "same";
  for (size_t i = 0; i < window.extents.size() && same; ++i) window.padding[i] = reachOf(window, i) / 2;
  return make(Op::Conv, {x, weight}, attributesOf(window, {groups}),
              same ? x.shape() : windowedShape(c, x, window, false));
}

Value transposed(Call& c, Value x, Value weight, const ir::Window& window, int64_t groups) {
  c.sizes.requireEqual(x.shape().at(1), weight.shape()[0]);
  Shape sizes = c.perDimension("output_padding", x.rank() - 2, 0);
  for (size_t i = 0; i < sizes.size(); ++i) {
    require(provablyLess(0, min(window.strides[i], window.dilations[i])), "strides and dilations must be positive");
    sizes[i] = sizes[i] + (x.shape()[i + 2] - 1) * window.strides[i] - window.padding[i] * 2 + reachOf(window, i) + 1;
    c.graph.assume(sizes[i] - 1);
  }
  return transposedConvolution(x, weight, window, groups, sizes);
}

// `shape` is the result's.
Value inLibrary(Call& c, Value x, Value weight, ir::Window window, const Shape& shape, bool backwards) {
  x = storedAs(x, c.stored);
  const bool same = c.is<std::string>("padding") && c.text("padding", "") == "same";
  for (size_t i = 0; i < window.extents.size() && same; ++i) {
    const auto axis = static_cast<int>(i) + 2;
    window.padding[i] = reachOf(window, i) / 2;
    x = padAxis(x, axis, 0, x.shape()[axis] + reachOf(window, i) % 2, number(x, 0));
  }
  const auto extra = backwards ? std::optional(c.perDimension("output_padding", x.rank() - 2, 0)) : std::nullopt;
  const Value result = libraryConvolution(x, storedAs(weight, c.stored), window, c.integer("groups", 1), extra);
  return c.view(storedAs(result, c.dtype), shape);
}

Value convolve(Call& c, bool backwards) {
  const Value weight = c.promoted("weight");
  require(isFloat(c.dtype), "only floating-point convolution is supported");
  for (const Size& size : weight.shape()) c.sizes.fix(size);
  c.ignore("output_padding");
  const ir::Window window = windowOf(c, pick(weight.shape(), ir::axesBetween(2, weight.rank())));
  const int64_t groups = c.integer("groups", 1);
  return batched(c.promoted("input"), weight.rank() - 2, [&](Value x) {
    Value result = backwards ? transposed(c, x, weight, window, groups) : forward(c, x, weight, window, groups);
    if (usesLibrary(c, {x, weight})) result = inLibrary(c, x, weight, window, result.shape(), backwards);
    return c.has("bias") ? result + along(c.promoted("bias"), 1, x.rank()) : result;
  });
}

Value toColumns(Call& c) {
  return batched(c.tensor(), 2, [&](Value x) {
    const ir::Window window = windowOf(c, c.perDimension("kernel_size", 2, 1));
    const Shape shape = windowedShape(c, x, window, false);
    for (const int i : {1, 0}) x = patches(x, 2 + i, slideOf(window, i), shape[2 + i], number(x, 0));
    return reshape(transpose(x, 3, 4), {shape[0], shape[1] * product(window.extents), shape[2] * shape[3]});
  });
}

Value fromColumns(Call& c) {
  return batched(c.tensor(), 1, [&](Value x) {
    const ir::Window window = windowOf(c, c.perDimension("kernel_size", 2, 1));
    const Shape sizes = c.shape("output_size");
    const Shape counts = windowedShape(c, broadcast(number(x, 0), {1, 1, sizes.at(0), sizes.at(1)}), window, false);
    const Shape& taps = window.extents;
    return fold(c.view(x, {x.shape()[0], x.shape()[1] / product(taps), taps[0], taps[1], counts[2], counts[3]}), window,
                sizes);
  });
}

}  // namespace

void addConvolutions(Operators& table) {
  table.define("conv1d conv2d conv3d convolution", [](Call& c) { return convolve(c, c.flag("transposed")); });
  table.define("conv_transpose1d conv_transpose2d conv_transpose3d", [](Call& c) { return convolve(c, true); });
  table.define("im2col", toColumns);
  table.define("col2im", fromColumns);
}

}  // namespace sol::pytorch
