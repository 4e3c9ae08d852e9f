#include "plugins/devices/cpu/product.h"

#include <algorithm>

#include "plugins/devices/cpu/sweep.h"

namespace sol::cpu {

Product::Product(const Kernel& kernel, NodeId anchor) : kernel_(kernel), node_(kernel[anchor]) {
  const Shape& shape = node_.type.shape;
  const bool matmul = node_.op == Op::Matmul;
  const int features = matmul ? node_.type.rank() - 1 : isGradient() ? 0 : 1;
  if (matmul) batchAxes_ = ir::axesBetween(0, static_cast<int>(shapeOf(1).size()) - 2);
  rowAxes_ = {features};
  for (const int axis : kernel.outputs().front().order) {
    if (axis >= std::ssize(batchAxes_) && axis != features) columnAxes_.push_back(axis);
  }

  if (matmul) {
    batches_ = product(pick(shape, batchAxes_));
    rows_ = product(pick(shape, rowAxes_));
    channels_ = shapeOf(0).back();
  } else if (isGradient()) {
    const Size& parts = node_.attributes.end()[-2];
    batches_ = parts * node_.attributes.back();
    rows_ = shapeOf(1)[1] / node_.attributes.back();
    channels_ = product(std::span(shapeOf(1)).subspan(2)) * (parts == 1 ? shapeOf(1)[0] : 1);
  } else {
    batches_ = node_.attributes.back();
    rows_ = shape[1] / batches_;
    channels_ = shapeOf(1)[1];
    taps_ = windowOf(kernel, node_).extents;
  }
}

bool Product::hasFeaturesInnermost() const {
  Axes order = kernel_.outputs().front().order;
  std::erase_if(order, [&](int axis) { return node_.type.shape[axis] == 1; });
  return !order.empty() && order.back() == rowAxes_.back();
}

bool Product::hasOrderedColumns() const {
  Axes axes = columnAxes_;
  std::erase_if(axes, [&](int axis) { return node_.type.shape[axis] == 1; });
  return std::ranges::is_sorted(axes);
}

bool Product::weightsLieAlongChannels(int lanes) const {
  return ir::loop::probe([&](Builder& b) {
           weight(b, 0, 0, b.consecutive(taskIndex(b, INT32_MAX), channels_, lanes), Shape(taps_.size()), {lanes});
         }).irregular == 0;
}

bool Product::weightsLieAlongRows(int lanes) const {
  return ir::loop::probe([&](Builder& b) {
           weight(b, 0, b.consecutive(taskIndex(b, INT32_MAX), rows_, lanes), 0, Shape(taps_.size()), {lanes});
         }).irregular == 0;
}

bool Product::inputLiesAlongColumns(int lanes) const {
  return ir::loop::probe([&](Builder& b) {
           input(b, 0, b.consecutive(taskIndex(b, INT32_MAX), columns(), lanes), 0, Shape(taps_.size()), {lanes});
         }).irregular == 0;
}

bool Product::inputLiesAlongChannels(int lanes) const {
  return ir::loop::probe([&](Builder& b) {
           input(b, 0, 0, b.consecutive(taskIndex(b, INT32_MAX), channels_, lanes), Shape(taps_.size()), {lanes});
         }).irregular == 0;
}

Shape Product::resultAt(const Size& batch, const Size& row, const Size& column) const {
  Shape at(node_.type.shape.size());
  place(at, node_.type.shape, batchAxes_, batch);
  place(at, node_.type.shape, columnAxes_, column);
  place(at, node_.type.shape, rowAxes_, node_.op == Op::Matmul ? row : batch * rows_ + row);
  return at;
}

Shape Product::factorAt(int operand, Shape result, const Size& channel) const {
  result.end()[-1 - operand] = channel;
  return {result.end() - std::ssize(shapeOf(operand)), result.end()};
}

Shape Product::weightAt(const Size& batch, const Size& row, const Size& channel, const Shape& tap) const {
  if (node_.op == Op::Matmul) return factorAt(1, resultAt(batch, row, 0), channel);
  if (!isGradient()) {
    Shape at{batch * rows_ + row, channel};
    at.insert(at.end(), tap.begin(), tap.end());
    return at;
  }
  const Size& groups = node_.attributes.back();
  const bool inParts = batches_ != groups;
  Shape pixels = shapeOf(1);
  pixels[1] = 1;
  if (inParts) pixels[0] = 1;
  Shape at = unflatten(channel, pixels);
  if (inParts) at[0] = batch / groups;
  at[1] = (inParts ? batch % groups : batch) * rows_ + row;
  return at;
}

Value Product::weight(Builder& b, const Size& batch, const Size& row, const Size& channel, const Shape& tap,
                      const Lanes& lanes) const {
  return lanes.fill(elementOf(b, kernel_, node_.operands[1], weightAt(batch, row, channel, tap), lanes), zero(b));
}

void Product::prefetchWeight(Builder& b, const Size& batch, const Size& row, const Size& channel) const {
  if (const auto address = weightAddress(batch, row, channel, Shape(taps_.size()), true))
    prefetch(b, address->array, address->offset);
}

std::optional<ir::loop::Address> Product::weightAddress(const Size& batch, const Size& row, const Size& channel,
                                                        const Shape& tap, bool converted) const {
  return ir::loop::addressOf(kernel_, node_.operands[1], weightAt(batch, row, channel, tap), converted);
}

Shape Product::inputAt(const Size& batch, const Size& column, const Size& channel) const {
  Shape at = resultAt(batch, 0, column);
  if (node_.op == Op::Matmul) return factorAt(0, at, channel);
  const Shape strides = windowOf(kernel_, node_).strides;
  for (size_t i = 0; i < strides.size(); ++i) at[i + 2] = at[i + 2] * strides[i];
  at[1] = batch * channels_ + channel;
  return at;
}

Value Product::input(Builder& b, const Size& batch, const Size& column, const Size& channel, const Shape& tap,
                     const Lanes& lanes) const {
  Shape at = resultAt(batch, 0, column);
  Lanes live = lanes;
  if (node_.op == Op::Matmul) {
    at = factorAt(0, at, channel);
  } else if (isGradient()) {
    Shape own(at.begin() + 2, at.end());
    for (size_t i = 0; i < own.size(); ++i) own[i] = b.name(own[i], node_.type.shape[i + 2]);
    Shape position = weightAt(batch, 0, channel, {});
    position[1] = batch % node_.attributes.back() * node_.type.shape[1] + at[1];
    std::tie(at, live) = windowSource(b, kernel_, node_, position, own, lanes);
  } else {
    at[1] = batch * channels_ + channel;
    std::tie(at, live) = windowSource(b, kernel_, node_, at, tap, lanes);
  }
  return splat(live.fill(elementOf(b, kernel_, node_.operands[0], at, live), zero(b)), lanes.count);
}

void Product::write(Builder& b, const Size& batch, const Size& row, const Size& column, const Lanes& lanes,
                    Value sum) const {
  writeOutput(b, kernel_, resultAt(batch, row, column), lanes, sum);
}

}  // namespace sol::cpu
