// Matmul and convolution with a channels-last (NHWC) output. Vector lanes run along N, and each element of A is
// broadcast. The blocking follows Goto and van de Geijn, "Anatomy of High-Performance Matrix Multiplication" (2008):
//
//   for each task's block of M, of `block` KiB, and its part of N
//     copy that block of A if it has a window or padding, or takes more than a plain load (im2col.h)
//     for each cache block of B, a quarter of the L2 cache: a panel of N by `depth` terms of K, or more panels of fewer
//       pack it, unless it can be read in place (packed_b.h), and meanwhile prefetch the next one from memory
//       if A is transposed or ends in half a pair, pack it for this block of K, once if it fits (packed_a.h)
//       for each tile of `rows` pixels or tokens, which stays in the L1 cache
//         for each panel of `vectors` vectors: the microkernel, and after the last block of K the epilogue
//
// A small M goes to gemv.cpp or skinny.cpp instead, unless B is prepacked.
#include "plugins/devices/cpu/gemm/channels_last.h"

#include "plugins/devices/cpu/gemm/division.h"
#include "plugins/devices/cpu/gemm/im2col.h"
#include "plugins/devices/cpu/gemm/microkernel.h"
#include "plugins/devices/cpu/gemm/packed_a.h"
#include "plugins/devices/cpu/gemm/packed_b.h"
#include "plugins/devices/cpu/gemm/skinny.h"
#include "plugins/devices/cpu/gemm/words.h"
#include "plugins/devices/cpu/lowering/summation.h"
#include "plugins/devices/cpu/lowering/sweep.h"

namespace sol::cpu {
namespace {

// The pixels that whole tiles leave over go in pairs: the fewest whose accumulators hide the latency of a multiply-add.
constexpr int kShortTile = 2;
constexpr int kRateUnit = 256;
constexpr int kMostPrefetches = 16;
// A is prefetched only for a shorter K, or shallow blocks of it. Otherwise the processor has time to fetch it by
// itself.
constexpr int64_t kShortK = 512;
constexpr int64_t kLongTile = 256;

// A short epilogue is applied to the accumulators in registers, which repeats its code for each accumulator.
// Integer sums take so little time that it pays for a longer one.
bool hasShortEpilogue(const Kernel& kernel, bool ofIntegers) {
  constexpr std::array kPlain{Op::Add, Op::Sub, Op::Mul, Op::Max, Op::Min};
  constexpr std::array kRequantizing{Op::Cast, Op::Bitcast, Op::MultiplyAdd, Op::Less, Op::Select, Op::ShiftRight};
  const int limit = ofIntegers ? 24 : 8;
  int operators = 0;
  for (NodeId id = 0; id < kernel.size(); ++id) {
    const Op op = kernel[id].op;
    const bool plain = std::ranges::count(kPlain, op) > 0 || (ofIntegers && std::ranges::count(kRequantizing, op) > 0);
    if (kernel[id].family() == ir::Family::Elementwise) operators += plain ? 1 : limit;
    if (kernel[id].family() == ir::Family::Assembly) operators += limit;
  }
  return operators < limit;
}

// By how much cache blocks are wider than a panel of `width`, and shallower than the schedule's depth. A B that is
// contiguous along a long N comes from memory fastest in wide blocks. Wider ones still pack A less often, if a task
// cannot keep it.
int wideningOf(const Contraction& contraction, int lanes, const Words& words, int width) {
  const bool liesInRows = contraction.weightsLieAlongN(lanes) && !PackedB::lieInBlocks(contraction, lanes, words);
  if (!liesInRows || provablyLess(contraction.n(), 4 * width)) return 1;
  const bool repacks = PackedA::isWanted(contraction, words, lanes) && PackedA::isNeverKept(contraction, words);
  return repacks && !provablyLess(contraction.n(), 8 * width) ? 8 : 4;
}

class ChannelsLastGemm {
 public:
  ChannelsLastGemm(Builder& b, const Contraction& contraction, const Machine& machine, const Schedule& schedule)
      : b_(b),
        c_(contraction),
        rows_(schedule.rows),
        vectors_(schedule.vectors),
        lanes_(machine.isa.lanes),
        width_(vectors_ * lanes_),
        words_(contraction, machine),
        channels_(words_.countFor(contraction.channels())),
        widening_(wideningOf(contraction, lanes_, words_, width_)),
        blocks_(channels_, contraction.taps(), lanes_),
        blockChannels_(blocks_.blockChannels(
            channelsOfBlock(channels_, contraction.taps(), std::max(schedule.depth / widening_, 1), lanes_))),
        blocksOfK_(max(ceilDiv(channels_, blockChannels_), 1)),
        blockPanels_(panelsOfBlock(schedule.depth)),
        weights_(contraction, lanes_, words_, blockPanels_ * vectors_, blockChannels_),
        input_(contraction, b.working(), lanes_, words_, weights_.scratchFloats()) {
    if (PackedA::isWanted(c_, words_, lanes_))
      packedA_.emplace(c_, words_, rows_, lanes_, blockChannels_, weights_.scratchFloats());
    const int64_t floats = int64_t{schedule.blockKiB} * 256;
    const int64_t blockPixels =
        std::max<int64_t>(floats / (packedA_ ? packedA_->floatsPerColumn() : input_.floatsPerColumn()), 1);
    division_ = divide(b, machine,
                       {.batches = c_.batches(),
                        .pixels = c_.m(),
                        .panels = ceilDiv(c_.n(), width_),
                        .work = c_.batches() * max(c_.m(), kPixelsOfAFetch) * depth() * ceilDiv(c_.n(), lanes_),
                        .granule = rows_,
                        .share = schedule.share,
                        .block = blockPixels});
    const Size& pixels = division_.mostPixels;
    accumulators_ =
        weights_.scratchFloats() + (packedA_ ? packedA_->scratchFloats(pixels) : input_.scratchFloats(pixels));
  }

