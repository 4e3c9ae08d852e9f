#include "plugins/devices/cpu/gemm/im2col.h"

#include "plugins/devices/cpu/gemm/pairs.h"

namespace sol::cpu {
namespace {

// Longer columns count as this long. A block of them fits no cache anyway, and smaller blocks would reload B more
// often.
constexpr int64_t kLongestColumn = 8192;

Size reachOf(const ir::Window& window, size_t axis) { return (window.extents[axis] - 1) * window.dilations[axis] + 1; }

std::span<const Size> rest(const Shape& shape) { return std::span(shape).subspan(shape.empty() ? 0 : 1); }

}  // namespace

Im2col::Im2col(const Contraction& contraction, DType working, int lanes, bool paired, Size scratch)
    : c_(contraction),
      lanes_(lanes),
      paired_(paired),
      channelAxis_(contraction.node().op == Op::Conv ? 1 : contraction.node().type.rank() - 1),
      channels_(contraction.channels() / (paired ? 2 : 1)),
      scratch_(std::move(scratch)) {
  const Kernel& kernel = c_.kernel();
  const NodeId input = c_.node().operands[0];
  const Shape& shape = kernel[input].type.shape;
  bool pointwise = ir::product(c_.taps()) == 1;
  if (c_.node().op == Op::Conv) {
    const ir::Window window = windowOf(kernel, c_.node());
    const Shape outputs(c_.node().type.shape.begin() + 2, c_.node().type.shape.end());
    Shape padded;
    for (size_t i = 0; i < outputs.size(); ++i) {
      padded.push_back((outputs[i] - 1) * window.strides[i] + reachOf(window, i));
      pointwise = pointwise && window.padding[i] == 0 && provablyNonNegative(shape[i + 2] - padded[i]);
    }
    if (!pointwise) std::tie(window_, outputs_, padded_) = std::tie(window, outputs, padded);
  }
  const auto addressOf = [&](const Size& channel) {
    return plainAddress(c_.inputAt(Size::index(0, c_.batches()), Size::index(1, c_.m()), channel * (paired ? 2 : 1)),
                        working);
  };
  // Channels that come of flattening an image would each cost divisions.
  const Size channel = Size::index(2, channels_);
  const auto [any, first, second] = std::tuple(addressOf(channel), addressOf(0), addressOf(1));
  copied_ = !pointwise || !any || !first || !second ||
            any->offset != first->offset + channel * (second->offset - first->offset);

  const auto irregular = [&](size_t axis) {
    return ir::loop::probe([&](Builder& b) {
             Shape at(shape.size());
             at[axis] = b.consecutive(taskIndex(b, INT32_MAX), shape[axis], lanes);
             elementOf(b, kernel, input, at, {lanes});
           })
        .irregular;
  };
  planar_ = padded_.size() > 1 && (channels_ == 1 || irregular(shape.size() - 1) < irregular(1));
  const auto inVectors = [&](const Size& count) { return ceilDiv(count, lanes) * lanes; };
  if (planar_) {
    pixelStride_ = 1;
    channelStride_ = ir::product(rest(padded_)) + lanes;
    lineFloats_ = channelStride_ * channels_;
  } else {
    // Pixels that lie a multiple of 1 KiB apart would crowd into a few sets of the cache.
    pixelStride_ = inVectors(channels_) + (channels_ % 256 == 0 ? 16 : 0);
    channelStride_ = 1;
    lineFloats_ = pixelStride_ * ir::product(rest(padded_));
  }
}

Size Im2col::scratchFloats(const Size& columns) const {
  if (!copied_) return 0;
  Size lines = columns;
  if (!padded_.empty()) {
    lines = columns / max(product(rest(outputs_)), 1) + 2;
    lines = lines * window_.strides[0] + (lines / max(outputs_[0], 1) + 2) * reachOf(window_, 0);
  }
  return ceilDiv(lines * lineFloats_, lanes_) * lanes_;
}

int64_t Im2col::floatsPerColumn() const {
  const int64_t floats = std::max<int64_t>((channels_ * product(window_.strides)).nominal(), 1);
  return copied_ ? floats : std::min(floats, kLongestColumn);
}

Shape Im2col::cornerOf(const Size& column) const {
  if (padded_.empty()) return {column};
  const Shape at = c_.resultAt(0, 0, column);
  Shape corner;
  for (size_t i = 0; i < padded_.size(); ++i) corner.push_back(at[i + 2] * window_.strides[i]);
  corner[0] = corner[0] + at[0] * padded_[0];
  return corner;
}

Size Im2col::slotOf(const Shape& place, const Size& channel) const {
  return place[0] * lineFloats_ + flatten(rest(place), rest(padded_)) * pixelStride_ + channel * channelStride_;
}

std::optional<ir::loop::Address> Im2col::plainAddress(Shape at, DType working) const {
  const auto address = ir::loop::addressOf(c_.kernel(), c_.node().operands[0], at);
  if (!paired_) return address && address->array.dtype == working ? address : std::nullopt;
  at[channelAxis_] = at[channelAxis_] + 1;
  return pairAddress(address, ir::loop::addressOf(c_.kernel(), c_.node().operands[0], at));
}

Value Im2col::read(Builder& b, Shape at, const Lanes& lanes) const {
  if (const auto address = plainAddress(at, b.working())) return load(b, address->array, address->offset, lanes);
  const Value first = elementOf(b, c_.kernel(), c_.node().operands[0], at, lanes);
  if (!paired_) return first;
  at[channelAxis_] = at[channelAxis_] + 1;
  return pairOf(first, elementOf(b, c_.kernel(), c_.node().operands[0], at, lanes));
}

Value Im2col::element(Builder& b, const Size& batch, const Shape& place, const Size& channel, Lanes lanes) const {
  if (padded_.empty())
    return splat(read(b, c_.inputAt(batch, place[0], channel * (paired_ ? 2 : 1)), lanes), lanes.count);
  const NodeId input = c_.node().operands[0];
  const Shape& shape = c_.kernel()[input].type.shape;
  Shape at{b.name(place[0] / padded_[0], shape[0]), batch * c_.channels() + channel * (paired_ ? 2 : 1)};
  for (size_t i = 0; i < place.size(); ++i) {
    at.push_back((i == 0 ? b.name(place[0] % padded_[0], padded_[0]) : place[i]) - window_.padding[i]);
    if (!provablyNonNegative(at.back())) lanes = lanes.where(b.less(-1, at.back()));
    if (!provablyLess(at.back(), shape[i + 2])) lanes = lanes.where(b.less(at.back(), shape[i + 2]));
  }
  return splat(lanes.fill(read(b, at, lanes), b.real(0)), lanes.count);
}

void Im2col::copyLine(Builder& b, const Size& batch, const Size& line) const {
  const Shape across(rest(padded_).begin(), rest(padded_).end() - (planar_ ? 1 : 0));
  const Size start = scratch_ - firstLine_ * lineFloats_;
  b.loop(product(across), [&](const Size& position) {
    Shape place{line};
    for (const Size& coordinate : unflatten(position, across)) place.push_back(coordinate);
    if (!planar_) {
      forEachVector(b, 0, channels_, channels_, lanes_,
                    [&](const Size& channel, const Size& first, const Lanes& lanes) {
                      storeScratch(b, start + slotOf(place, first), element(b, batch, place, channel, lanes));
                    });
      return;
    }
    place.emplace_back();
    b.loop(channels_, [&](const Size& channel) {
      const Size& width = padded_.back();
      forEachVector(b, 0, width, width, lanes_, [&](const Size& x, const Size& first, const Lanes& lanes) {
        place.back() = x;
        const Value value = element(b, batch, place, channel, lanes);
        place.back() = first;
        storeScratch(b, start + slotOf(place, channel), value);
      });
    });
  });
}

void Im2col::fetch(Builder& b, const Size& batch, const Size& begin, const Size& end) {
  if (!copied_) return;
  firstLine_ = b.name(cornerOf(begin)[0]);
  const Size last = cornerOf(b.name(max(end - 1, 0)))[0] + (padded_.empty() ? 1 : reachOf(window_, 0));
  b.ifLess(begin, end,
           [&] { b.loop(firstLine_, b.name(last), 1, [&](const Size& line) { copyLine(b, batch, line); }); });
}

void Im2col::prefetch(Builder& b, const Size& batch, const Size& column, const Size& channel) const {
  if (copied_) return;
  const auto address =
      ir::loop::addressOf(c_.kernel(), c_.node().operands[0], c_.inputAt(batch, column, channel * (paired_ ? 2 : 1)));
  if (address) ir::loop::prefetch(b, address->array, address->offset);
}

Im2col::Reader Im2col::reader(Builder& b, const Size& batch, const Size& column) const {
  if (!copied_) {
    return [=, this, &b](const Size& channel, const Shape&) { return element(b, batch, {column}, channel, {}); };
  }
  Size corner = scratch_ + slotOf(cornerOf(column), 0) - firstLine_ * lineFloats_;
  if (!padded_.empty()) corner = b.name(corner);
  return [=, this, &b](const Size& channel, const Shape& tap) {
    Shape place(std::max<size_t>(padded_.size(), 1));
    for (size_t i = 0; i < padded_.size(); ++i) place[i] = tap[i] * window_.dilations[i];
    return loadScratch(b, corner + slotOf(place, channel), 1);
  };
}

}  // namespace sol::cpu
