// The gradient of a convolution's weights from channels-last operands: dW[filter][channel][tap] is the sum over the
// pixels of dY[pixel][filter] * X[pixel + tap][channel]. Vector lanes run along the filters, the microkernel's rows are
// pairs of a channel and a tap, and its steps are pixels.
//
//   for each task's part of the batch, block of channels and block of filters, whose sums stay in the L2 cache
//     for each box of pixels
//       copy both operands (pixel_box.h)
//       by Winograd's method if the schedule and the box's values allow it (winograd.h), and otherwise:
//       for each panel of `vectors` vectors, and each tile of `rows` rows: the microkernel, added to the sums
//     transpose the sums, a square at a time, and apply the epilogue
//
// Operands that hold bfloat16 are multiplied in pairs, of one pixel from each half of a box. Each box is a partial sum,
// and its size does not depend on the tile.
#include <numeric>

#include "plugins/devices/cpu/conv/winograd_transforms.h"
#include "plugins/devices/cpu/gemm/blocking.h"
#include "plugins/devices/cpu/gemm/microkernel.h"
#include "plugins/devices/cpu/gradient/winograd.h"

namespace sol::cpu {
namespace {

// A box of the direct method has this many pixels, and a task's sums about this many vectors.
constexpr int64_t kBoxPixels = 256;
constexpr int64_t kVectorsOfSums = 4096;
// Winograd's method has a sum at each point, and keeps a box's tiles transformed too.
constexpr int64_t kBoxTiles = 32;
constexpr int64_t kTiledChannels = 32;

int64_t tapsOf(const Contraction& contraction) {
  return ir::product(std::span(contraction.node().type.shape).subspan(2)).constant();
}

// The most that a task takes at a time.
PixelBox::Capacity capacityOf(const Contraction& contraction, const Machine& machine, const Schedule& schedule) {
  const int lanes = machine.isa.lanes;
  const int64_t channels = contraction.node().type.shape[1].constant();
  const int width = schedule.vectors * lanes;
  const bool winograd = schedule.winograd != 0;
  const int side = winograd ? WinogradGradient::tileSide(contraction) : 1;
  const int64_t mostFilters = winograd ? 64 : tapsOf(contraction) > 1 ? 128 : 256;
  const int64_t panels = std::clamp<int64_t>(mostFilters / width, 1, ceilDiv(contraction.n(), width).constant());
  const int64_t fitting =
      winograd ? kTiledChannels : kVectorsOfSums / (panels * schedule.vectors * tapsOf(contraction));
  return {.pixels = winograd ? kBoxTiles * side * side : kBoxPixels,
          .channels = std::min(std::clamp<int64_t>(fitting / lanes * lanes, lanes, 256), channels),
          .panels = panels,
          .panelVectors = schedule.vectors,
          .granule = side,
          .measures = winograd,
          .pairs = !winograd && Words::pairsOf(contraction, machine).arePairs()};
}

class DenseGradient {
 public:
  DenseGradient(Builder& b, const Site& site, const Schedule& schedule)
      : b_(b),
        c_(site),
        out_(c_.node().type.shape),
        window_(out_.begin() + 2, out_.end()),
        taps_(tapsOf(c_)),
        rows_(schedule.rows),
        vectors_(schedule.vectors),
        lanes_(site.machine.isa.lanes),
        width_(vectors_ * lanes_),
        capacity_(capacityOf(c_, site.machine, schedule)),
        pairs_(Words::pairsOf(c_, site.machine)),
        box_(b, c_, lanes_, capacity_),
        line_(oddVectors(capacity_.panels * width_, lanes_)),
        sums_(b.name(box_.scratchFloats())),
        square_(sums_ + capacity_.channels * taps_ * line_) {
    grid_.scratchFloats = box_.scratchFloats() + (square_ - sums_) + lanes_ * lanes_;
    if (schedule.winograd != 0) {
      winograd_.emplace(b, c_, box_, capacity_, rows_, lanes_, grid_.scratchFloats);
      grid_.scratchFloats = winograd_->scratchEnd();
    }
    divide(site.machine);
  }

