// Channels-last convolution along one dimension, as audio has it, by Winograd's F(6, 3), F(5, 4) or F(4, 5). Tiles of 8
// inputs and the filters are transformed to 8 points. At each point, the sum over the channels is a matmul.
//
// A longer filter is cut into chunks of that many taps, whose inputs are transformed apart and count as further
// channels. With a dilation, a tile's pixels lie that far apart, so that as many tiles interleave.
//
//   for each task's block of tiles, whose transformed inputs take `block` KiB, and its part of N
//     transform the tiles into scratch memory
//     for each panel of `vectors` vectors of N
//       for each cache block of channels: transform the filters, and run the microkernel at each point
//       for each tile: the inverse transform, and the epilogue
//
// As in winograd.cpp, an output whose own window is far smaller than the rest of its tile is computed directly.
#include "plugins/devices/cpu/conv/winograd_transforms.h"
#include "plugins/devices/cpu/gemm/channels_last.h"
#include "plugins/devices/cpu/gemm/division.h"
#include "plugins/devices/cpu/gemm/microkernel.h"
#include "plugins/devices/cpu/gemm/packed_b.h"

namespace sol::cpu {
namespace {

constexpr int kPoints = 8;
constexpr std::array kPairs{0.5, 1.0, 2.0};
constexpr WinogradPoints kTransforms{kPairs};
// An output is computed directly if a chunk's inputs have, on average, this many times the magnitude of its window.
constexpr double kMostContrast = 32;
constexpr int64_t kLongestFilter = 32;
constexpr int64_t kFewestChannels = 32;
// With fewer outputs, transforming the filters costs more than it saves.
constexpr int64_t kFewestPixels = 96;
constexpr int64_t kFewestTiles = 24;

// How the filter is cut.
struct Tiling {
  explicit Tiling(const Site& site) : window(windowOf(site.kernel, site.node())) {
    const auto longest = std::ranges::max_element(window.extents);
    axis = static_cast<int>(longest - window.extents.begin());
    length = static_cast<int>(longest->constant());
    const auto cost = [&](int each) { return roundedUp(length, each) / each / (kPoints + 1 - each); };
    taps = std::ranges::min({3, 4, 5}, {}, cost);
    chunks = (length + taps - 1) / taps;
    outputs = kPoints + 1 - taps;
    dilation = window.dilations[axis];
  }

  ir::Window window;
  int axis;  // Among the spatial ones.
  int length;
  int taps;  // Of a chunk.
  int chunks;
  int outputs;  // Of a tile.
  Size dilation;
};

class Winograd1d {
 public:
  Winograd1d(Builder& b, const Site& site, const Schedule& schedule)
      : b_(b),
        anchor_(site.anchor),
        c_(site),
        t_(site),
        out_(c_.node().type.shape),
        axis_(t_.axis + 2),
        rows_(schedule.rows),
        vectors_(schedule.vectors),
        lanes_(site.machine.isa.lanes),
        width_(vectors_ * lanes_),
        blockChannels_(channelsOfBlock(c_.channels(), {t_.chunks}, schedule.depth / kPoints, lanes_)),
        blocksOfK_(ceilDiv(c_.channels(), blockChannels_)),
        weights_(c_, lanes_, {}, vectors_, blockChannels_),
        tiles_(out_) {
    tiles_[1] = 1;
    tiles_[axis_] = ceilDiv(out_[axis_], t_.dilation * t_.outputs) * t_.dilation;
    chunkStride_ = ceilDiv(c_.channels(), lanes_) * lanes_;
    inputLine_ = oddVectors(chunkStride_ * t_.chunks, lanes_);
    const int64_t blockTiles =
        std::max(int64_t{schedule.blockKiB} * 256 / (kPoints * inputLine_.constant()), kFewestTiles);
    division_ = divide(b, site.machine,
                       {.batches = 1,
                        .pixels = product(tiles_),
                        .panels = ceilDiv(c_.n(), width_),
                        .work = product(tiles_) * kPoints * t_.chunks * c_.channels() * ceilDiv(c_.n(), lanes_),
                        .granule = rows_,
                        .share = schedule.share,
                        .block = blockTiles});
    const int64_t most = ir::ceilDiv(blockTiles, rows_).constant() * rows_;
    filterStride_ = oddVectors(blockChannels_ * t_.chunks * width_, lanes_);
    productStride_ = oddVectors(most * width_, lanes_);
    inputStride_ = oddVectors(most * inputLine_, lanes_);
    filters_ = weights_.scratchFloats();
    products_ = filters_ + kPoints * filterStride_;
    results_ = products_ + kPoints * productStride_;
    magnitudes_ = results_ + t_.outputs * lanes_;
    inputs_ = magnitudes_ + ir::ceilDiv(most * (t_.outputs + 1), lanes_) * lanes_;
  }