  Grid emit() {
    if (!packedA_) input_.fetch(b_, division_.batch, division_.firstPixel, division_.endPixel);
    b_.loop(division_.firstPanel, division_.endPanel, blockPanels_, [&](const Size& firstPanel) {
      const Size panels = panelsFrom(firstPanel);
      b_.loop(blocksOfK_, [&](const Size& blockOfK) { cacheBlock(firstPanel, panels, blockOfK); });
    });
    return {division_.tasks, accumulators_ + blocks_.scratchFloats(accumulatorFloats())};
  }

 private:
  // What the tiles of one cache block of the weights have in common.
  struct BlockWork {
    PackedB::CacheBlock own;
    PackedB::CacheBlock next;
    Size blockOfK;
    Size channels;
    Size rate;        // Lines of `next` to fetch for each channel of each tile, in units of 1 / kRateUnit.
    Size prefetches;  // The cache lines that one call of the microkernel's `prefetch` fetches.
    Size panels;
    Size nextPanels;
  };

  // K, in which bytes count by the steps that they take.
  Size depth() const { return words_.areBytes() ? channels_ * words_.parts * product(c_.taps()) : c_.k(); }

  // For the accumulators of one panel.
  Size keptFloats() const {
    return ((blocksOfK_ == 1 ? 0 : division_.mostPixels) + std::max(rows_, kShortTile)) * width_;
  }

  // Accumulators wait in scratch memory between the blocks of K.
  Size accumulatorFloats() const { return keptFloats() * (blocksOfK_ == 1 ? 1 : blockPanels_); }

  int64_t panelsOfBlock(int64_t depth) const {
    const int64_t fitting = depth / (blockChannels_ * product(c_.taps()).constant());
    const Size panels = ceilDiv(c_.n(), width_);
    return std::max<int64_t>(panels.isConstant() ? std::min(fitting, panels.constant()) : fitting, 1);
  }

  // Those of the cache block that starts there.
  Size panelsFrom(const Size& firstPanel) {
    return blockPanels_ == 1 ? 1 : b_.name(min(division_.endPanel - firstPanel, blockPanels_));
  }

  // For one row of a tile, with the channels counted from the cache block's first.
  Im2col::Reader inputReader(const BlockWork& work, const Size& pixel, int row, const std::optional<Size>& number) {
    if (!packedA_) {
      return [read = input_.reader(b_, division_.batch, pixel), first = work.own.firstChannel * words_.parts](
                 const Size& channel, const Shape& tap) { return read(first + channel, tap); };
    }
    const Size local = pixel - division_.firstPixel;
    return [this, &packed = *packedA_, micropanel = number ? *number : b_.name(local / rows_),
            place = number ? row : b_.name(local % rows_)](const Size& channel, const Shape&) {
      return packed.read(b_, micropanel, place, channel);
    };
  }

