// Matmul and convolution with lanes over the output's features. A portion of the weights stays in the L2 cache while a
// block of pixels streams past it, each number broadcast, and the next portion is fetched from memory meanwhile.
#include <cmath>

#include "plugins/devices/cpu/division.h"
#include "plugins/devices/cpu/pairs.h"
#include "plugins/devices/cpu/panels.h"
#include "plugins/devices/cpu/patch.h"
#include "plugins/devices/cpu/strips.h"
#include "plugins/devices/cpu/summation.h"
#include "plugins/devices/cpu/sweep.h"
#include "plugins/devices/cpu/tile.h"

namespace sol::cpu {
namespace {

// The pixels that whole tiles leave over go in pairs: the fewest whose sums hide the latency of a multiply-add.
constexpr int kShortTile = 2;
constexpr int kRateUnit = 256;
constexpr int kMostPrefetches = 16;
// Tiles of longer sums leave the processor time to fetch their inputs by itself.
constexpr int64_t kShortSums = 512;

// An epilogue without long functions is applied in the registers, at the price of a copy for each.
bool hasShortEpilogue(const Kernel& kernel) {
  int operators = 0;
  for (NodeId id = 0; id < kernel.size(); ++id) {
    const Op op = kernel[id].op;
    const bool plain = op == Op::Add || op == Op::Sub || op == Op::Mul || op == Op::Max || op == Op::Min;
    if (kernel[id].family() == ir::Family::Elementwise) operators += plain ? 1 : 8;
    if (kernel[id].family() == ir::Family::Assembly) operators += 8;
  }
  return operators < 8;
}

class FeatureLanes {
 public:
  FeatureLanes(Builder& b, const Product& product, const Machine& machine, const Schedule& schedule)
      : b_(b),
        p_(product),
        rows_(schedule.rows),
        vectors_(schedule.vectors),
        lanes_(machine.isa.lanes),
        width_(vectors_ * lanes_),
        paired_(multipliesPairs(product, machine)),
        multiplyAdd_(paired_ ? pairMultiplier(machine.isa) : ir::loop::fma),
        channels_(product.channels() / (paired_ ? 2 : 1)),
        blocks_(channels_, product.taps(), lanes_),
        passChannels_(blocks_.passChannels(
            channelsOfPass(channels_, product.taps(), std::max(schedule.depth / (hasLongRows() ? 4 : 1), 1), lanes_))),
        passes_(max(ceilDiv(channels_, passChannels_), 1)),
        portionPanels_(panelsOfPortion(schedule.depth)),
        weights_(product, lanes_, paired_, portionPanels_ * vectors_, passChannels_, 0),
        input_(product, b.working(), lanes_, paired_, weights_.scratchFloats()) {
    if (!paired_ && Strips::areWorthCopying(p_, lanes_))
      strips_.emplace(p_, rows_, lanes_, passChannels_, weights_.scratchFloats());
    const int64_t floats = int64_t{schedule.blockKiB} * 256;
    const int64_t blockPixels = std::max<int64_t>(floats / input_.floatsPerColumn(), 1);
    division_ = divide(b, machine,
                       {.batches = p_.batches(),
                        .pixels = p_.columns(),
                        .panels = ceilDiv(p_.rows(), width_),
                        .work = p_.batches() * p_.columns() * p_.depth() * ceilDiv(p_.rows(), lanes_),
                        .granule = rows_,
                        .share = schedule.share,
                        .block = blockPixels});
    const Size& pixels = division_.mostPixels;
    sums_ = weights_.scratchFloats() + (strips_ ? strips_->scratchFloats(pixels) : input_.scratchFloats(pixels));
  }

  Grid emit() {
    if (!strips_) input_.fetch(b_, division_.batch, division_.firstPixel, division_.endPixel);
    b_.loop(division_.firstPanel, division_.endPanel, portionPanels_, [&](const Size& firstPanel) {
      const Size panels = portionPanels_ == 1 ? 1 : b_.name(min(division_.endPanel - firstPanel, portionPanels_));
      b_.loop(passes_, [&](const Size& pass) { portion(firstPanel, panels, pass); });
    });
    return {division_.tasks, sums_ + blocks_.scratchFloats(sumFloats())};
  }

 private:
  // What the tiles of one portion of the weights have in common.
  struct Sweep {
    Panels::Portion own;
    Panels::Portion next;
    Size pass;
    Size channels;
    Size rate;        // Lines of `next` to fetch for each channel of each tile, in units of 1 / kRateUnit.
    Size prefetches;  // At a time.
    Size panels;
  };