  Grid emit() {
    const Size count = b_.name(division_.endPixel - division_.firstPixel);
    b_.loop(count, [&](const Size& tile) { transformInput(tile); });
    // Leftovers in the last rows could be subnormal, which is slow.
    b_.loop(count, b_.name(ceilDiv(count, rows_) * rows_), 1, [&](const Size& tile) {
      b_.loop(kPoints, [&](const Size& point) {
        b_.loop(0, inputLine_, lanes_, [&](const Size& at) { storeScratch(b_, inputAt(point, tile, 0, at), zeros()); });
      });
    });
    b_.loop(division_.firstPanel, division_.endPanel, 1, [&](const Size& panel) {
      b_.loop(blocksOfK_, [&](const Size& blockOfK) { multiply(panel, blockOfK, count); });
      b_.loop(count, [&](const Size& tile) { transformOutputs(tile, panel); });
    });
    return {division_.tasks, inputs_ + kPoints * inputStride_};
  }

 private:
  Value zeros() const { return splat(b_.real(0), lanes_); }

  Size inputAt(const Size& point, const Size& tile, const Size& chunk, const Size& channel) const {
    return inputs_ + point * inputStride_ + tile * inputLine_ + chunk * chunkStride_ + channel;
  }

  // The coordinates of the first output of one of the block's tiles.
  Shape cornerOf(const Size& tile) const {
    Shape at = unflatten(b_.name(division_.firstPixel + tile), tiles_);
    for (size_t i = 0; i < at.size(); ++i) at[i] = tiles_[i] == 1 ? 0 : b_.name(at[i], tiles_[i]);
    at[axis_] = b_.name(at[axis_] + at[axis_] / t_.dilation * t_.dilation * (t_.outputs - 1));
    return at;
  }

  // Those of a channel, that many of the tile's pixels further on.
  Shape moved(Shape corner, const Size& channel, const Size& pixels) const {
    corner[1] = channel;
    corner[axis_] = corner[axis_] + pixels * t_.dilation;
    return corner;
  }

  // Each tile has the magnitude of each output's window, and then the least that one may have.
  Size magnitudeAt(const Size& tile, const Size& output) const {
    return magnitudes_ + tile * (t_.outputs + 1) + output;
  }

  Value isInside(const Shape& at) const {
    return b_.less(-1, at[axis_]) & b_.less(at[axis_], c_.kernel()[c_.node().operands[0]].type.shape[axis_]);
  }

  Value pixel(const Shape& at, const Lanes& lanes, bool checked) const {
    const Lanes live = checked ? lanes.where(isInside(at)) : lanes;
    return splat(live.fill(elementOf(b_, c_.kernel(), c_.node().operands[0], at, live), b_.real(0)), lanes_);
  }

  void forEachChannel(const ir::loop::VectorBody& body) const {
    b_.loop(0, c_.channels(), lanes_, [&](const Size& start) { withVector(b_, start, c_.channels(), lanes_, body); });
  }

