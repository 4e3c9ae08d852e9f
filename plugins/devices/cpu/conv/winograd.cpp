// Channels-last convolution by Winograd's F(4 x 4, 3 x 3) or F(2 x 2, 5 x 5), from Lavin and Gray, "Fast Algorithms for
// Convolutional Neural Networks" (2016). Tiles of 6 x 6 inputs and the filters are transformed to 36 points. At each
// point, the sum over the channels is a matmul of [tiles, channels] x [channels, N], with vector lanes along N.
//
//   for each task's block of tiles, whose products take `block` KiB, and its part of N
//     transform the tiles into scratch memory
//     for each panel of `vectors` vectors of N
//       for each cache block of channels: transform the filters, and run the microkernel at each point
//       for each tile: the inverse transform, and the epilogue
//
// Filters are transformed in every call. Stored transformed, 3 x 3 filters would be four times as large, and for a
// small batch slower to read than to compute.
//
// Every input of a tile adds rounding error to all of its outputs. So if the values in an output's own window are far
// smaller than the rest of its tile, as beside a fill value of -9999, that output is computed by direct convolution.
#include "plugins/devices/cpu/conv/winograd_transforms.h"
#include "plugins/devices/cpu/gemm/channels_last.h"
#include "plugins/devices/cpu/gemm/division.h"
#include "plugins/devices/cpu/gemm/microkernel.h"
#include "plugins/devices/cpu/gemm/packed_b.h"
#include "plugins/devices/cpu/gemm/words.h"

namespace sol::cpu {
namespace {

// An output is computed directly if its tile's magnitude is more than this many times its window's. A magnitude is a
// sum of absolute values over all channels, so in a uniform image the ratio is 4 at most.
constexpr double kMostContrast = 64;

Line evaluated(const Line& taps) { return kTileTransforms.evaluated(taps); }
Line spread(const Line& x) { return kTileTransforms.spread(x); }

class Winograd {
 public:
  Winograd(Builder& b, const Site& site, const Schedule& schedule)
      : b_(b),
        anchor_(site.anchor),
        c_(site),
        out_(c_.node().type.shape),
        rows_(schedule.rows),
        vectors_(schedule.vectors),
        lanes_(site.machine.isa.lanes),
        width_(vectors_ * lanes_),
        taps_(static_cast<int>(c_.taps().front().constant())),
        outputs_(kTileSide + 1 - taps_),
        tiles_{out_[0], ceilDiv(out_[2], outputs_), ceilDiv(out_[3], outputs_)},
        blockChannels_(
            channelsOfBlock(c_.channels(), c_.taps(), int64_t{schedule.depth} * taps_ * taps_ / kTilePoints, lanes_)),
        blocksOfK_(ceilDiv(c_.channels(), blockChannels_)),
        weights_(c_, lanes_, {}, vectors_, blockChannels_) {
    // A block's products at all points take `blockKiB`.
    const int64_t blockTiles = std::max<int64_t>(int64_t{schedule.blockKiB} * 256 / (kTilePoints * width_), 1);
    division_ = divide(b, site.machine,
                       {.batches = 1,
                        .pixels = product(tiles_),
                        .panels = ceilDiv(c_.n(), width_),
                        .work = product(tiles_) * kTilePoints * c_.channels() * ceilDiv(c_.n(), lanes_),
                        .granule = rows_,
                        .share = schedule.share,
                        .block = blockTiles});
    const int64_t most = ir::ceilDiv(blockTiles, rows_).constant() * rows_;
    const auto odd = [&](const Size& floats) { return oddVectors(floats, lanes_); };
    inputLine_ = odd(c_.channels());
    filterStride_ = odd(blockChannels_ * width_);
    productStride_ = odd(most * width_);
    inputStride_ = odd(most * inputLine_);
    filters_ = weights_.scratchFloats();
    products_ = filters_ + kTilePoints * filterStride_;
    results_ = products_ + kTilePoints * productStride_;
    magnitudes_ = results_ + outputs_ * outputs_ * lanes_;
    inputs_ = magnitudes_ + ir::ceilDiv(most * (kTilePoints + 1), lanes_) * lanes_;
  }

