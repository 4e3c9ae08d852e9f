#include "plugins/devices/cpu/gemm/contraction.h"

#include "plugins/devices/cpu/lowering/sweep.h"

namespace sol::cpu {

Contraction::Contraction(const Site& site) : ContractionShape(site.kernel, site.anchor) {
  const bool matmul = isMatmul(node_.op);
  const int features = matmul ? node_.type.rank() - 1 : isGradient() ? 0 : 1;
  if (matmul) batchAxes_ = ir::axesBetween(0, static_cast<int>(shapeOf(1).size()) - 2);
  nAxes_ = {features};
  for (const int axis : kernel_.outputs().front().order) {
    if (axis >= std::ssize(batchAxes_) && axis != features) mAxes_.push_back(axis);
  }
  if (node_.op == Op::IntegerConv) std::ranges::sort(mAxes_);  // Its only kernel counts pixels in that order.
}

bool Contraction::isChannelsLast() const {
  Axes order = kernel_.outputs().front().order;
  std::erase_if(order, [&](int axis) { return node_.type.shape[axis] == 1; });
  return !order.empty() && order.back() == nAxes_.back();
}

bool Contraction::hasRowMajorM() const {
  Axes axes = mAxes_;
  std::erase_if(axes, [&](int axis) { return node_.type.shape[axis] == 1; });
  return std::ranges::is_sorted(axes);
}

bool Contraction::weightsLieAlongChannels(int lanes) const {
  return ir::loop::probe([&](Builder& b) {
           weight(b, 0, 0, b.consecutive(taskIndex(b, INT32_MAX), channels_, lanes), Shape(taps_.size()), {lanes});
         }).irregular == 0;
}

bool Contraction::weightsLieAlongN(int lanes) const {
  return ir::loop::probe([&](Builder& b) {
           weight(b, 0, b.consecutive(taskIndex(b, INT32_MAX), n_, lanes), 0, Shape(taps_.size()), {lanes});
         }).irregular == 0;
}

bool Contraction::inputLiesAlongM(int lanes) const {
  return ir::loop::probe([&](Builder& b) {
           input(b, 0, b.consecutive(taskIndex(b, INT32_MAX), m(), lanes), 0, Shape(taps_.size()), {lanes});
         }).irregular == 0;
}

bool Contraction::inputLiesAlongChannels(int lanes) const {
  return ir::loop::probe([&](Builder& b) {
           input(b, 0, 0, b.consecutive(taskIndex(b, INT32_MAX), channels_, lanes), Shape(taps_.size()), {lanes});
         }).irregular == 0;
}

Shape Contraction::resultAt(const Size& batch, const Size& feature, const Size& position) const {
  Shape at(node_.type.shape.size());
  place(at, node_.type.shape, batchAxes_, batch);
  place(at, node_.type.shape, mAxes_, position);
  place(at, node_.type.shape, nAxes_, isMatmul(node_.op) ? feature : batch * n_ + feature);
  return at;
}

Shape Contraction::factorAt(int operand, Shape result, const Size& channel) const {
  result.end()[-1 - operand] = channel;
  return {result.end() - std::ssize(shapeOf(operand)), result.end()};
}

Shape Contraction::weightAt(const Size& batch, const Size& feature, const Size& channel, const Shape& tap) const {
  if (isMatmul(node_.op)) return factorAt(1, resultAt(batch, feature, 0), channel);
  if (!isGradient()) {
    Shape at{batch * n_ + feature, channel};
    at.insert(at.end(), tap.begin(), tap.end());
    return at;
  }
  const Size& groups = ir::ConvView{node_}.groups();
  const bool inParts = batches_ != groups;
  Shape pixels = shapeOf(1);
  pixels[1] = 1;
  if (inParts) pixels[0] = 1;
  Shape at = unflatten(channel, pixels);
  if (inParts) at[0] = batch / groups;
  at[1] = (inParts ? batch % groups : batch) * n_ + feature;
  return at;
}

Value Contraction::weight(Builder& b, const Size& batch, const Size& feature, const Size& channel, const Shape& tap,
                          const Lanes& lanes) const {
  return lanes.fill(elementOf(b, kernel_, node_.operands[1], weightAt(batch, feature, channel, tap), lanes),
                    zeroOf(b, 1));
}

Value Contraction::weightFrom(Builder& b, Value stored, const Size& batch, const Size& feature, const Size& channel,
                              const Shape& tap, const Lanes& lanes) const {
  NodeId input = node_.operands[1];
  while (kernel_[input].op != Op::Input) input = kernel_[input].operands.front();
  const auto given = [&](NodeId id, const Shape&) { return id == input ? std::optional(stored) : std::nullopt; };
  return lanes.fill(elementOf(b, kernel_, node_.operands[1], weightAt(batch, feature, channel, tap), lanes, given),
                    zeroOf(b, 1));
}

void Contraction::prefetchWeight(Builder& b, const Size& batch, const Size& feature, const Size& channel) const {
  if (const auto address = weightAddress(batch, feature, channel, Shape(taps_.size()), true))
    prefetch(b, address->array, address->offset);
}

std::optional<ir::loop::Address> Contraction::weightAddress(const Size& batch, const Size& feature, const Size& channel,
                                                            const Shape& tap, bool converted) const {
  return ir::loop::addressOf(kernel_, node_.operands[1], weightAt(batch, feature, channel, tap), converted);
}

Shape Contraction::inputAt(const Size& batch, const Size& position, const Size& channel) const {
  Shape at = resultAt(batch, 0, position);
  if (isMatmul(node_.op)) return factorAt(0, at, channel);
  const Shape strides = windowOf(kernel_, node_).strides;
  for (size_t i = 0; i < strides.size(); ++i) at[i + 2] = at[i + 2] * strides[i];
  at[1] = batch * channels_ + channel;
  return at;
}

Value Contraction::input(Builder& b, const Size& batch, const Size& position, const Size& channel, const Shape& tap,
                         const Lanes& lanes) const {
  Shape at = resultAt(batch, 0, position);
  Lanes live = lanes;
  if (isMatmul(node_.op)) {
    at = factorAt(0, at, channel);
  } else if (isGradient()) {
    Shape own(at.begin() + 2, at.end());
    for (size_t i = 0; i < own.size(); ++i) own[i] = b.name(own[i], node_.type.shape[i + 2]);
    Shape pixel = weightAt(batch, 0, channel, {});
    pixel[1] = batch % ir::ConvView{node_}.groups() * node_.type.shape[1] + at[1];
    std::tie(at, live) = windowSource(b, kernel_, node_, pixel, own, lanes);
  } else {
    at[1] = batch * channels_ + channel;
    std::tie(at, live) = windowSource(b, kernel_, node_, at, tap, lanes);
  }
  return splat(live.fill(elementOf(b, kernel_, node_.operands[0], at, live), zeroOf(b, 0)), lanes.count);
}

void Contraction::write(Builder& b, const Size& batch, const Size& feature, const Size& position, const Lanes& lanes,
                        Value sum) const {
  writeOutput(b, kernel_, resultAt(batch, feature, position), lanes, sum);
}

}  // namespace sol::cpu