  // For the sums of one panel.
  Size keptFloats() const { return ((passes_ == 1 ? 0 : division_.mostPixels) + std::max(rows_, kShortTile)) * width_; }

  // Sums wait in scratch memory between passes.
  Size sumFloats() const { return keptFloats() * (passes_ == 1 ? 1 : portionPanels_); }

  // Such weights come from memory fastest in wide, shallow portions.
  bool hasLongRows() const {
    return p_.weightsLieAlongRows(lanes_) && !Panels::lieInBlocks(p_, lanes_, paired_) &&
           !provablyLess(p_.rows(), 4 * width_);
  }

  int64_t panelsOfPortion(int64_t depth) const {
    const int64_t fitting = depth / (passChannels_ * product(p_.taps()).constant());
    const Size panels = ceilDiv(p_.rows(), width_);
    return std::max<int64_t>(panels.isConstant() ? std::min(fitting, panels.constant()) : fitting, 1);
  }

  // For one row of a tile, with the channels counted from the pass's first.
  Patch::Reader inputReader(const Sweep& sweep, const Size& pixel, int row, const std::optional<Size>& number) {
    if (!strips_) {
      return [read = input_.reader(b_, division_.batch, pixel), first = sweep.own.firstChannel](
                 const Size& channel, const Shape& tap) { return read(first + channel, tap); };
    }
    const Size local = pixel - division_.firstPixel;
    return [this, &strips = *strips_, strip = number ? *number : b_.name(local / rows_),
            place = number ? row : b_.name(local % rows_)](const Size& channel, const Shape&) {
      return strips.read(b_, strip, place, channel);
    };
  }

  void portion(const Size& firstPanel, const Size& panels, const Size& pass) {
    const Division& d = division_;
    Sweep sweep{.own = {d.batch, firstPanel * vectors_, pass * passChannels_},
                .pass = pass,
                .channels = channelsInPass(b_, channels_, passChannels_, pass)};
    const auto [nextPanel, nextPass] = d.after(b_, firstPanel, portionPanels_, pass, passes_);
    sweep.next = {d.batch, nextPanel * vectors_, nextPass * passChannels_};

    const Size tiles = b_.name((d.endPixel - d.firstPixel) / rows_);
    const int unroll = Tile::stepsAtOnce(p_.taps());
    const double lines = weights_.linesPerChannel(vectors_);
    sweep.panels = panels;
    sweep.rate = b_.name(
        min(ceilDiv(static_cast<int64_t>(lines * kRateUnit), max(tiles, 1)), kMostPrefetches * kRateUnit / unroll));
    // A fixed count needs no loop.
    const int64_t fewestTiles = smallest(p_.columns()) / rows_;
    const double most = std::ceil(lines * unroll / static_cast<double>(std::max<int64_t>(fewestTiles, 1)));
    sweep.prefetches = most <= 2 ? Size(static_cast<int64_t>(most)) : b_.name(ceilDiv(sweep.rate * unroll, kRateUnit));

    if (strips_) {  // With a single pass, the first portion's serve all.
      b_.ifLess(min(firstPanel - d.firstPanel, 1), passes_,
                [&] { strips_->fetch(b_, d.batch, d.firstPixel, d.endPixel, sweep.own.firstChannel, sweep.channels); });
    }
    weights_.fetch(b_, sweep.own, panels * vectors_, sweep.channels);
    const auto across = [&](const Size& pixel, int rows, const std::optional<Size>& number) {
      b_.loop(panels, [&](const Size& panel) { tile(sweep, pixel, rows, panel, number); });
    };
    b_.loop(tiles, [&](const Size& number) { across(d.firstPixel + number * rows_, rows_, number); });
    if (p_.columns() % rows_ == 0) return;
    b_.loop(b_.name(d.firstPixel + tiles * rows_), d.endPixel, kShortTile,
            [&](const Size& pixel) { across(pixel, kShortTile, std::nullopt); });
  }

