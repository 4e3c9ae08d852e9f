// Convolutions and pools.
#include <algorithm>

#include "ir/library/integers.h"
#include "ir/library/resampling.h"
#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {
namespace {

Shape spatial(Value x) { return between(x.shape(), 2, x.rank()); }

Value withBias(Call& c, Value x, size_t operand) {
  return c.given(operand) ? c.binary(Op::Add, x, along(c[operand], 1, x.rank())) : x;
}

Value convolution(Call& c) {
  const Sweep sweep = sweepOf(c, spatial(c[1]));
  return withBias(c, convolved(c, croppedToSame(c[0], sweep, true), c[1], sweep, c.integer("group", 1)), 2);
}

// im2col with each tap read at an offset of its own, by linear interpolation, and then a matmul for each group.
Value deformable(Call& c) {
  const Value x = c[0];
  const Value weights = c[1];
  for (const Size& size : weights.shape()) c.sizes.fix(size);
  const int64_t groups = c.integer("group", 1);
  const int64_t offsetGroups = c.integer("offset_group", 1);
  require(groups > 0 && offsetGroups > 0 && x.rank() > 2, "its groups or its input's dimensions do not fit");
  c.sizes.requireEqual(x.shape()[1], weights.shape()[1] * groups);
  Sweep sweep = sweepOf(c, spatial(weights));
  Shape result = sweep.settle(c, x.shape());
  result[1] = weights.shape()[0];
  const int rank = x.rank() - 2;
  const Size taps = product(sweep.extents);
  // Each group of channels that shares its offsets counts as a sample.
  const auto shaped = [&](Shape front, const Shape& back) {
    front.insert(front.begin(), x.shape()[0] * offsetGroups);
    front.insert(front.end(), back.begin(), back.end());
    return front;
  };
  const Shape places = between(result, 2, x.rank());
  const auto perPlace = [&](size_t operand, const Shape& front) {
    require(c.raw(operand).rank() == x.rank(), "its offsets or its mask have another number of dimensions");
    for (int i = 0; i < x.rank(); ++i)
      c.sizes.requireEqual(c.raw(operand).shape()[i], i == 1 ? product(front) * offsetGroups : result[i]);
    return reshape(c[operand], shaped(front, places));
  };
  const Value offsets = perPlace(2, {1, taps, rank});
  std::vector<Value> positions;
  for (int i = 0; i < rank; ++i) {
    const auto size = [&](const Size& of) { return extent(c.graph, of); };
    const Value tap = ramp(c.graph, taps, 2, rank + 3) / size(product(between(sweep.extents, i + 1, rank)));
    const Value regular = ramp(c.graph, places[i], i + 3, rank + 3) * size(sweep.strides[i]) +
                          binary(Op::Rem, tap, size(sweep.extents[i])) * size(sweep.dilations[i]) -
                          size(sweep.padding[i]);
    positions.push_back(take(offsets, 3, i) + cast(regular, x.dtype()));
  }
  const Value image = c.sizes.view(x, shaped({x.shape()[1] / offsetGroups}, spatial(x)));
  Value columns = sampleAt(image, positions, ir::Filter::Linear, [](Value position, int) { return position; });
  if (c.given(4)) columns = columns * perPlace(4, {1, taps});
  const Size depth = weights.shape()[1] * taps;
  const Value sums = matmul(c.sizes, c.sizes.view(weights, {groups, result[1] / groups, depth}),
                            reshape(columns, {x.shape()[0], groups, depth, product(places)}));
  return withBias(c, reshape(sums, result), 3);
}

Value transposed(Call& c) {
  const Value x = c[0];
  const Value weights = c[1];
  for (const Size& size : weights.shape()) c.sizes.fix(size);
  c.sizes.requireEqual(x.shape()[1], weights.shape()[0]);
  Sweep sweep = sweepOf(c, spatial(weights));
  const int rank = x.rank() - 2;
  const int64_t groups = c.integer("group", 1);
  require(groups > 0 && weights.rank() == x.rank(), "its groups or its weights' dimensions do not fit");
  const std::vector<int64_t> wanted = c.integers("output_shape");
  Shape sizes = c.perDimension("output_padding", rank, 0);
  for (int i = 0; i < rank; ++i) {
    require(provablyLess(0, min(sweep.strides[i], sweep.dilations[i])), "strides and dilations must be positive");
    const Size whole = sizes[i] + (x.shape()[i + 2] - 1) * sweep.strides[i] + sweep.reach(i);
    sizes[i] = whole - sweep.padding[i] - sweep.after[i];
    if (wanted.empty() && sweep.fit == Sweep::Fit::Floor) continue;
    // ONNX Runtime's SAME never makes the result longer than the windows reach.
    const Size same = x.shape()[i + 2] * sweep.strides[i];
    sizes[i] = !wanted.empty() ? wanted.at(wanted.size() - rank + i) : c.sizes.less(whole, same) ? whole : same;
    const Size both = std::max<int64_t>(c.sizes.fix(whole - sizes[i]), 0);
    sweep.padding[i] = (both + (sweep.fit == Sweep::Fit::SameUpper ? 0 : 1)) / 2;
  }
  usable(c, sizes);
  // Rearranged weights would have to be rearranged again in each step of training.
  const std::optional<Value> shuffled =
      groups == 1 && !c.tracked ? subPixelConvolution(x, weights, sweep, sizes) : std::nullopt;
  return withBias(c, shuffled ? *shuffled : transposedConvolution(x, weights, sweep, groups, sizes), 2);
}

Sweep poolOf(Call& c) {
  Sweep sweep = sweepOf(c, c.perDimension("kernel_shape", c.raw(0).rank() - 2, 1));
  sweep.clips = true;  // As in ONNX Runtime.
  return sweep;
}

// MaxPool's indices: the position of each largest element in the whole input.
Value placesOf(Call& c, Value x, Sweep sweep, bool columnMajor) {
  const Shape shape = sweep.settle(c, x.shape());
  const Value tap = cast(pooled(c, Op::PoolPlace, x, sweep), DType::I64);
  const auto size = [&](const Size& of) { return extent(c.graph, of); };
  const Shape plane = spatial(x);
  const auto rank = static_cast<int>(plane.size());
  Value place = (iota(c.graph, shape, 0) * size(shape[1]) + iota(c.graph, shape, 1)) * size(product(plane));
  for (int i = 0; i < rank; ++i) {
    const Value own = binary(Op::Rem, tap / size(product(between(sweep.extents, i + 1, rank))), size(sweep.extents[i]));
    const Value source =
        iota(c.graph, shape, i + 2) * size(sweep.strides[i]) + own * size(sweep.dilations[i]) - size(sweep.padding[i]);
    place = place + source * size(product(columnMajor ? between(plane, 0, i) : between(plane, i + 1, rank)));
  }
  return place;
}

Results maxPool(Call& c) {
  const Value x = isFloat(c[0].dtype()) ? c[0] : cast(c[0], DType::F32);
  const bool columnMajor = c.flag("storage_order");
  const auto largest = [&](Value image) { return pooled(c, Op::PoolMax, image, poolOf(c)); };
  // Codes are stored as u8.
  Results results = c[0].dtype() == DType::I8 ? asSigned(largest(asUnsigned(c[0]))) : largest(c[0]);
  if (c.results > 1) results.push_back(placesOf(c, x, poolOf(c), columnMajor));
  return results;
}

Value unpool(Call& c) {
  const Sweep sweep = poolOf(c);
  Shape shape = c[0].shape();
  for (size_t i = 0; i < sweep.extents.size(); ++i)
    shape[i + 2] = (shape[i + 2] - 1) * sweep.strides[i] + sweep.extents[i] - sweep.padding[i] - sweep.after[i];
  shape = usable(c, c.given(2) ? c.sizesIn(2) : shape);
  const Value places = checkedIndex(c.sizes.view(c[1], c[0].shape()), product(shape), false);
  return reshape(scatter(Op::ScatterSet, broadcast(number(c[0], 0), {product(shape)}), c[0], {places}), shape);
}

Value averagePool(Call& c) {
  const Sweep sweep = poolOf(c);
  const bool dilated = std::ranges::count(sweep.dilations, 1) != std::ssize(sweep.dilations);
  require(!c.flag("count_include_pad") || sweep.fit != Sweep::Fit::Ceiling || !dilated,
          "with dilations, ceil_mode and count_include_pad, ONNX's reference and ONNX Runtime disagree");
  const Value x = croppedToSame(c[0], sweep, false);
  // Before opset 19, ONNX Runtime counts the whole window even if it is wider than the padded input.
  if (c.flag("count_include_pad") && sweep.fit != Sweep::Fit::Ceiling && c.version < 19)
    return pooled(c, Op::PoolSum, x, sweep) / c.count(product(sweep.extents), x.dtype());
  return averaged(c, x, sweep, c.flag("count_include_pad"));
}

Value normOver(Call& c, const std::function<Value(Value)>& sum) {
  const auto p = static_cast<double>(c.integer("p", 2));
  return power(c, sum(power(c, abs(c[0]), number(c[0], p))), number(c[0], 1 / p));
}

Value fromColumns(Call& c) {
  const Shape sizes = usable(c, c.sizesIn(1));
  Sweep sweep = sweepOf(c, usable(c, c.sizesIn(2)));
  Shape image{1, 1};
  image.insert(image.end(), sizes.begin(), sizes.end());
  const Shape counts = sweep.settle(c, image);
  Shape shape{c[0].shape()[0], c[0].shape()[1] / product(sweep.extents)};
  shape.insert(shape.end(), sweep.extents.begin(), sweep.extents.end());
  shape.insert(shape.end(), counts.begin() + 2, counts.end());
  return fold(c.sizes.view(c[0], shape), sweep, sizes);
}

Results causal(Call& c) {
  const Value x = c[0];
  const Sweep sweep{{spatial(c[1]), {1}, {c.integer("dilation", 1)}, {0}}, {0}};
  const Size history = usable(c, {sweep.reach(0) - 1})[0];
  const Value all = c.given(3) ? joined(c, {c[3], x}, 2) : padAxis(x, 2, history, x.shape()[2] + history, number(x, 0));
  const Value result = withBias(c, convolved(c, all, c[1], sweep, c.sizes.fix(x.shape()[1])), 2);
  return {c.choice("activation", "none silu swish") == "none" ? result : make(Op::Silu, {result}),
          slice(all, 2, x.shape()[2], history)};
}

}  // namespace

