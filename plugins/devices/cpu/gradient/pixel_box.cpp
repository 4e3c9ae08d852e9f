#include "plugins/devices/cpu/gradient/pixel_box.h"

#include "plugins/devices/cpu/conv/winograd_transforms.h"
#include "plugins/devices/cpu/gemm/words.h"
#include "plugins/devices/cpu/lowering/sweep.h"

namespace sol::cpu {
namespace {

// A box of an image is at most this wide, so that it has several lines, which share the rims of their windows.
constexpr int64_t kWidestBox = 32;

int gathersAlong(const Contraction& contraction, int operand, size_t axis, int lanes) {
  const NodeId id = contraction.node().operands[operand];
  const Shape& shape = contraction.kernel()[id].type.shape;
  const auto read = [&](Builder& b) {
    Shape at(shape.size());
    at[axis] = b.consecutive(taskIndex(b, INT32_MAX), shape[axis], lanes);
    elementOf(b, contraction.kernel(), id, at, {lanes});
  };
  return ir::loop::probe(read).irregular;
}

// Nearly equal boxes, which are filled from the last dimension.
Shape boxOf(const Shape& extents, const PixelBox::Capacity& capacity) {
  Shape box(extents.size());
  Size room = capacity.pixels;
  for (size_t axis = 1; axis < extents.size(); ++axis) room = room / capacity.granule;
  for (size_t axis = extents.size(); axis-- > 0;) {
    const int granule = axis == 0 ? 1 : capacity.granule;
    const Size units = max(ceilDiv(extents[axis], granule), 1);
    const bool isLine = axis + 1 == extents.size() && axis > 1 && extents[axis - 1] != 1;
    const Size most = max(isLine ? min(room, kWidestBox / granule) : room, 1);
    Size own = units.isConstant() && most.isConstant() ? ceilDiv(units, ceilDiv(units, most)) : min(units, most);
    if (capacity.pairs && !isLine && most != 1)
      own = min(units, own.isConstant() ? ceilDiv(own, 2) * 2 : max(most / 2 * 2, 1));
    box[axis] = own * granule;
    room = room / own;
  }
  return box;
}

Lanes within(Builder& b, const Size& coordinate, const Size& extent, Lanes lanes) {
  if (!provablyNonNegative(coordinate)) lanes = lanes.where(b.less(-1, coordinate));
  return provablyLess(coordinate, extent) ? lanes : lanes.where(b.less(coordinate, extent));
}

}  // namespace

bool isChannelsLast(const Contraction& contraction, int operand, int lanes) {
  const Shape& shape = contraction.kernel()[contraction.node().operands[operand]].type.shape;
  if (shape[1] == 1) return false;
  const int gathers = gathersAlong(contraction, operand, 1, lanes);
  return gathers == 0 || gathers < gathersAlong(contraction, operand, shape.size() - 1, lanes);
}

PixelBox::PixelBox(Builder& b, const Contraction& contraction, int lanes, const Capacity& capacity)
    : b_(b),
      c_(contraction),
      lanes_(lanes),
      capacity_(capacity),
      planeChannels_(isChannelsLast(contraction, 0, lanes) ? lanes : 1),
      planes_(ir::ceilDiv(capacity.channels, planeChannels_).constant()),
      extents_(shapeOf(1).begin() + 1, shapeOf(1).end()) {
  extents_[0] = ir::ConvView{c_.node()}.parts() == 1 ? shapeOf(1)[0] : 1;
  box_ = boxOf(extents_, capacity);
  sides_ = ir::mapped(box_, [&](const Size& side) { return b.name(side); });
  const ir::Window window = windowOf(c_.kernel(), c_.node());
  axes_.resize(box_.size());
  Size floats = planeChannels_;
  for (size_t i = box_.size(); i-- > 0;) {
    Axis& axis = axes_[i];
    if (i > 0) axis = {window.extents[i - 1], window.strides[i - 1], window.dilations[i - 1], window.padding[i - 1]};
    axis.isUnfolded = (box_[i] * axis.taps).nominal() < axis.covered(box_[i]).nominal();
    axis.pitch = b.name(floats);
    floats = ceilDiv(floats * axis.lengthOfRun(box_[i]), lanes) * lanes;
    axis.tapPitch = axis.isUnfolded ? b.name(floats) : axis.pitch * axis.dilation;
    floats = floats * axis.runs();
  }
  const Size plane = oddVectors(floats, lanes);
  const Size panel = oddVectors(pixels() * capacity.panelVectors * lanes, lanes);
  const Size gradient = plane * (planes_ + (capacity.measures ? 1 : 0));
  const Size magnitudes = gradient + panel * capacity.panels;
  scratchFloats_ = magnitudes + (capacity.measures ? ceilDiv(pixels(), lanes) * lanes : 0);
  planeFloats_ = b.name(plane);
  panelFloats_ = b.name(panel);
  gradient_ = b.name(gradient);
  magnitudes_ = b.name(magnitudes);
}

Size PixelBox::channelOffset(const Size& channel) const {
  return channel / planeChannels_ * planeFloats_ + channel % planeChannels_;
}

Size PixelBox::pixelOffset(const Shape& pixel) const {
  Size offset;
  for (size_t i = 0; i < pixel.size(); ++i)
    offset = offset + pixel[i] * axes_[i].pitch * (axes_[i].isUnfolded ? 1 : axes_[i].stride);
  return offset;
}

Size PixelBox::tapOffset(const Shape& tap) const {
  Size offset;
  for (size_t i = 0; i < tap.size(); ++i) offset = offset + tap[i] * axes_[i + 1].tapPitch;
  return offset;
}

Size PixelBox::gradientAt(const Size& panel, const Shape& pixel) const {
  return gradient_ + panel * panelFloats_ + flatten(pixel, sides_) * capacity_.panelVectors * lanes_;
}

void PixelBox::forEach(const Size& part, const Channels& ofInput, const Channels& ofGradient,
                       const std::function<void(const Shape& counts)>& body) const {
  Shape boxes;
  for (size_t i = 0; i < box_.size(); ++i) boxes.push_back(b_.name(ceilDiv(extents_[i], box_[i])));
  b_.loop(product(boxes), [&](const Size& number) {
    Shape start = unflatten(number, boxes);
    Shape counts;
    Shape filled;
    for (size_t i = 0; i < box_.size(); ++i) {
      start[i] = boxes[i] == 1 ? 0 : b_.name(start[i] * sides_[i]);
      const bool isWhole = box_[i].isConstant() && extents_[i] % box_[i] == 0;
      counts.push_back(isWhole ? box_[i] : b_.name(min(extents_[i] - start[i], sides_[i])));
      const int granule = i == 0 ? 1 : capacity_.granule;
      filled.push_back(ceilDiv(counts[i], granule) * granule);
    }
    start[0] = start[0] + part;
    copyInput(start, filled, ofInput, 0, {});
    copyGradient(start, filled, ofGradient, {});
    body(counts);
  });
}

std::pair<Value, Shape> PixelBox::pairUp(Shape counts, const Size& channels, const Size& panels) const {
  size_t axis = 0;
  while (axis + 1 < box_.size() && box_[axis] == 1) ++axis;
  const Value isEven = b_.less(counts[axis] % 2, 1);
  Shape middle(counts.size());
  middle[axis] = counts[axis] = b_.name(counts[axis] / 2);
  // In place, since each word takes the place of its first element, and the second lies after it.
  const auto pairRuns = [&](const Size& runs, const Size& first, const Size& floats, const Size& distance) {
    b_.loop(runs, [&](const Size& run) {
      b_.loop(0, floats - distance, lanes_, [&](const Size& i) {
        const Size slot = first + run * floats + i;
        storeScratch(b_, slot, pairOf(loadScratch(b_, slot, lanes_), loadScratch(b_, slot + distance, lanes_)));
      });
    });
  };
  b_.branch(isEven, [&] {
    pairRuns(ceilDiv(channels, planeChannels_), 0, planeFloats_, b_.name(pixelOffset(middle)));
    pairRuns(panels, gradient_, panelFloats_, b_.name(gradientAt(0, middle) - gradient_));
  });
  return {isEven, counts};
}

Value PixelBox::read(int operand, Shape pixel, const Size& channel, const Lanes& lanes) const {
  pixel.insert(pixel.begin() + 1, channel);
  return splat(lanes.fill(elementOf(b_, c_.kernel(), c_.node().operands[operand], pixel, lanes), b_.real(0)), lanes_);
}

// A box's lines are too short for the processor to foresee.
void PixelBox::prefetchAhead(int operand, Shape pixel, const Size& channel) const {
  if (pixel.size() > 2 && extents_.end()[-2] != 1) {
    const Axis& lines = axes_.end()[-2];
    pixel.end()[-2] = pixel.end()[-2] + (operand == 0 && lines.isUnfolded ? lines.stride : 1);
  } else {
    pixel.back() = pixel.back() + kWidestBox;
  }
  pixel.insert(pixel.begin() + 1, channel);
  for (const NodeId source : sourcesOf(c_.kernel(), {c_.node().operands[operand]}))
    prefetchElement(b_, c_.kernel(), source, pixel);
}

Value PixelBox::copyPixel(int operand, const Cursor& at, const Channels& channels, const Size& vectors,
                          const std::function<Size(const Size& vector)>& slotOf) const {
  const Value zeros = splat(b_.real(0), lanes_);
  const Value magnitude = b_.variable(zeros);
  const auto clear = [&](const Size& first) {
    b_.loop(first, vectors, 1, [&](const Size& vector) { storeScratch(b_, slotOf(vector), zeros); });
  };
  const auto copy = [&] {
    const auto copyVector = [&](const Size& vector, bool isPartial) {
      const Size channel = b_.consecutive(channels.first + vector * lanes_, shapeOf(operand)[1], lanes_);
      Lanes lanes{lanes_};
      if (isPartial) lanes.mask = b_.less(channel, channels.first + channels.count);
      prefetchAhead(operand, at.source, channels.first + vector * lanes_);
      const Value value = read(operand, at.source, channel, lanes);
      storeScratch(b_, slotOf(vector), value);
      if (capacity_.measures) b_.assign(magnitude, b_.read(magnitude) + compute(Op::Abs, {value}));
    };
    const Size whole = b_.name(channels.count / lanes_);
    b_.loop(whole, [&](const Size& vector) { copyVector(vector, false); });
    b_.ifLess(0, channels.count % lanes_, [&] { copyVector(whole, true); });
    if (const Size used = ceilDiv(channels.count, lanes_); used != vectors) clear(b_.name(used));
  };
  if (at.inside.mask) {
    b_.branch(*at.inside.mask, copy, [&] { clear(0); });
  } else {
    copy();
  }
  return b_.read(magnitude);
}

void PixelBox::copyInput(const Shape& start, const Shape& counts, const Channels& channels, size_t axis,
                         const Cursor& at) const {
  if (axis == axes_.size()) {
    const auto slotOf = [&](const Size& vector) { return at.slot + vector * planeFloats_; };
    const Value magnitude = copyPixel(0, at, channels, ceilDiv(channels.count, lanes_), slotOf);
    if (capacity_.measures) storeScratch(b_, at.slot + magnitudeOffset(), magnitude);
    return;
  }
  const Axis& along = axes_[axis];
  const Size& extent = shapeOf(0)[axis == 0 ? 0 : axis + 1];
  const Size length = b_.name(along.lengthOfRun(counts[axis]));
  const bool staysInside = axis == 0 || (along.padding == 0 && capacity_.granule == 1 &&
                                         provablyNonNegative(extent - along.covered(extents_[axis])));
  b_.loop(along.runs(), [&](const Size& run) {
    const auto moved = [&](const Size& index, const Size& first, const Lanes& lanes) {
      Cursor next{at.source, at.slot + run * along.tapPitch + first * along.pitch, lanes};
      const Size coordinate = start[axis] * along.stride - along.padding + run * along.dilation +
                              index * (along.isUnfolded ? along.stride : 1);
      next.source.push_back(coordinate);
      if (!staysInside) next.inside = within(b_, coordinate, extent, lanes);
      return next;
    };
    if (planeChannels_ > 1 || axis + 1 < axes_.size()) {
      b_.loop(length, [&](const Size& i) { copyInput(start, counts, channels, axis + 1, moved(i, i, at.inside)); });
      return;
    }
    b_.loop(channels.count, [&](const Size& channel) {
      b_.loop(0, length, lanes_, [&](const Size& first) {
        const Size index = b_.consecutive(first, Size::symbol(-1), lanes_);
        const Cursor next = moved(index, first, Lanes{lanes_, at.inside.mask}.where(b_.less(index, length)));
        storeScratch(b_, next.slot + channelOffset(channel),
                     read(0, next.source, channels.first + channel, next.inside));
      });
    });
  });
}

void PixelBox::copyGradient(const Shape& start, const Shape& counts, const Channels& channels, Shape pixel) const {
  if (const size_t axis = pixel.size(); axis < counts.size()) {
    pixel.emplace_back();
    b_.loop(b_.name(counts[axis]), [&](const Size& i) {
      pixel.back() = i;
      copyGradient(start, counts, channels, pixel);
    });
    return;
  }
  Cursor at;
  for (size_t i = 0; i < pixel.size(); ++i) {
    at.source.push_back(start[i] + pixel[i]);
    if (i > 0 && extents_[i] % capacity_.granule != 0) at.inside = within(b_, at.source[i], extents_[i], at.inside);
  }
  const int each = capacity_.panelVectors;
  const auto slotOf = [&](const Size& vector) { return gradientAt(vector / each, pixel) + vector % each * lanes_; };
  const Value magnitude = copyPixel(1, at, channels, ceilDiv(ceilDiv(channels.count, lanes_), each) * each, slotOf);
  if (capacity_.measures) storeScratch(b_, gradientMagnitudeAt(pixel), horizontal(Op::Add, magnitude));
}

}  // namespace sol::cpu