  Grid emit() {
    const Size count = b_.name(division_.endPixel - division_.firstPixel);
    b_.loop(count, [&](const Size& tile) { transformInput(tile); });
    // Leftovers in the last rows could be subnormal, which is slow.
    b_.loop(count, b_.name(ceilDiv(count, rows_) * rows_), 1, [&](const Size& tile) {
      b_.loop(kTilePoints, [&](const Size& point) {
        b_.loop(0, inputLine_, lanes_, [&](const Size& channel) {
          storeScratch(b_, inputAt(point, tile, channel), splat(b_.real(0), lanes_));
        });
      });
    });
    b_.loop(division_.firstPanel, division_.endPanel, 1, [&](const Size& panel) {
      b_.loop(blocksOfK_, [&](const Size& blockOfK) { multiply(panel, blockOfK, count); });
      b_.loop(count, [&](const Size& tile) {
        const Size vectors = b_.name(min(ceilDiv(c_.n(), lanes_) - panel * vectors_, vectors_));
        b_.loop(vectors, [&](const Size& vector) { transformOutput(tile, panel, vector); });
      });
    });
    return {division_.tasks, inputs_ + kTilePoints * inputStride_};
  }

 private:
  Size inputAt(const Size& point, const Size& tile, const Size& channel) const {
    return inputs_ + point * inputStride_ + tile * inputLine_ + channel;
  }

  // The image and the first output of one of the block's tiles.
  Shape cornerOf(const Size& tile) const {
    const Shape at = unflatten(b_.name(division_.firstPixel + tile), tiles_);
    return {b_.name(at[0], tiles_[0]), b_.name(at[1], tiles_[1]) * outputs_, b_.name(at[2], tiles_[2]) * outputs_};
  }

  // Each tile has a magnitude for each of its pixels, and then the least magnitude that a window may have.
  Size magnitudeAt(const Size& tile, const Size& pixel) const { return magnitudes_ + tile * (kTilePoints + 1) + pixel; }
  Size leastMagnitudeAt(const Size& tile) const { return magnitudeAt(tile, kTilePoints); }

  void transformInput(const Size& tile) {
    const NodeId input = c_.node().operands[0];
    const Shape& in = c_.kernel()[input].type.shape;
    const Shape padding = windowOf(c_.kernel(), c_.node()).padding;
    const Shape corner = cornerOf(tile);
    const Size top = corner[1] - padding[0];
    const Size left = corner[2] - padding[1];
    const auto within = [&](const Size& first, int count, const Size& extent) {
      return b_.less(-1, first) & b_.less(first + count - 1, extent);
    };
    const auto pixel = [&](const Size& channel, const Size& y, const Size& x, const Lanes& lanes, bool checked) {
      const Lanes live = checked ? lanes.where(within(top + y, 1, in[2]) & within(left + x, 1, in[3])) : lanes;
      const Value value = elementOf(b_, c_.kernel(), input, {corner[0], channel, top + y, left + x}, live);
      return splat(live.fill(value, b_.real(0)), lanes_);
    };
    const auto forEachChannel = [&](const ir::loop::VectorBody& body) {
      b_.loop(0, c_.channels(), lanes_, [&](const Size& start) { withVector(b_, start, c_.channels(), lanes_, body); });
    };
    const Value whole = b_.variable(splat(b_.real(0), lanes_));
    const auto channels = [&](bool checked) {
      forEachChannel([&](const Size& channel, const Size& first, const Lanes& lanes) {
        Value column{};
        const auto source = [&](int y, int x) {
          const Value value = pixel(channel, y, x, lanes, checked);
          column = y == 0 ? compute(Op::Abs, {value}) : column + compute(Op::Abs, {value});
          if (y == kTileSide - 1) b_.assign(whole, b_.read(whole) + column);
          return value;
        };
        bothWays(kTileSide, source, spread,
                 [&](int y, int x, Value value) { storeScratch(b_, inputAt(y * kTileSide + x, tile, first), value); });
      });
    };
    b_.branch(
        within(top, kTileSide, in[2]) & within(left, kTileSide, in[3]), [&] { channels(false); },
        [&] { channels(true); });

    measure(tile, horizontal(Op::Add, b_.read(whole)), [&](const Size& y, const Size& x) {
      const Value sum = b_.variable(splat(b_.real(0), lanes_));
      b_.branch(within(top + y, 1, in[2]) & within(left + x, 1, in[3]), [&] {
        forEachChannel([&](const Size& channel, const Size&, const Lanes& lanes) {
          b_.assign(sum, b_.read(sum) + compute(Op::Abs, {pixel(channel, y, x, lanes, false)}));
        });
      });
      return horizontal(Op::Add, b_.read(sum));
    });
  }