  Grid emit() {
    const Size rows = channels_.count * taps_;
    const Size panels = b_.name(ceilDiv(filters_.count, width_));
    b_.loop(0, rows * line_, lanes_, [&](const Size& i) { storeScratch(b_, sums_ + i, splat(b_.real(0), lanes_)); });
    if (winograd_) winograd_->clear();
    const Size groups = ir::ConvView{c_.node()}.groups();
    const Size group = b_.name(batch_ % groups, groups);
    const PixelBox::Channels ofInput{group * out_[1] + channels_.first, channels_.count};
    const PixelBox::Channels ofGradient{group * c_.n() + filters_.first, filters_.count};
    box_.forEach(b_.name(batch_ / groups), ofInput, ofGradient, [&](const Shape& counts) {
      const auto multiply = [&](const Shape& steps, const Words& words) {
        b_.loop(panels, [&](const Size& panel) {
          b_.loop(0, rows, rows_, [&](const Size& first) { tile(steps, words, panel, first); });
        });
      };
      const auto inFloats = [&] { multiply(counts, {}); };
      if (winograd_) {
        b_.branch(winograd_->suits(counts), [&] { winograd_->add(counts, channels_.count, panels); }, inFloats);
      } else if (capacity_.pairs) {
        const std::pair<Value, Shape> halves = box_.pairUp(counts, channels_.count, panels);
        b_.branch(halves.first, [&] { multiply(halves.second, pairs_); }, inFloats);
      } else {
        inFloats();
      }
    });
    b_.loop(b_.name(ceilDiv(filters_.count, lanes_)), [&](const Size& vector) {
      if (winograd_) addSumsOf(*winograd_, vector);
      write(vector);
    });
    return grid_;
  }

 private:
  // The blocks are as large as they may be, unless that leaves threads idle or gives some of them one more.
  void divide(const Machine& machine) {
    const int64_t planes = ceilDiv(out_[1], lanes_).constant();
    const int64_t panels = ceilDiv(c_.n(), width_).constant();
    const int64_t fewestOfFilters = ir::ceilDiv(panels, capacity_.panels).constant();
    const Size fewestOfChannels = ceilDiv(planes, ir::ceilDiv(capacity_.channels, lanes_));
    const Size batches = max(c_.batches(), 1);
    const Size threads = threadsFor(machine, batches * c_.m() * c_.k() * ceilDiv(c_.n(), lanes_));
    const Size unit = ceilDiv(min(threads, machine.threads / std::gcd(machine.threads, fewestOfFilters)), batches);
    const Size ofChannels = min(ceilDiv(fewestOfChannels, unit) * unit, planes);
    const Size ofFilters = min(max(ceilDiv(threads, batches * ofChannels), fewestOfFilters), panels);
    grid_.tasks = c_.batches() * ofChannels * ofFilters;
    const Shape parts{b_.name(c_.batches()), b_.name(ofChannels), b_.name(ofFilters)};
    const Shape part = unflatten(taskIndex(b_, grid_.tasks), parts);
    batch_ = b_.name(part[0], c_.batches());
    const auto shareOf = [&](int axis, int64_t units, int each, const Size& total) -> PixelBox::Channels {
      if (parts[axis] == 1 || units == 1) return {0, total};
      const Size first = boundary(b_, part[axis], parts[axis], units);
      const Size count = b_.name(boundary(b_, part[axis] + 1, parts[axis], units) - first) * each;
      if (total % each == 0) return {first * each, count};
      if (total % lanes_ == 0) return {first * each, b_.name(min(count, total - first * each) / lanes_) * lanes_};
      return {first * each, b_.name(min(count, total - first * each))};
    };
    channels_ = shareOf(1, planes, lanes_, out_[1]);
    filters_ = shareOf(2, panels, width_, c_.n());
  }