  void transformInput(const Size& tile) {
    Shape corner = cornerOf(tile);
    corner[axis_] = corner[axis_] - t_.window.padding[t_.axis];
    const int span = t_.outputs + t_.length - 1;
    // Of all that the chunks read, and then of every `length`th pixel. Each window has one of those.
    Line magnitudes;
    for (int i = 0; i <= span / t_.length; ++i) magnitudes.push_back(b_.variable(zeros()));
    const auto add = [&](Value sum, Value x) { b_.assign(sum, b_.read(sum) + compute(Op::Abs, {x})); };
    const auto channels = [&](bool checked) {
      forEachChannel([&](const Size& channel, const Size& first, const Lanes& lanes) {
        Line pixels;
        for (int chunk = 0; chunk < t_.chunks; ++chunk) {
          for (auto i = static_cast<int>(pixels.size()); i < chunk * t_.taps + kPoints; ++i) {
            pixels.push_back(i < span ? pixel(moved(corner, channel, i), lanes, checked) : zeros());
            if (i < span) add(magnitudes.front(), pixels.back());
            if (i < span && (i + 1) % t_.length == 0) add(magnitudes[(i + 1) / t_.length], pixels.back());
          }
          const Line points = kTransforms.spread({pixels.end() - kPoints, pixels.end()});
          for (int i = 0; i < kPoints; ++i) storeScratch(b_, inputAt(i, tile, chunk, first), points[i]);
        }
      });
    };
    b_.branch(
        isInside(corner) & isInside(moved(corner, 0, span - 1)), [&] { channels(false); }, [&] { channels(true); });

    const Value least = horizontal(Op::Add, b_.read(magnitudes.front())) * b_.real(kPoints / (kMostContrast * span));
    Value isEven = b_.integer(DType::Bool, 1);
    for (const Value own : std::span(magnitudes).subspan(1))
      isEven = isEven & compute(Op::LessEqual, {least, horizontal(Op::Add, b_.read(own))});
    storeScratch(b_, magnitudeAt(tile, t_.outputs), select(isEven, b_.real(0), least));
    b_.branch(isEven, {}, [&] { measureWindows(tile, corner); });
  }

  void measureWindows(const Size& tile, const Shape& corner) {
    b_.loop(t_.outputs, [&](const Size& output) {
      const Value sum = b_.variable(zeros());
      b_.loop(t_.length, [&](const Size& tap) {
        forEachChannel([&](const Size& channel, const Size&, const Lanes& lanes) {
          b_.assign(sum, b_.read(sum) + compute(Op::Abs, {pixel(moved(corner, channel, output + tap), lanes, true)}));
        });
      });
      storeScratch(b_, magnitudeAt(tile, output), horizontal(Op::Add, b_.read(sum)));
    });
  }

  Size filterAt(const Size& point, const Size& vector, const Size& chunk, const Size& channel) const {
    return filters_ + point * filterStride_ + ((channel * t_.chunks + chunk) * vectors_ + vector) * lanes_;
  }

  void transformFilters(const PackedB::CacheBlock& own, const Size& channels) {
    weights_.fetch(b_, own, vectors_, channels);
    b_.loop(vectors_, [&](const Size& vector) {
      const PackedB::Reader read = weights_.reader(b_, own, vector);
      b_.loop(channels, [&](const Size& channel) {
        for (int chunk = 0; chunk < t_.chunks; ++chunk) {
          Line taps;
          Shape tap(c_.taps().size());
          for (int i = chunk * t_.taps; i < (chunk + 1) * t_.taps; ++i) {
            tap[t_.axis] = i;
            taps.push_back(i < t_.length ? read(channel, tap) : zeros());
          }
          const Line points = kTransforms.evaluated(taps);
          for (int i = 0; i < kPoints; ++i) storeScratch(b_, filterAt(i, vector, chunk, channel), points[i]);
        }
      });
    });
  }