  // Stores the least magnitude that the tile's windows need, or 0 if they all have it. `whole` is the tile's magnitude.
  void measure(const Size& tile, Value whole, const std::function<Value(const Size& y, const Size& x)>& magnitude) {
    const Value least = whole * b_.real(1 / kMostContrast);
    const Value isEven = b_.variable(b_.integer(DType::Bool, 1));
    const auto require = [&](Value enough) { b_.assign(isEven, b_.read(isEven) & enough); };
    // Every window has one of the four pixels in the middle.
    b_.loop(4, [&](const Size& i) { require(compute(Op::LessEqual, {least, magnitude(i / 2 + 2, i % 2 + 2)})); });
    b_.branch(b_.read(isEven), {}, [&] {
      b_.loop(kTilePoints,
              [&](const Size& i) { storeScratch(b_, magnitudeAt(tile, i), magnitude(i / kTileSide, i % kTileSide)); });
      b_.assign(isEven, b_.integer(DType::Bool, 1));
      forEachOutput(tile, [&](const Size& y, const Size& x) {
        require(compute(Op::LessEqual, {least, windowMagnitude(tile, y, x)}));
      });
    });
    storeScratch(b_, leastMagnitudeAt(tile), select(b_.read(isEven), b_.real(0), least));
  }

  Value windowMagnitude(const Size& tile, const Size& y, const Size& x) {
    Value sum = b_.real(0);
    for (int tap = 0; tap < taps_ * taps_; ++tap)
      sum = sum + loadScratch(b_, magnitudeAt(tile, (y + tap / taps_) * kTileSide + x + tap % taps_), 1);
    return sum;
  }

  // The height and the width of the tile's outputs that lie in the image.
  std::pair<Size, Size> extentsOf(const Size& tile) const {
    const Shape corner = cornerOf(tile);
    const auto along = [&](int axis) {
      return out_[axis] % outputs_ == 0 ? outputs_ : b_.name(min(out_[axis] - corner[axis - 1], outputs_));
    };
    return {along(2), along(3)};
  }

  void forEachOutput(const Size& tile, const std::function<void(const Size& y, const Size& x)>& body) {
    const auto [height, width] = extentsOf(tile);
    b_.loop(height, [&](const Size& y) { b_.loop(width, [&](const Size& x) { body(y, x); }); });
  }

