#include "plugins/devices/cpu/gradient/winograd.h"

#include "plugins/devices/cpu/conv/winograd_transforms.h"
#include "plugins/devices/cpu/gemm/microkernel.h"

namespace sol::cpu {
namespace {

// Each input of a tile meets each of its output gradients, and adds rounding error in proportion. The direct method
// multiplies only those under one window. For uniform data the mean magnitudes of those two sets of products are equal.
constexpr double kMostContrast = 16;
// Below this, neither a transform nor a sum of its products overflows.
constexpr double kLargestMagnitude = 1e15;

}  // namespace

int WinogradGradient::tileSide(const Contraction& contraction) {
  return kTileSide + 1 - static_cast<int>(contraction.node().type.shape[2].constant());
}

WinogradGradient::WinogradGradient(Builder& b, const Contraction& contraction, const PixelBox& box,
                                   const PixelBox::Capacity& capacity, int rows, int lanes, const Size& scratch)
    : b_(b),
      box_(box),
      rows_(rows),
      vectors_(capacity.panelVectors),
      lanes_(lanes),
      side_(tileSide(contraction)),
      taps_(kTileSide + 1 - side_) {
  const int64_t tiles = capacity.pixels / (int64_t{side_} * side_);
  // The last rows of a microkernel may lie past the channels.
  const Size channels = ir::ceilDiv(capacity.channels, rows) * rows;
  sumLine_ = capacity.panels * vectors_ * lanes;
  inputLine_ = oddVectors(channels, lanes);
  panelFloats_ = tiles * vectors_ * lanes;
  sumStride_ = oddVectors(channels * sumLine_, lanes);
  inputStride_ = oddVectors(tiles * inputLine_, lanes);
  gradientStride_ = oddVectors(capacity.panels * panelFloats_, lanes);
  sums_ = b.name(scratch);
  inputs_ = sums_ + kTilePoints * sumStride_;
  gradients_ = inputs_ + kTilePoints * inputStride_;
  scratchEnd_ = scratch + kTilePoints * (sumStride_ + inputStride_ + gradientStride_);
}

// The inputs past the channels are cleared too. Leftovers there could be subnormal, which is slow.
void WinogradGradient::clear() const {
  b_.loop(0, gradients_ - sums_, lanes_,
          [&](const Size& i) { storeScratch(b_, sums_ + i, splat(b_.real(0), lanes_)); });
}

Shape WinogradGradient::tilesIn(const Shape& counts) const {
  return {counts[0], b_.name(ceilDiv(counts[1], side_)), b_.name(ceilDiv(counts[2], side_))};
}

void WinogradGradient::forEachTile(const Shape& counts,
                                   const std::function<void(const Size& tile, const Shape& corner)>& body) const {
  const Shape tiles = tilesIn(counts);
  b_.loop(tiles[0], [&](const Size& image) {
    b_.loop(tiles[1], [&](const Size& y) {
      b_.loop(tiles[2],
              [&](const Size& x) { body(b_.name(flatten(Shape{image, y, x}, tiles)), {image, y * side_, x * side_}); });
    });
  });
}

Value WinogradGradient::suits(const Shape& counts) const {
  const Value zeros = splat(b_.real(0), lanes_);
  const Value all = b_.variable(zeros);
  const Value mixed = b_.variable(zeros);
  const Value direct = b_.variable(zeros);
  forEachTile(counts, [&](const Size&, const Shape& corner) {
    const auto input = [&](const Size& y, int x) {
      return loadScratch(b_, box_.magnitudeOffset() + box_.pixelOffset({corner[0], corner[1] + y, corner[2] + x}),
                         lanes_);
    };
    const Value inputs = b_.variable(zeros);
    b_.loop(kTileSide, [&](const Size& y) {
      Value line = input(y, 0);
      for (int x = 1; x < kTileSide; ++x) line = line + input(y, x);
      b_.assign(inputs, b_.read(inputs) + line);
    });
    b_.loop(side_, [&](const Size& y) {
      Value gradients = b_.real(0);
      Value products = zeros;
      for (int x = 0; x < side_; ++x) {
        const Value gradient = loadScratch(b_, box_.gradientMagnitudeAt({corner[0], corner[1] + y, corner[2] + x}), 1);
        gradients = gradients + gradient;
        products = fma(input(y + taps_ / 2, x + taps_ / 2), gradient, products);
      }
      b_.assign(all, b_.read(all) + (b_.read(inputs) + gradients));
      b_.assign(mixed, fma(b_.read(inputs), gradients, b_.read(mixed)));
      b_.assign(direct, b_.read(direct) + products);
    });
  });
  const auto total = [&](Value sums) { return horizontal(Op::Add, b_.read(sums)); };
  return less(total(all), b_.real(kLargestMagnitude)) &
         compute(Op::LessEqual, {total(mixed), total(direct) * b_.real(kMostContrast * kTilePoints)});
}

void WinogradGradient::add(const Shape& counts, const Size& channels, const Size& panels) const {
  const int width = vectors_ * lanes_;
  // Transforms a square of `side` vectors, and stores its points `stride` apart from `slot` on.
  const auto transform = [&](int side, const std::function<Size(int y, int x)>& offsetOf,
                             const std::function<Line(const Line&)>& method, const Size& slot, const Size& stride) {
    bothWays(
        side, [&](int y, int x) { return loadScratch(b_, offsetOf(y, x), lanes_); }, method,
        [&](int y, int x, Value value) { storeScratch(b_, slot + (y * kTileSide + x) * stride, value); });
  };
  forEachTile(counts, [&](const Size& tile, const Shape& corner) {
    const auto pixel = [&](int y, int x) { return Shape{corner[0], corner[1] + y, corner[2] + x}; };
    b_.loop(b_.name(ceilDiv(channels, lanes_)), [&](const Size& vector) {
      transform(
          kTileSide, [&](int y, int x) { return box_.channelOffset(vector * lanes_) + box_.pixelOffset(pixel(y, x)); },
          [](const Line& x) { return kTileTransforms.spread(x); }, inputs_ + tile * inputLine_ + vector * lanes_,
          inputStride_);
    });
    b_.loop(panels, [&](const Size& panel) {
      b_.loop(0, width, lanes_, [&](const Size& feature) {
        transform(
            side_, [&](int y, int x) { return box_.gradientAt(panel, pixel(y, x)) + feature; },
            [](const Line& x) { return kTileTransforms.evaluated(x); },
            gradients_ + panel * panelFloats_ + tile * width + feature, gradientStride_);
      });
    });
  });
  const Size tiles = b_.name(product(tilesIn(counts)));
  b_.loop(kTilePoints, [&](const Size& point) {
    b_.loop(panels, [&](const Size& panel) {
      b_.loop(0, channels, rows_, [&](const Size& first) {
        Microkernel tile{.rows = rows_, .vectors = vectors_, .lanes = lanes_, .steps = tiles, .width = width};
        tile.panel = gradients_ + point * gradientStride_ + panel * panelFloats_;
        tile.scalar = [&](int row, const Size& step, const Shape&) {
          return loadScratch(b_, inputs_ + point * inputStride_ + step * inputLine_ + first + row, 1);
        };
        const std::vector<Value> sums = tile.accumulators(b_);
        for (int i = 0; i < std::ssize(sums); ++i) {
          const Size slot = sumAt(point, first + i / vectors_) + panel * width + i % vectors_ * lanes_;
          storeScratch(b_, slot, loadScratch(b_, slot, lanes_) + sums[i]);
        }
      });
    });
  });
}

void WinogradGradient::finish(const Size& channel, const Size& vector,
                              const std::function<void(int tap, Value sum)>& sink) const {
  bothWays(
      kTileSide,
      [&](int y, int x) { return loadScratch(b_, sumAt(y * kTileSide + x, channel) + vector * lanes_, lanes_); },
      [&](const Line& products) { return kTileTransforms.interpolated(products, taps_); },
      [&](int y, int x, Value sum) { sink(y * taps_ + x, sum); });
}

}  // namespace sol::cpu