  void multiply(const Size& panel, const Size& blockOfK, const Size& count) {
    const Size channels = channelsInBlock(b_, c_.channels(), blockChannels_, blockOfK);
    const PackedB::CacheBlock own{0, panel * vectors_, blockOfK * blockChannels_};
    transformFilters(own, channels);
    const auto [nextPanel, nextBlockOfK] = division_.after(b_, panel, 1, blockOfK, blocksOfK_);
    const PackedB::CacheBlock next{0, nextPanel * vectors_, nextBlockOfK * blockChannels_};
    const auto lines = static_cast<int64_t>(std::ceil(weights_.linesPerChannel(vectors_)));
    const Size calls = b_.name(ceilDiv(count, rows_));
    const Size each = b_.name(ceilDiv(lines * blockChannels_, max(calls, 1) * kPoints));
    b_.loop(kPoints, [&](const Size& point) {
      b_.loop(calls, [&](const Size& number) {
        weights_.prefetch(b_, next, b_.name((point * calls + number) * each), each);
        Microkernel tile{.rows = rows_, .vectors = vectors_, .lanes = lanes_, .steps = channels, .width = width_};
        tile.taps = {t_.chunks};
        tile.result = products_ + point * productStride_ + number * rows_ * width_;
        tile.scalar = [&](int row, const Size& step, const Shape& chunk) {
          return loadScratch(b_, inputAt(point, number * rows_ + row, chunk[0], own.firstChannel + step), 1);
        };
        tile.vector = [&](int v, const Size& step, const Shape& chunk) {
          return loadScratch(b_, filterAt(point, v, chunk[0], step), lanes_);
        };
        if (blocksOfK_ != 1) tile.resume = b_.less(0, blockOfK);
        tile.emit(b_);
      });
    });
  }

  void transformOutputs(const Size& tile, const Size& panel) {
    const Shape corner = cornerOf(tile);
    const Size count = b_.name(max(min(ceilDiv(out_[axis_] - corner[axis_], t_.dilation), t_.outputs), 0));
    const Value least = loadScratch(b_, magnitudeAt(tile, t_.outputs), 1);
    b_.loop(b_.name(min(ceilDiv(c_.n(), lanes_) - panel * vectors_, vectors_)), [&](const Size& vector) {
      Line products;
      for (int i = 0; i < kPoints; ++i)
        products.push_back(loadScratch(b_, products_ + i * productStride_ + tile * width_ + vector * lanes_, lanes_));
      Value total = zeros();
      for (int i = 0; const Value result : kTransforms.interpolated(products, t_.outputs)) {
        storeScratch(b_, results_ + i++ * lanes_, result);
        total = total + result;
      }
      // An infinity or a NaN, in a weight too, spoils the whole tile, and not only the outputs that read it.
      const Value isFinite = horizontal(Op::And, equal(total - total, b_.real(0)));
      const Size first = (panel * vectors_ + vector) * lanes_;
      withVector(b_, first, c_.n(), lanes_, [&](const Size& feature, const Size&, const Lanes& lanes) {
        b_.branch(isFinite & equal(least, b_.real(0)), {}, [&] {
          b_.loop(count, [&](const Size& i) { mend(tile, i, moved(corner, feature, i), lanes, isFinite); });
        });
        b_.loop(count, [&](const Size& i) {
          writeOutput(b_, c_.kernel(), moved(corner, feature, i), lanes,
                      loadScratch(b_, results_ + i * lanes_, lanes_));
        });
      });
    });
  }

  // Replaces an output that the transforms may have spoiled.
  void mend(const Size& tile, const Size& output, const Shape& at, const Lanes& lanes, Value isFinite) {
    const Value least = loadScratch(b_, magnitudeAt(tile, t_.outputs), 1);
    const Value window = loadScratch(b_, magnitudeAt(tile, output), 1);
    const auto put = [&](Value result) { storeScratch(b_, results_ + output * lanes_, splat(result, lanes_)); };
    b_.branch(isFinite & compute(Op::LessEqual, {least, window}), {}, [&] {
      b_.branch(
          isFinite & equal(window, b_.real(0)), [&] { put(b_.real(0)); },
          [&] { put(elementOf(b_, c_.kernel(), anchor_, at, lanes)); });
    });
  }

