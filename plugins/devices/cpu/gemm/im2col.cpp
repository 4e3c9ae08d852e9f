#include "plugins/devices/cpu/gemm/im2col.h"

#include "plugins/devices/cpu/lowering/sweep.h"

namespace sol::cpu {
namespace {

// Longer columns count as this long. A block of them fits no cache anyway, and smaller blocks would reload B more
// often.
constexpr int64_t kLongestColumn = 8192;

Size reachOf(const ir::Window& window, size_t axis) { return (window.extents[axis] - 1) * window.dilations[axis] + 1; }

std::span<const Size> rest(const Shape& shape) { return std::span(shape).subspan(shape.empty() ? 0 : 1); }

// The tensor itself, if `id` multiplies one by a broadcast factor.
NodeId unscaled(const Kernel& kernel, NodeId id) {
  const Node& node = kernel[id];
  if (node.op != Op::Mul) return id;
  return node.operands[kernel[node.operands[0]].op == Op::Broadcast ? 1 : 0];
}

}  // namespace

Im2col::Im2col(const Contraction& contraction, DType working, int lanes, const Words& words, Size scratch)
    : c_(contraction),
      lanes_(lanes),
      words_(words),
      channelAxis_(isConvolution(contraction.node().op) ? 1 : contraction.node().type.rank() - 1),
      channels_(words.countFor(contraction.channels())),
      scratch_(std::move(scratch)) {
  const Kernel& kernel = c_.kernel();
  const NodeId input = c_.node().operands[0];
  const Shape& shape = kernel[input].type.shape;
  bool pointwise = ir::product(c_.taps()) == 1;
  if (isConvolution(c_.node().op)) {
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
    return plainAddress(c_.inputAt(Size::index(0, c_.batches()), Size::index(1, c_.m()), channel * words.together),
                        working);
  };
  // Channels that come of flattening an image would each cost divisions.
  const Size channel = Size::index(2, channels_);
  const auto [any, first, second] = std::tuple(addressOf(channel), addressOf(0), addressOf(1));
  inWords_ = c_.channels() % words.together == 0 && any && first && second &&
             any->offset == first->offset + channel * (second->offset - first->offset);
  copied_ = !pointwise || !inWords_ || words.parts > 1;
  const auto irregular = [&](size_t axis) {
    return ir::loop::probe([&](Builder& b) {
             Shape at(shape.size());
             at[axis] = b.consecutive(taskIndex(b, INT32_MAX), shape[axis], lanes);
             elementOf(b, kernel, input, at, {lanes});
           })
        .irregular;
  };
  planar_ = padded_.size() > 1 &&
            (c_.channels() == 1 || (channels_ == 1 && words.areBytes()) || irregular(shape.size() - 1) < irregular(1));
  const auto inVectors = [&](const Size& count) { return ceilDiv(count, lanes) * lanes; };
  if (planar_) {
    pixelStride_ = 1;
    channelStride_ = ir::product(rest(padded_)) + lanes;
    lineFloats_ = channelStride_ * channels_ * words.parts;
  } else {
    // Pixels that lie a multiple of 1 KiB apart would crowd into a few sets of the cache.
    pixelStride_ = inVectors(channels_) * words.parts + (channels_ * words.parts % 256 == 0 ? 16 : 0);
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
  const int64_t floats = std::max<int64_t>((channels_ * words_.parts * product(window_.strides)).nominal(), 1);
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
  if (words_.together == 1) return address && address->array.dtype == working ? address : std::nullopt;
  at[channelAxis_] = at[channelAxis_] + (words_.together - 1);
  return words_.addressOf(address, ir::loop::addressOf(c_.kernel(), c_.node().operands[0], at));
}

Value Im2col::read(Builder& b, Shape at, const Lanes& lanes) const {
  if (const auto address = plainAddress(at, b.working())) return load(b, address->array, address->offset, lanes);
  const Value first = elementOf(b, c_.kernel(), c_.node().operands[0], at, lanes);
  if (words_.together == 1) return first;
  at[channelAxis_] = at[channelAxis_] + 1;
  return pairOf(first, elementOf(b, c_.kernel(), c_.node().operands[0], at, lanes));
}

Shape Im2col::sourceOf(Builder& b, const Size& batch, const Shape& place, const Size& channel, Lanes& lanes) const {
  if (padded_.empty()) return c_.inputAt(batch, place[0], channel);
  const Shape& shape = c_.kernel()[c_.node().operands[0]].type.shape;
  Shape at{b.name(place[0] / padded_[0], shape[0]), batch * c_.channels() + channel};
  for (size_t i = 0; i < place.size(); ++i) {
    at.push_back((i == 0 ? b.name(place[0] % padded_[0], padded_[0]) : place[i]) - window_.padding[i]);
    if (!provablyNonNegative(at.back())) lanes = lanes.where(b.less(-1, at.back()));
    if (!provablyLess(at.back(), shape[i + 2])) lanes = lanes.where(b.less(at.back(), shape[i + 2]));
  }
  return at;
}

Value Im2col::fillFor(Builder& b, const Shape& source) const {
  if (padded_.empty()) return b.integer(DType::U8, 0);
  const NodeId fill = c_.node().operands[2];
  Shape at(source.size());
  if (c_.kernel()[fill].type.shape[0] != 1) at[0] = source[0];
  return elementOf(b, c_.kernel(), fill, at, {});
}

Value Im2col::byte(Builder& b, const Size& batch, const Shape& place, const Size& channel, const Lanes& lanes) const {
  Lanes inside = lanes;
  const Shape at = sourceOf(b, batch, place, channel, inside);
  return inside.fill(elementOf(b, c_.kernel(), c_.node().operands[0], at, inside), fillFor(b, at));
}

Value Im2col::element(Builder& b, const Size& batch, const Shape& place, const Size& channel, Lanes lanes) const {
  if (words_.areBytes() && !inWords_) {
    std::vector<Value> bytes;
    for (int i = 0; i < words_.together && !provablyNonNegative(i - c_.channels()); ++i) {
      const Size own = channel * words_.together + i;
      const Lanes exists = c_.channels() % words_.together == 0 ? Lanes() : Lanes().where(b.less(own, c_.channels()));
      const Size clamped = b.name(min(own, c_.channels() - 1), c_.channels());
      bytes.push_back(exists.fill(byte(b, batch, place, clamped, lanes), b.integer(DType::U8, 0)));
    }
    return splat(wordOf(bytes), lanes.count);
  }
  const Shape at = sourceOf(b, batch, place, channel * words_.together, lanes);
  if (padded_.empty()) return splat(read(b, at, lanes), lanes.count);
  const Value fill = words_.areBytes() ? wordOf(std::vector(words_.together, fillFor(b, at))) : b.real(0);
  return splat(lanes.fill(read(b, at, lanes), fill), lanes.count);
}

void Im2col::copyPixel(Builder& b, const Size& batch, const Shape& place, const Size& start) const {
  const auto put = [&](const Size& first, Value words) {
    std::vector<Value> parts = words_.partsOfInput(words);
    if (parts.size() == 2) parts = {zip(parts[0], parts[1], 0), zip(parts[0], parts[1], 1)};
    for (int i = 0; i < words_.parts; ++i)
      storeScratch(b, start + slotOf(place, first * words_.parts + i * lanes_), parts[i]);
  };
  if (inWords_ || !words_.areBytes()) {
    forEachVector(b, 0, channels_, channels_, lanes_, [&](const Size& channel, const Size& first, const Lanes& lanes) {
      put(first, element(b, batch, place, channel, lanes));
    });
    return;
  }
  const Size count = c_.channels();
  forEachVector(b, 0, count, count, lanes_ * words_.together,
                [&](const Size& channel, const Size& first, const Lanes& lanes) {
                  const Value bytes = lanes.fill(byte(b, batch, place, channel, lanes), b.integer(DType::U8, 0));
                  put(b.name(first / words_.together), regrouped(splat(bytes, lanes.count), DType::I32));
                });
}

void Im2col::copyLine(Builder& b, const Size& batch, const Size& line) const {
  const Shape across(rest(padded_).begin(), rest(padded_).end() - (planar_ ? 1 : 0));
  const Size start = scratch_ - firstLine_ * lineFloats_;
  b.loop(product(across), [&](const Size& position) {
    Shape place{line};
    for (const Size& coordinate : unflatten(position, across)) place.push_back(coordinate);
    if (!planar_) return copyPixel(b, batch, place, start);
    place.emplace_back();
    b.loop(channels_, [&](const Size& channel) {
      const Size& width = padded_.back();
      forEachVector(b, 0, width, width, lanes_, [&](const Size& x, const Size& first, const Lanes& lanes) {
        place.back() = x;
        const std::vector<Value> parts = words_.partsOfInput(element(b, batch, place, channel, lanes));
        place.back() = first;
        for (int i = 0; i < words_.parts; ++i)
          storeScratch(b, start + slotOf(place, channel * words_.parts + i), parts[i]);
      });
    });
  });
}

void Im2col::fetch(Builder& b, const Size& batch, const Size& begin, const Size& end) {
  if (!copied_) return;
  firstLine_ = b.name(cornerOf(begin)[0]);
  const Size last = cornerOf(b.name(max(end - 1, 0)))[0] + (padded_.empty() ? 1 : reachOf(window_, 0));
  lines_ = b.name(max(last - firstLine_, 0));
  b.ifLess(begin, end,
           [&] { b.loop(firstLine_, b.name(last), 1, [&](const Size& line) { copyLine(b, batch, line); }); });
}

void Im2col::prefetch(Builder& b, const Size& batch, const Size& column, const Size& channel) const {
  const Kernel& kernel = c_.kernel();
  const auto fetch = [&](const Shape& at) { prefetchElement(b, kernel, unscaled(kernel, c_.node().operands[0]), at); };
  if (!copied_) return fetch(c_.inputAt(batch, column, channel * words_.together));
  if (words_.together > 1) return;
  if (padded_.empty()) return fetch(c_.inputAt(batch, column + lines_, channel));
  if (!planar_ || padded_.size() != 2) return;
  Shape at = c_.inputAt(batch, column, channel);
  const Size top = at[2] - window_.padding[0] + lines_;
  for (int64_t line = 0; line < window_.strides[0].constant(); ++line) {
    at[2] = top + line;
    fetch(at);
  }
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