  void tile(const Shape& counts, const Words& words, const Size& panel, const Size& first) {
    // A tile's rows are neighbouring channels under one tap, which share a cache line.
    Shape corners;
    Shape rows;
    for (const Size& number : tileRows(b_, first, rows_, channels_.count * taps_)) {
      const Size tap = taps_ == 1 ? 0 : b_.name(number / channels_.count, taps_);
      const Size channel = b_.name(number - tap * channels_.count);
      corners.push_back(b_.name(box_.channelOffset(channel) + box_.tapOffset(unflatten(tap, window_))));
      rows.push_back(channel * taps_ + tap);
    }
    const auto pixelOf = [](const Size& image, Shape position) {
      position.insert(position.begin(), image);
      return position;
    };
    Microkernel tile{.rows = rows_,
                     .vectors = vectors_,
                     .lanes = lanes_,
                     .steps = counts.front(),
                     .taps = Shape(counts.begin() + 1, counts.end()),
                     .words = words};
    tile.scalar = [&](int row, const Size& image, const Shape& position) {
      return loadScratch(b_, corners[row] + box_.pixelOffset(pixelOf(image, position)), 1);
    };
    tile.vector = [&](int v, const Size& image, const Shape& position) {
      return loadScratch(b_, box_.gradientAt(panel, pixelOf(image, position)) + v * lanes_, lanes_);
    };
    const std::vector<Value> sums = tile.accumulators(b_);
    for (int row = 0; row < rows_; ++row) {
      b_.ifLess(row == 0 ? 0 : first + row, row == 0 ? 1 : channels_.count * taps_, [&] {
        for (int v = 0; v < vectors_; ++v) add(rows[row], panel * vectors_ + v, sums[row * vectors_ + v]);
      });
    }
  }

  Size sumAt(const Size& row, const Size& vector) const { return sums_ + row * line_ + vector * lanes_; }

  void add(const Size& row, const Size& vector, Value term) {
    storeScratch(b_, sumAt(row, vector), loadScratch(b_, sumAt(row, vector), lanes_) + term);
  }

  void addSumsOf(const WinogradGradient& winograd, const Size& vector) {
    b_.loop(channels_.count, [&](const Size& channel) {
      winograd.finish(channel, vector, [&](int tap, Value sum) { add(channel * taps_ + tap, vector, sum); });
    });
  }

  // Lanes then run along what is innermost in the output: a filter's channels and taps together, or else its channels.
  void write(const Size& vector) {
    const int64_t apart = c_.hasRowMajorM() ? 1 : taps_;
    const int64_t together = taps_ / apart;
    const Size count = channels_.count * together;
    const Size filters = b_.name(min(filters_.count - vector * lanes_, lanes_));
    b_.loop(apart, [&](const Size& tap) {
      b_.loop(0, count, lanes_, [&](const Size& done) {
        const std::vector<Value> square = transposed(ir::mapped(tileRows(b_, done, lanes_, count), [&](const Size& i) {
          return loadScratch(b_, sumAt(i * apart + tap, vector), lanes_);
        }));
        for (int i = 0; i < lanes_; ++i) storeScratch(b_, square_ + i * lanes_, square[i]);
        const Size index = b_.consecutive(channels_.first * together + done, out_[1] * together, lanes_);
        Lanes lanes{lanes_};
        if (count % lanes_ != 0) lanes.mask = b_.less(index, channels_.first * together + count);
        b_.loop(filters, [&](const Size& i) {
          Shape at = unflatten(index % together + tap, window_);
          at.insert(at.begin(), {batch_ * c_.n() + filters_.first + vector * lanes_ + i, index / together});
          writeOutput(b_, c_.kernel(), at, lanes, loadScratch(b_, square_ + i * lanes_, lanes_));
        });
      });
    });
  }