  void multiply(const Size& panel, const Size& blockOfK, const Size& count) {
    const Size channels = channelsInBlock(b_, c_.channels(), blockChannels_, blockOfK);
    const PackedB::CacheBlock own{0, panel * vectors_, blockOfK * blockChannels_};
    weights_.fetch(b_, own, vectors_, channels);
    b_.loop(vectors_, [&](const Size& vector) {
      const PackedB::Reader read = weights_.reader(b_, own, vector);
      b_.loop(channels, [&](const Size& channel) {
        const Size slot = filters_ + (vector * blockChannels_ + channel) * lanes_;
        bothWays(
            taps_, [&](int y, int x) { return read(channel, {y, x}); }, evaluated,
            [&](int y, int x, Value value) { storeScratch(b_, slot + (y * kTileSide + x) * filterStride_, value); });
      });
    });

    const auto [nextPanel, nextBlockOfK] = division_.after(b_, panel, 1, blockOfK, blocksOfK_);
    const PackedB::CacheBlock next{0, nextPanel * vectors_, nextBlockOfK * blockChannels_};
    const auto lines = static_cast<int>(
        std::ceil(weights_.linesPerChannel(vectors_) * static_cast<double>(blockChannels_) / kTilePoints));
    b_.loop(kTilePoints, [&](const Size& point) {
      b_.loop(0, count, rows_, [&](const Size& first) {
        Microkernel tile{.rows = rows_, .vectors = vectors_, .lanes = lanes_, .steps = channels, .width = width_};
        tile.result = products_ + point * productStride_ + first * width_;
        tile.scalar = [&](int row, const Size& step, const Shape&) {
          return loadScratch(b_, inputAt(point, first + row, own.firstChannel + step), 1);
        };
        tile.vector = [&](int v, const Size& step, const Shape&) {
          return loadScratch(b_, filters_ + point * filterStride_ + (v * blockChannels_ + step) * lanes_, lanes_);
        };
        if (blocksOfK_ != 1) tile.resume = b_.less(0, blockOfK);
        const int unroll = Microkernel::stepsAtOnce({});
        const auto each = static_cast<int>(ir::ceilDiv(lines * unroll, blockChannels_).constant());
        tile.prefetch = [&](const Size& step) {
          weights_.prefetch(b_, next, b_.name(point * lines + step * lines / blockChannels_), each);
        };
        tile.emit(b_);
      });
    });
  }

  void transformOutput(const Size& tile, const Size& panel, const Size& vector) {
    const Size slot = products_ + tile * width_ + vector * lanes_;
    const auto resultAt = [&](const Size& y, const Size& x) { return results_ + (y * outputs_ + x) * lanes_; };
    std::optional<Value> total;
    bothWays(
        kTileSide, [&](int y, int x) { return loadScratch(b_, slot + (y * kTileSide + x) * productStride_, lanes_); },
        [&](const Line& products) { return kTileTransforms.interpolated(products, outputs_); },
        [&](int y, int x, Value value) {
          storeScratch(b_, resultAt(y, x), value);
          total = total ? *total + value : value;
        });
    const Shape corner = cornerOf(tile);
    const auto [height, width] = extentsOf(tile);
    withVector(b_, (panel * vectors_ + vector) * lanes_, c_.n(), lanes_,
               [&](const Size& feature, const Size&, const Lanes& lanes) {
                 const auto at = [&](const Size& y, const Size& x) {
                   return Shape{corner[0], feature, corner[1] + y, corner[2] + x};
                 };
                 // An infinity or a NaN, in a weight too, spoils the whole tile, and not only the outputs that read it.
                 const Value isFinite = horizontal(Op::And, equal(*total - *total, b_.real(0)));
                 const Value least = loadScratch(b_, leastMagnitudeAt(tile), 1);
                 b_.branch(isFinite & equal(least, b_.real(0)), {}, [&] {
                   forEachOutput(tile, [&](const Size& y, const Size& x) {
                     const Value window = windowMagnitude(tile, y, x);
                     const auto define = [&] {
                       storeScratch(b_, resultAt(y, x),
                                    splat(elementOf(b_, c_.kernel(), anchor_, at(y, x), lanes), lanes_));
                     };
                     const auto clear = [&] { storeScratch(b_, resultAt(y, x), splat(b_.real(0), lanes_)); };
                     b_.branch(isFinite & compute(Op::LessEqual, {least, window}), {},
                               [&] { b_.branch(isFinite & equal(window, b_.real(0)), clear, define); });
                   });
                 });
                 b_.loop(height, [&](const Size& y) {
                   for (int x = 0; x < outputs_; ++x) {
                     b_.ifLess(x, width, [&] {
                       writeOutput(b_, c_.kernel(), at(y, x), lanes, loadScratch(b_, resultAt(y, x), lanes_));
                     });
                   }
                 });
               });
  }