  void cacheBlock(const Size& firstPanel, const Size& panels, const Size& blockOfK) {
    const Division& d = division_;
    BlockWork work{.own = {d.batch, firstPanel * vectors_, blockOfK * blockChannels_},
                   .blockOfK = blockOfK,
                   .channels = channelsInBlock(b_, channels_, blockChannels_, blockOfK)};
    const auto [nextPanel, nextBlockOfK] = d.after(b_, firstPanel, blockPanels_, blockOfK, blocksOfK_);
    work.next = {d.batch, nextPanel * vectors_, nextBlockOfK * blockChannels_};

    const Size tiles = b_.name((d.endPixel - d.firstPixel) / rows_);
    const int unroll = Microkernel::stepsAtOnce(c_.taps());
    const double lines = weights_.linesPerChannel(vectors_);
    work.panels = panels;
    work.nextPanels = panelsFrom(nextPanel);
    work.rate = b_.name(
        min(ceilDiv(static_cast<int64_t>(lines * kRateUnit), max(tiles, 1)), kMostPrefetches * kRateUnit / unroll));
    // A fixed count needs no loop.
    const int64_t fewestTiles = smallest(c_.m()) / rows_;
    const double most = std::ceil(lines * unroll / static_cast<double>(std::max<int64_t>(fewestTiles, 1)));
    work.prefetches = most <= 2 ? Size(static_cast<int64_t>(most)) : b_.name(ceilDiv(work.rate * unroll, kRateUnit));

    if (packedA_)
      packedA_->fetch(b_, {d.batch, d.firstPixel, d.endPixel}, blockOfK, work.channels, firstPanel - d.firstPanel);
    weights_.fetch(b_, work.own, panels * vectors_, work.channels);
    const auto across = [&](const Size& pixel, int rows, const std::optional<Size>& number) {
      b_.loop(panels, [&](const Size& panel) { tile(work, pixel, rows, panel, number); });
    };
    b_.loop(tiles, [&](const Size& number) { across(d.firstPixel + number * rows_, rows_, number); });
    if (c_.m() % rows_ == 0) return;
    b_.loop(b_.name(d.firstPixel + tiles * rows_), d.endPixel, kShortTile,
            [&](const Size& pixel) { across(pixel, kShortTile, std::nullopt); });
  }

  // Only whole tiles have a `number`.
  void tile(const BlockWork& work, const Size& firstPixel, int rows, const Size& panel,
            const std::optional<Size>& number) {
    const Size first = b_.name(firstPixel, number ? max(c_.m() - rows + 1, 1) : c_.m());
    Shape pixels;
    std::vector<Im2col::Reader> inputs;
    for (int i = 0; i < rows; ++i) {
      pixels.push_back(number || i == 0 ? first + i : b_.name(min(first + i, division_.endPixel - 1), c_.m()));
      inputs.push_back(inputReader(work, pixels.back(), i, number));
    }
    std::vector<PackedB::Reader> weights;
    weights.reserve(vectors_);
    for (int v = 0; v < vectors_; ++v) weights.push_back(weights_.reader(b_, work.own, panel * vectors_ + v));
    Microkernel tile{.rows = rows,
                     .vectors = vectors_,
                     .lanes = lanes_,
                     .steps = work.channels,
                     .taps = c_.taps(),
                     .result = accumulators_ +
                               (blocksOfK_ == 1 ? 0 : panel * keptFloats() + (first - division_.firstPixel) * width_),
                     .width = width_,
                     .scalar = [&](int row, const Size& step, const Shape& tap) { return inputs[row](step, tap); },
                     .vector = [&](int v, const Size& step, const Shape& tap) { return weights[v](step, tap); },
                     .words = words_};
    if (blocksOfK_ != 1) tile.resume = blocks_.resumes(b_, work.blockOfK, blockChannels_);
    // A tile with a long K has the time to fetch what its own epilogue needs. Otherwise it does so for the next tile.
    if (const bool hasTime = !provablyLess(depth(), kLongTile); hasTime || number) {
      b_.ifLess(blocksOfK_ - 2, work.blockOfK, [&] {
        prefetchResults(hasTime ? first : first + rows, rows, (work.own.firstVector + panel * vectors_) * lanes_);
      });
    }
    if (number) {
      tile.prefetch = [&](const Size& step) {
        // A cache line has the channels of four calls, which take a quarter of the next tile's rows each.
        for (int i = 0, each = (rows + 3) / 4;
             i < each && !packedA_ && (widening_ > 1 || provablyLess(depth(), kShortK)); ++i) {
          input_.prefetch(b_, division_.batch, first + rows + b_.name(step / 4 % 4) * each + i,
                          work.own.firstChannel + step);
        }
        const Size line =
            b_.name((b_.name(*number * work.panels + panel) * work.channels + step) * work.rate / kRateUnit);
        weights_.prefetch(b_, work.next, line, work.prefetches, work.nextPanels * vectors_);
      };
    }
    finish(tile, tile.accumulators(b_), pixels, work.own.firstVector + panel * vectors_, work.blockOfK,
           number.has_value());
  }