  Builder& b_;
  const NodeId anchor_;
  const Contraction c_;
  const Tiling t_;
  const Shape& out_;
  const int axis_;
  const int rows_;
  const int vectors_;
  const int lanes_;
  const int width_;
  const int64_t blockChannels_;
  const Size blocksOfK_;
  const PackedB weights_;
  Shape tiles_;  // Their number along each of the output's dimensions.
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
  Size chunkStride_;
};

// The knob `winograd` chooses between this method and the channels-last GEMM, which also takes short signals.
Grid lower(Builder& b, const Site& site, const Schedule& schedule) {
  if (schedule.winograd == 0) return kChannelsLastGemm.lower(b, site, schedule);
  const auto transformed = [&] { return Winograd1d(b, site, schedule).emit(); };
  const Size pixels = Contraction(site).m();
  if (smallest(pixels) >= kFewestPixels || pixels.isConstant()) return transformed();
  return eitherOf(
      b, pixels, kFewestPixels, [&] { return kChannelsLastGemm.lower(b, site, channelsLastHeuristic(site, false)); },
      transformed);
}

bool matches(const Site& site) {
  const Node& node = site.node();
  if (!site.machine.mayTransform || node.op != Op::Conv || node.type.dtype != DType::F32) return false;
  const Contraction contraction(site);
  const Tiling tiling(site);
  const Shape& in = site.kernel[node.operands[0]].type.shape;
  for (int i = 0; i + 2 < node.type.rank(); ++i) {
    const bool isUntouched = tiling.window.padding[i] == 0 && in[i + 2] == node.type.shape[i + 2];
    if (tiling.window.strides[i] != 1 || (i != tiling.axis && !isUntouched)) return false;
  }
  const bool suitsWindow =
      product(contraction.taps()) == tiling.length && tiling.length >= 3 && tiling.length <= kLongestFilter;
  const bool suitsChannels = contraction.batches() == 1 && contraction.channels().isConstant() &&
                             contraction.channels().constant() >= kFewestChannels;
  return suitsWindow && suitsChannels && Words(contraction, site.machine).together == 1 &&
         kChannelsLastGemm.matches(site);
}

Schedule transforming(const Site& site) {
  Schedule schedule = channelsLastHeuristic(site, false);
  schedule.blockKiB = site.machine.isa.lanes == 16 ? 384 : 192;
  schedule.share = kFewestTiles;
  schedule.winograd = 1;
  return schedule;
}

// A signal that is fixed and short, or whose tiles would be half empty, is convolved directly.
Schedule heuristic(const Site& site) {
  const Contraction contraction(site);
  const Tiling tiling(site);
  const Size& length = site.node().type.shape[tiling.axis + 2];
  const bool isShort =
      provablyLess(contraction.m(), kFewestPixels) || provablyLess(length, tiling.dilation * tiling.outputs * 2);
  return isShort || provablyLess(contraction.n(), kFewestChannels) ? channelsLastHeuristic(site, false)
                                                                   : transforming(site);
}

std::vector<Schedule> candidates(const Site& site, const Schedule& centre, const ir::Search& search) {
  BlockingSpace space = channelsLastSpace(site, search, false);
  space.otherAlgorithm = centre.winograd == 0 ? transforming(site) : channelsLastHeuristic(site, false);
  return space.around(centre, search.reach);
}

}  // namespace

extern constexpr KernelKind kWinograd1d{matches, lower, kBlockingKnobs, heuristic, candidates, transformableTraits};

}  // namespace sol::cpu