  Builder& b_;
  const Contraction c_;
  const Shape& out_;
  const Shape window_;
  const int64_t taps_;
  const int rows_;
  const int vectors_;
  const int lanes_;
  const int width_;
  const PixelBox::Capacity capacity_;
  const Words pairs_;
  const PixelBox box_;
  const Size line_;  // The floats from one row's sums to the next's.
  // Offsets in scratch memory.
  const Size sums_;
  const Size square_;
  std::optional<WinogradGradient> winograd_;
  Grid grid_;
  // This task's part and group, and its share of that group.
  Size batch_;
  PixelBox::Channels channels_;
  PixelBox::Channels filters_;
};

bool mayTransform(const Site& site) {
  const Contraction contraction(site);
  return suitsSquareTiles(site, site.node().type.shape[1]) && !provablyLess(contraction.n(), kFewestTiledChannels) &&
         isChannelsLast(contraction, 0, site.machine.isa.lanes);
}

Grid lower(Builder& b, const Site& site, const Schedule& schedule) {
  Schedule allowed = schedule;
  if (!mayTransform(site)) allowed.winograd = 0;
  return DenseGradient(b, site, allowed).emit();
}

bool matches(const Site& site) {
  if (site.node().op != Op::ConvGradient) return false;
  const Contraction contraction(site);
  const int lanes = site.machine.isa.lanes;
  const bool hasWeights = (contraction.m() * contraction.n()).isConstant() && contraction.m() * contraction.n() != 0;
  return hasWeights && (isChannelsLast(contraction, 1, lanes) || isChannelsLast(contraction, 0, lanes));
}

// The microkernel's tiles, by the time that they are expected to take.
Tiles tilesOf(const Site& site, const Schedule& schedule) {
  const Contraction contraction(site);
  const Isa& isa = site.machine.isa;
  const auto cost = [&](std::pair<int, int> tile) {
    const auto [rows, vectors] = tile;
    const PixelBox::Capacity capacity =
        capacityOf(contraction, site.machine, {.vectors = vectors, .winograd = schedule.winograd});
    const auto own = static_cast<double>(capacity.channels * (schedule.winograd != 0 ? 1 : tapsOf(contraction)));
    const double loads = (0.2 * rows + 0.5 * vectors) / (rows * vectors);
    const double stalls = std::max(10.0 / (rows * vectors), 1.0);
    return roundedUp(static_cast<double>(contraction.n().constant()), vectors * isa.lanes) * roundedUp(own, rows) /
           own * (1 + loads) * stalls;
  };
  Tiles tiles;
  for (int vectors = 1; vectors <= 6; ++vectors) {
    // Each row has an address in a register.
    const int most = std::min((isa.registers - vectors - 1) / vectors, 9);
    for (int rows = std::max(most - 2, 4); rows <= most; ++rows) tiles.emplace_back(rows, vectors);
  }
  std::ranges::stable_sort(tiles, {}, cost);
  return tiles;
}

Schedule scheduleWith(const Site& site, bool winograd) {
  Schedule schedule{.depth = 1, .blockKiB = 1, .share = 1, .winograd = winograd};
  std::tie(schedule.rows, schedule.vectors) = tilesOf(site, schedule).front();
  return schedule;
}

// Whether the tiles' multiplications, with their transforms, are fewer than the direct method's.
bool gainsByWinograd(const Site& site) {
  constexpr double kTransforms = 1.4;
  const Contraction contraction(site);
  const Shape& pixels = site.kernel[site.node().operands[1]].type.shape;
  const int side = WinogradGradient::tileSide(contraction);
  const auto tiles = static_cast<double>((ceilDiv(pixels[2], side) * ceilDiv(pixels[3], side)).nominal());
  return kTransforms * kTilePoints * tiles <
         static_cast<double>((pixels[2] * pixels[3] * tapsOf(contraction)).nominal());
}

Schedule heuristic(const Site& site) { return scheduleWith(site, mayTransform(site) && gainsByWinograd(site)); }

std::vector<Schedule> candidates(const Site& site, const Schedule& centre, const ir::Search& search) {
  BlockingSpace space{[&](const Schedule& schedule) { return tilesOf(site, schedule); }};
  if (mayTransform(site)) space.otherAlgorithm = scheduleWith(site, centre.winograd == 0);
  return space.around(centre, search.reach);
}

std::string traitsOf(const Site& site, const ir::Search& /*search*/) {
  return mayTransform(site) ? " channels-last transformable" : " channels-last";
}

}  // namespace

extern constexpr KernelKind kDenseGradient{matches, lower, kBlockingKnobs, heuristic, candidates, traitsOf};

}  // namespace sol::cpu