  void prefetchResults(const Size& firstPixel, int rows, const Size& firstFeature) {
    for (int row = 0; row < rows; ++row) {
      for (int feature = 0; feature < width_; feature += 16) {
        prefetchEpilogue(b_, c_.kernel(), c_.resultAt(division_.batch, firstFeature + feature, firstPixel + row));
      }
    }
  }

  void finish(const Microkernel& tile, const std::vector<Value>& accumulators, const Shape& pixels,
              const Size& firstVector, const Size& blockOfK, bool whole) {
    const auto column = [&](const Size& v, const std::function<Value(int row)>& sum) {
      const Size first = (firstVector + v) * lanes_;
      const bool surelyInside = v == 0 || ceilDiv(c_.n(), lanes_) % vectors_ == 0;
      b_.ifLess(surelyInside ? c_.n() - 1 : first, c_.n(), [&] {
        withVector(b_, first, c_.n(), lanes_, [&](const Size& feature, const Size&, const Lanes& lanes) {
          for (int i = 0; i < tile.rows; ++i) c_.write(b_, division_.batch, feature, pixels[i], lanes, sum(i));
        });
      });
    };
    if (whole && blocksOfK_ == 1 && hasShortEpilogue(c_.kernel(), words_.areBytes())) {
      for (int v = 0; v < vectors_; ++v) column(v, [&](int row) { return accumulators[row * vectors_ + v]; });
      return;
    }
    tile.store(b_, accumulators);
    blocks_.close(b_, blockOfK, blockChannels_, tile.result, tile.rows * width_, accumulatorFloats());
    b_.ifLess(blocksOfK_ - 2, blockOfK, [&] {
      b_.loop(vectors_, [&](const Size& v) {
        column(v, [&](int row) { return loadScratch(b_, tile.result + row * width_ + v * lanes_, lanes_); });
      });
    });
  }