  Builder& b_;
  const NodeId anchor_;
  const Contraction c_;
  const Shape& out_;
  const int rows_;
  const int vectors_;
  const int lanes_;
  const int width_;
  const int taps_;     // The filter's height and width.
  const int outputs_;  // The height and width of a tile's outputs.
  const Shape tiles_;
  const int64_t blockChannels_;
  const Size blocksOfK_;
  const PackedB weights_;
  Division division_;
  // Offsets in scratch memory, and what lies between one point's part and the next's.
  Size filters_;
  Size products_;
  Size results_;
  Size magnitudes_;
  Size inputs_;
  Size filterStride_;
  Size productStride_;
  Size inputStride_;
  Size inputLine_;
};

bool matches(const Site& site) {
  if (site.node().op != Op::Conv) return false;
  const Contraction contraction(site);
  return suitsSquareTiles(site, contraction.channels()) && contraction.batches() == 1 &&
         Words(contraction, site.machine).together == 1 && kChannelsLastGemm.matches(site);
}

// Whether its multiplications, with the transforms of inputs, filters and outputs, are fewer than a direct
// convolution's, for that many times the smallest batch.
bool gainsByWinograd(const Contraction& contraction, const Machine& machine, int64_t batches) {
  Extents direct = extentsOf(contraction, machine, false);
  Extents tiled = extentsOf(contraction, machine, true);
  for (Extents* extents : {&direct, &tiled}) extents->pixels *= static_cast<double>(batches);
  const auto channels = static_cast<double>(contraction.channels().nominal());
  // Each thread transforms its own filters and its own inputs.
  const double featureThreads =
      std::min(std::floor(machine.threads / std::clamp(tiled.pixels / kPixelsWorthAThread, 1.0, 1.0 * machine.threads)),
               tiled.vectors);
  const double ownTiles = tiled.pixels / std::floor(machine.threads / featureThreads);
  const double each =
      36 * (1 + 10 / ownTiles) + 400 / channels + 400 * featureThreads / (tiled.vectors * machine.isa.lanes);
  return 1.2 * tiled.pixels * each < direct.pixels * static_cast<double>(ir::product(contraction.taps()).constant());
}

// The fewest images for which the method gains, if that depends on a variable batch.
std::optional<int64_t> leastBatchOf(const Contraction& contraction, const Machine& machine) {
  constexpr int64_t kLargestBatch = 64;
  const Shape& out = contraction.node().type.shape;
  if (out[0].isConstant() || !(out[2] * out[3]).isConstant()) return std::nullopt;
  for (int64_t batches = 2; batches <= kLargestBatch; batches *= 2) {
    if (gainsByWinograd(contraction, machine, batches)) return batches * smallest(out[0]);
  }
  return std::nullopt;
}

// The knob `winograd` chooses between this method and the channels-last GEMM. If it leaves that to each launch, the
// other knobs are the GEMM's.
Grid lower(Builder& b, const Site& site, const Schedule& schedule) {
  const auto direct = [&] { return kChannelsLastGemm.lower(b, site, schedule); };
  if (schedule.winograd == 1) return Winograd(b, site, schedule).emit();
  const std::optional<int64_t> least = leastBatchOf(Contraction(site), site.machine);
  if (schedule.winograd != kWinogradByBatch || !least) return direct();
  return eitherOf(b, site.node().type.shape[0], *least, direct,
                  [&] { return Winograd(b, site, channelsLastHeuristic(site, true)).emit(); });
}

Schedule heuristic(const Site& site) {
  const Contraction contraction(site);
  Schedule schedule = channelsLastHeuristic(site, gainsByWinograd(contraction, site.machine, 1));
  if (schedule.winograd == 0 && leastBatchOf(contraction, site.machine)) schedule.winograd = kWinogradByBatch;
  return schedule;
}

std::vector<Schedule> candidates(const Site& site, const Schedule& centre, const ir::Search& search) {
  BlockingSpace space = channelsLastSpace(site, search, true);
  // Trials are for one batch size, so they try each method by itself.
  Schedule fixed = centre;
  if (centre.winograd == kWinogradByBatch) fixed.winograd = 0;
  space.otherAlgorithm = channelsLastHeuristic(site, fixed.winograd == 0);
  std::vector<Schedule> found = space.around(fixed, search.reach);
  if (fixed != centre) found.push_back(fixed);
  return found;
}

}  // namespace

extern constexpr KernelKind kWinograd{matches, lower, kBlockingKnobs, heuristic, candidates, transformableTraits};

}  // namespace sol::cpu
