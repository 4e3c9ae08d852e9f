#include "plugins/devices/cpu/product.h"

#include "plugins/devices/cpu/sweep.h"

namespace sol::cpu {

Product::Product(const Kernel& kernel, NodeId anchor)
    : kernel_(kernel), node_(kernel[anchor]), featureAxis_(conv() ? 1 : node_.type.rank() - 1) {
  const int batchRank = conv() ? 0 : static_cast<int>(weightShape().size()) - 2;
  batchAxes_ = ir::axesBetween(0, batchRank);
  for (const int axis : kernel.outputs().front().order) {
    if (axis >= batchRank && axis != featureAxis_) columnAxes_.push_back(axis);
  }
  if (conv()) taps_ = windowOf(kernel, node_).extents;
}

Size Product::batches() const { return conv() ? node_.attributes.back() : product(pick(node_.type.shape, batchAxes_)); }

Size Product::rows() const { return conv() ? node_.type.shape[1] / batches() : node_.type.shape.back(); }

Shape Product::weightAt(const Size& batch, const Size& row, const Size& channel, const Shape& tap) const {
  Shape at = conv() ? Shape{batch * rows() + row, channel} : unflatten(batch, pick(weightShape(), batchAxes_));
  const Shape rest = conv() ? tap : Shape{channel, row};
  at.insert(at.end(), rest.begin(), rest.end());
  return at;
}

Shape Product::positionOf(const Size& batch, const Size& column) const {
  Shape at(node_.type.shape.size());
  place(at, node_.type.shape, batchAxes_, batch);
  place(at, node_.type.shape, columnAxes_, column);
  return at;
}

Value Product::weight(Builder& b, const Size& batch, const Size& row, const Size& channel, const Shape& tap,
                      const Lanes& lanes) const {
  return lanes.fill(elementOf(b, kernel_, node_.operands[1], weightAt(batch, row, channel, tap), lanes), zero(b));
}

void Product::prefetchWeight(Builder& b, const Size& batch, const Size& row, const Size& channel) const {
  prefetchElement(b, kernel_, node_.operands[1], weightAt(batch, row, channel, Shape(taps_.size())));
}

Value Product::input(Builder& b, const Size& batch, const Size& column, const Size& channel, const Shape& tap,
                     const Lanes& lanes) const {
  Shape at = positionOf(batch, column);
  at[featureAxis_] = conv() ? batch * channels() + channel : channel;
  const auto [source, live] = conv() ? windowSource(b, kernel_, node_, at, tap, lanes) : std::pair(at, lanes);
  return splat(live.fill(elementOf(b, kernel_, node_.operands[0], source, live), zero(b)), lanes.count);
}

void Product::write(Builder& b, const Size& batch, const Size& row, const Size& column, const Lanes& lanes,
                    Value sum) const {
  Shape at = positionOf(batch, column);
  at[featureAxis_] = conv() ? batch * rows() + row : row;
  writeOutput(b, kernel_, at, lanes, sum);
}

}  // namespace sol::cpu