Value croppedToSame(Value x, const Sweep& sweep, bool convolves) {
  if (!sweep.isSame()) return x;
  for (int i = 0; i < std::min<int>(x.rank() - 2, std::ssize(sweep.extents)); ++i) {
    if (!provablyLess(0, sweep.reach(i)) || !provablyLess(sweep.reach(i) + 1, sweep.strides[i])) continue;
    const Size size = x.shape()[i + 2];
    const Size spare = sweep.samePadding(i, size) * -1;
    const Size start = max(spare - (sweep.fit == Sweep::Fit::SameLower ? 1 : 0) - (convolves ? 1 : 0), 0) / 2;
    x = slice(x, i + 2, start, size - start);
  }
  return x;
}

Sweep sweepOf(Call& c, Shape extents) {
  const auto rank = static_cast<int>(extents.size());
  c.ignore({"kernel_shape"});
  const std::string mode =
      c.text("auto_pad").empty() ? "NOTSET" : c.choice("auto_pad", "NOTSET VALID SAME_UPPER SAME_LOWER");
  const Shape given = c.perDimension("pads", 2 * rank, 0);
  const Shape pads = mode == "NOTSET" ? given : Shape(given.size(), 0);
  const Sweep::Fit plain = c.flag("ceil_mode") ? Sweep::Fit::Ceiling : Sweep::Fit::Floor;
  return {{std::move(extents), c.perDimension("strides", rank, 1), c.perDimension("dilations", rank, 1),
           between(pads, 0, rank)},
          between(pads, rank, 2 * rank),
          mode == "SAME_UPPER"   ? Sweep::Fit::SameUpper
          : mode == "SAME_LOWER" ? Sweep::Fit::SameLower
                                 : plain};
}

void addConvolutions(Operators& table) {
  table.define("Conv", convolution);
  table.define("DeformConv", deformable);
  table.define("ConvTranspose", transposed);
  table.define("CausalConvWithState", causal);
  table.define("Col2Im", fromColumns, {.needs = {1, 2}});
  table.define("MaxPool", maxPool);
  table.define("MaxUnpool", unpool, {.needs = {2}});
  table.define("AveragePool", averagePool);
  table.define("LpPool", [](Call& c) {
    return normOver(c, [&](Value x) { return pooled(c, Op::PoolSum, croppedToSame(x, poolOf(c), false), poolOf(c)); });
  });
  table.unary("GlobalAveragePool", [](Value x) { return average(x, ir::axesBetween(2, x.rank())); });
  table.unary("GlobalMaxPool", [](Value x) { return total(Op::ReduceMax, x, ir::axesBetween(2, x.rank())); });
  table.define("GlobalLpPool", [](Call& c) {
    return normOver(c, [](Value x) { return total(Op::ReduceSum, x, ir::axesBetween(2, x.rank())); });
  });
}

}  // namespace sol::onnx