  Builder& b_;
  const Contraction& c_;
  const int rows_;
  const int vectors_;
  const int lanes_;
  const int width_;
  const Words words_;
  const Size channels_;  // It counts words.
  const int widening_;
  const PartialTotals blocks_;
  const int64_t blockChannels_;
  const Size blocksOfK_;
  const int64_t blockPanels_;
  const PackedB weights_;
  Im2col input_;
  std::optional<PackedA> packedA_;  // If it is set, it replaces `input_`.
  Division division_;
  Size accumulators_;
};

Grid lowerChannelsLast(Builder& b, const Site& site, const Schedule& schedule) {
  const Machine& machine = site.machine;
  const Contraction contraction(site);
  const auto tiled = [&] { return ChannelsLastGemm(b, contraction, machine, schedule).emit(); };
  if (machine.inBands) return tiled();
  const Words words(contraction, machine);
  if (words.areBytes() || PackedB::lieInBlocks(contraction, machine.isa.lanes, words)) return tiled();
  return withGemv(b, contraction, machine, [&] { return withSkinnyGemm(b, contraction, machine, tiled); });
}

// A channels-first kernel would gather each tap of such an input, which costs more than scattering the output.
bool readsChannelsLast(const Contraction& contraction) {
  if (contraction.node().op != Op::Conv || ir::product(contraction.taps()) == 1 ||
      provablyLess(contraction.channels(), 8))
    return false;
  Shape at(contraction.node().type.shape.size());
  const auto first = ir::loop::addressOf(contraction.kernel(), contraction.node().operands[0], at);
  at[1] = 1;
  const auto second = ir::loop::addressOf(contraction.kernel(), contraction.node().operands[0], at);
  return first && second && second->offset - first->offset == 1;
}

// Whether B's blocked layout is a reason to use this kernel. A narrow B, as in a backward pass, can look prepacked by
// chance. That does not justify scattering a channels-first output when the input is channels-first too.
bool suitsItsBlocks(const Contraction& contraction, const Machine& machine) {
  const Words words(contraction, machine);
  return PackedB::lieInBlocks(contraction, machine.isa.lanes, words) &&
         (words.together > 1 || ir::product(contraction.taps()) != 1 ||
          !contraction.inputLiesAlongM(machine.isa.lanes));
}

bool matches(const Site& site) {
  const Op op = site.node().op;
  if (op == Op::IntegerMatmul || op == Op::IntegerConv) return true;
  if (op != Op::Matmul && op != Op::Conv) return false;
  const Contraction contraction(site);
  const bool suitsLayout = contraction.isChannelsLast() || readsChannelsLast(contraction) ||
                           (!contraction.hasFewFilters() && suitsItsBlocks(contraction, site.machine));
  const bool isTiny = contraction.hasFewFilters() && provablyLess(contraction.channels(), 3);
  return suitsLayout && contraction.k() != 0 && (op == Op::Matmul || (contraction.hasRowMajorM() && !isTiny));
}

// The microkernel's tiles, by the time that the busiest thread is expected to take.
Tiles rankedTiles(const Extents& e, const Machine& machine, bool winograd) {
  const auto tasks = static_cast<double>(e.tasks);
  const auto cost = [&](std::pair<int, int> tile) {
    const auto [rows, vectors] = tile;
    const double panels = std::ceil(e.vectors / vectors);
    const auto panelThreads = static_cast<double>(panelPartsFor(
        static_cast<int64_t>(e.pixels), static_cast<int64_t>(panels), e.tasks, rows, kPixelsWorthAThread));
    const double pixels = std::ceil(e.pixels / std::floor(tasks / panelThreads));
    const double whole = std::floor(pixels / rows) * rows;
    const double done = winograd ? roundedUp(pixels, rows) : whole + 1.5 * roundedUp(pixels - whole, 2);
    // Loads compete with the arithmetic, and those of weights come from the L2 cache. Those from rows of weights
    // miss the TLB too.
    const double loads = (0.2 * rows + (e.readsRows ? 1 : 0.5) * vectors) / (rows * vectors);
    const double stalls = std::max(10.0 / (rows * vectors), 1.0);
    const double own = std::ceil(panels / panelThreads) * vectors;
    // Beyond an equal part of B, a thread fetches what others fetch too.
    const double refetched = (own - e.vectors / tasks) * kPixelsWorthAThread / kFetchesOfAShare;
    return own * done * (1 + loads) * stalls + refetched;
  };
  // Rows may lie a multiple of 4 KiB apart, and then share the eight ways of one set of the L1 cache.
  Tiles tiles;
  for (int vectors = 1; vectors <= 6; ++vectors) {
    const int most =
        std::min((machine.isa.registers - vectors - 1 - (e.needsProduct ? 1 : 0)) / vectors - (e.needsBiases ? 1 : 0),
                 vectors == 1 ? 12 : 8);
    for (int rows = std::max(most - (winograd ? 4 : 2), 4); rows <= most; ++rows) tiles.emplace_back(rows, vectors);
  }
  std::ranges::stable_sort(tiles, {}, cost);
  return tiles;
}

Schedule heuristic(const Site& site) { return channelsLastHeuristic(site, false); }

std::vector<Schedule> candidates(const Site& site, const Schedule& centre, const ir::Search& search) {
  Schedule direct = centre;
  direct.winograd = 0;
  return channelsLastSpace(site, search, false).around(direct, search.reach);
}

std::string traitsOf(const Site& site, const ir::Search& /*search*/) {
  const Contraction contraction(site);
  const Words words(contraction, site.machine);
  return std::string(PackedB::lieInBlocks(contraction, site.machine.isa.lanes, words) ? " prepacked" : " packing") +
         (words.together == 2 ? " paired"
          : words.parts == 2  ? " widened"
                              : "");
}

}  // namespace

Extents extentsOf(const Contraction& contraction, const Machine& machine, bool winograd) {
  Size pixels = contraction.m();
  if (winograd) {
    const Shape& out = contraction.node().type.shape;
    pixels = out[0] * ceilDiv(out[2], 7 - contraction.taps()[0]) * ceilDiv(out[3], 7 - contraction.taps()[1]);
  }
  // If the number of tokens or the image's size is variable, a typical one stands in.
  const bool unknown = !contraction.m().isConstant() && smallest(contraction.m()) < 4;
  const int64_t side = winograd ? 24 / (7 - contraction.taps()[0].constant()) : contraction.taps().size() > 1 ? 24 : 12;
  const auto count = static_cast<double>(unknown ? side * side : std::max<int64_t>(smallest(pixels), 1));
  const auto features =
      static_cast<double>(contraction.n().isConstant() ? std::max<int64_t>(contraction.n().constant(), 1) : 768);
  const Words words(contraction, machine);
  return {count,
          std::ceil(features / machine.isa.lanes),
          tasksOfBatch(machine.threads, smallest(contraction.batches())).constant(),
          words.parts > 1,
          words.isBiased,
          PackedB::isReadInRows(contraction, machine.isa.lanes, words)};
}

Schedule channelsLastHeuristic(const Site& site, bool winograd) {
  constexpr int64_t kPixelsWorthABlock = 192;
  const Machine& machine = site.machine;
  const Contraction contraction(site);
  const Extents extents = extentsOf(contraction, machine, winograd);
  const auto [rows, vectors] = rankedTiles(extents, machine, winograd).front();
  // A cache block of the weights takes a quarter of the L2 cache that such processors have, and so does the next.
  const int blockKiB = machine.isa.lanes == 16 ? 256 : 128;
  const Words words(contraction, machine);
  // Rows that are read in place may share a few of the cache's sets, which hold no more than 256 of them.
  constexpr int kDepthOfRows = 4 * 256;
  const int depth = extents.readsRows ? kDepthOfRows : blockKiB * 256 / (vectors * machine.isa.lanes * words.parts);
  // A block's pixels must be enough to pay for fetching all the weights. Those that are copied should fit the L2 cache.
  const Size strides = isConvolution(contraction.node().op)
                           ? ir::product(windowOf(contraction.kernel(), contraction.node()).strides)
                           : 1;
  // They are copied in whole lines, which in three dimensions are planes.
  const int64_t line =
      contraction.taps().size() > 1 ? ir::product(std::span(contraction.node().type.shape).subspan(3)).nominal() : 1;
  const Size channels =
      words.areBytes() ? words.countFor(contraction.channels()) * words.parts : contraction.channels();
  const int64_t enough =
      std::min<int64_t>(std::max(kPixelsWorthABlock, line) * (channels * strides).nominal() / 256, 8192);
  const bool isScaled = contraction.kernel()[contraction.node().operands[0]].op == Op::Mul;
  const int usual = ir::product(contraction.taps()) != 1                       ? 256
                    : PackedA::isWanted(contraction, words, machine.isa.lanes) ? 512
                    : isScaled                                                 ? 32
                                                                               : 1024;
  const int block = winograd ? 384 : std::max(usual, static_cast<int>(enough));
  return {rows, vectors, depth, block, kPixelsWorthAThread, winograd};
}

BlockingSpace channelsLastSpace(const Site& site, const ir::Search& search, bool inSquares) {
  const Contraction contraction(site);
  const auto tiles = [contraction, inSquares, &machine = site.machine](const Schedule& schedule) {
    const bool winograd = inSquares && schedule.winograd != 0;
    return rankedTiles(extentsOf(contraction, machine, winograd), machine, winograd);
  };
  return {.tiles = tiles,
          .m = search.valueOf(contraction.m()),
          .k = search.valueOf(contraction.k()),
          .threads = site.machine.threads};
}

extern constexpr KernelKind kChannelsLastGemm{matches,   lowerChannelsLast, kBlockingKnobs,
                                              heuristic, candidates,        traitsOf};

}  // namespace sol::cpu