  // Only whole tiles have a `number`.
  void tile(const Sweep& sweep, const Size& firstPixel, int rows, const Size& panel,
            const std::optional<Size>& number) {
    const Size first = b_.name(firstPixel, number ? max(p_.columns() - rows + 1, 1) : p_.columns());
    Shape pixels;
    std::vector<Patch::Reader> inputs;
    for (int i = 0; i < rows; ++i) {
      pixels.push_back(number || i == 0 ? first + i : b_.name(min(first + i, division_.endPixel - 1), p_.columns()));
      inputs.push_back(inputReader(sweep, pixels.back(), i, number));
    }
    std::vector<Panels::Reader> weights;
    weights.reserve(vectors_);
    for (int v = 0; v < vectors_; ++v) weights.push_back(weights_.reader(b_, sweep.own, panel * vectors_ + v));
    Tile tile{.rows = rows,
              .vectors = vectors_,
              .lanes = lanes_,
              .steps = sweep.channels,
              .taps = p_.taps(),
              .result = sums_ + (passes_ == 1 ? 0 : panel * keptFloats() + (first - division_.firstPixel) * width_),
              .width = width_,
              .scalar = [&](int row, const Size& step, const Shape& tap) { return inputs[row](step, tap); },
              .vector = [&](int v, const Size& step, const Shape& tap) { return weights[v](step, tap); },
              .multiplyAdd = multiplyAdd_};
    if (passes_ != 1) tile.resume = blocks_.resumes(b_, sweep.pass, passChannels_);
    if (number) {
      b_.ifLess(passes_ - 2, sweep.pass,
                [&] { prefetchResults(first + rows, (sweep.own.firstVector + panel * vectors_) * lanes_); });
      tile.prefetch = [&](const Size& step) {
        // A cache line has the channels of four calls, which take a quarter of the next tile's rows each.
        for (int i = 0, each = (rows + 3) / 4; i < each && !strips_ && provablyLess(p_.depth(), kShortSums); ++i) {
          input_.prefetch(b_, division_.batch, first + rows + b_.name(step / 4 % 4) * each + i,
                          sweep.own.firstChannel + step);
        }
        const Size line =
            b_.name((b_.name(*number * sweep.panels + panel) * sweep.channels + step) * sweep.rate / kRateUnit);
        weights_.prefetch(b_, sweep.next, line, sweep.prefetches);
      };
    }
    finish(tile, tile.sums(b_), pixels, sweep.own.firstVector + panel * vectors_, sweep.pass, number.has_value());
  }

  void prefetchResults(const Size& firstPixel, const Size& firstFeature) {
    for (int row = 0; row < rows_; ++row) {
      for (int feature = 0; feature < width_; feature += 16) {
        prefetchEpilogue(b_, p_.kernel(), p_.resultAt(division_.batch, firstFeature + feature, firstPixel + row));
      }
    }
  }

  void finish(const Tile& tile, const std::vector<Value>& sums, const Shape& pixels, const Size& firstVector,
              const Size& pass, bool whole) {
    const auto column = [&](const Size& v, const std::function<Value(int row)>& sum) {
      const Size first = (firstVector + v) * lanes_;
      const bool surelyInside = v == 0 || ceilDiv(p_.rows(), lanes_) % vectors_ == 0;
      b_.ifLess(surelyInside ? p_.rows() - 1 : first, p_.rows(), [&] {
        withVector(b_, first, p_.rows(), lanes_, [&](const Size& feature, const Size&, const Lanes& lanes) {
          for (int i = 0; i < tile.rows; ++i) p_.write(b_, division_.batch, feature, pixels[i], lanes, sum(i));
        });
      });
    };
    if (whole && passes_ == 1 && hasShortEpilogue(p_.kernel())) {
      for (int v = 0; v < vectors_; ++v) column(v, [&](int row) { return sums[row * vectors_ + v]; });
      return;
    }
    tile.store(b_, sums);
    blocks_.close(b_, pass, passChannels_, tile.result, tile.rows * width_, sumFloats());
    b_.ifLess(passes_ - 2, pass, [&] {
      b_.loop(vectors_, [&](const Size& v) {
        column(v, [&](int row) { return loadScratch(b_, tile.result + row * width_ + v * lanes_, lanes_); });
      });
    });
  }

  Builder& b_;
  const Product& p_;
  const int rows_;
  const int vectors_;
  const int lanes_;
  const int width_;
  const bool paired_;
  const MultiplyAdd multiplyAdd_;
  const Size channels_;  // Or their pairs.
  const PassBlocks blocks_;
  const int64_t passChannels_;
  const Size passes_;
  const int64_t portionPanels_;
  const Panels weights_;
  Patch input_;
  std::optional<Strips> strips_;  // In its place.
  Division division_;
  Size sums_;
};

}  // namespace

Grid lowerFeatureLanes(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine,
                       const Schedule& schedule) {
  const Product product(kernel, anchor);
  const auto tiled = [&] { return FeatureLanes(b, product, machine, schedule).emit(); };
  if (Panels::lieInBlocks(product, machine.isa.lanes, multipliesPairs(product, machine))) return tiled();
  return withFewColumns(b, product, machine, tiled);
}

}  // namespace sol::cpu
