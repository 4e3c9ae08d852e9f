// Depthwise convolution, channels-last (NHWC): out[n][y][x][c] is the sum over the taps of in[n][y + i][x + j][c] *
// weight[c][i][j]. Vector lanes run along the channels.
//
// Tasks take bands of the output's lines, and first transpose the weights, unless they are prepacked, so that a tap's
// channels are contiguous. A tile of `rows` x `vectors` outputs stays in registers, so that each input under it is
// loaded once, and the tile below it is prefetched.
#include <algorithm>

#include "ir/loop/math.h"
#include "plugins/devices/cpu/gemm/channels_last.h"
#include "plugins/devices/cpu/lowering/sweep.h"

namespace sol::cpu {
namespace {

// A convolution in one dimension counts as one in two, of height 1.
Shape withHeight(Shape sizes, int before, int64_t value) {
  if (std::ssize(sizes) == before + 1) sizes.insert(sizes.begin() + before, value);
  return sizes;
}

ir::Window withHeight(const ir::Window& w) {
  return {withHeight(w.extents, 0, 1), withHeight(w.strides, 0, 1), withHeight(w.dilations, 0, 1),
          withHeight(w.padding, 0, 0)};
}

class Depthwise {
 public:
  Depthwise(Builder& b, const Site& site, const Schedule& schedule)
      : b_(b),
        kernel_(site.kernel),
        node_(site.node()),
        machine_(site.machine),
        window_(withHeight(windowOf(kernel_, node_))),
        in_(withHeight(kernel_[node_.operands[0]].type.shape, 2, 1)),
        out_(withHeight(node_.type.shape, 2, 1)),
        lanes_(machine_.isa.lanes),
        height_(out_[2] == 1 ? 1 : schedule.rows),
        width_(schedule.vectors),
        taps_(product(window_.extents).constant()) {}

  Grid emit() {
    const Size vectors = ceilDiv(out_[1], lanes_);
    const Size lines = out_[0] * out_[2];
    const Size threads = threadsFor(machine_, out_[0] * out_[2] * out_[3] * vectors * taps_);
    // Threads divide the work as the pointwise convolutions on either side do, so that it stays in their own caches.
    const Size lineThreads = min(min(lines * out_[3] / kPixelsWorthAThread, lines), threads);
    const Size vectorParts = max(min(threads / max(lineThreads, 1), vectors), 1);
    const Shape parts{vectorParts, max(min(threads / vectorParts, lines), 1)};
    const Size tasks = product(parts);
    const Shape part = unflatten(taskIndex(b_, tasks), Shape{b_.name(parts[0]), b_.name(parts[1])});
    firstVector_ = boundary(b_, part[0], parts[0], vectors);
    endVector_ = boundary(b_, part[0] + 1, parts[0], vectors);

    const auto origin = addressOf(1, Shape(4));
    if (origin && liesInVectors()) inPlace_ = origin->array;
    if (!inPlace_) {
      copyWeights();
    } else if (inPlace_->dtype != b_.working()) {
      widenWeights();
    }
    const Size begin = boundary(b_, part[1], parts[1], lines);
    const Size end = boundary(b_, part[1] + 1, parts[1], lines);
    const Size height = max(out_[2], 1);
    b_.loop(b_.name(begin / height), b_.name(ceilDiv(end, height)), 1, [&](const Size& number) {
      const Size image = b_.name(number, out_[0]);
      endLine_ = b_.name(min(end - image * height, height));
      b_.loop(b_.name(max(begin - image * height, 0)), endLine_, height_,
              [&](const Size& y) { band(image, b_.name(y, out_[2])); });
    });
    return {tasks, vectors * taps_ * lanes_};
  }

 private:
  // Drops the height that withHeight() gave to a convolution in one dimension.
  Shape own(Shape at) const {
    if (node_.type.rank() == 3) at.erase(at.begin() + 2);
    return at;
  }

  std::optional<ir::loop::Address> addressOf(int operand, const Shape& at) const {
    return ir::loop::addressOf(kernel_, node_.operands[operand], own(at));
  }

  Size weightOffset(const Size& channel, const Shape& tap) const {
    const auto address = addressOf(1, {channel, 0, tap[0], tap[1]});
    return address ? address->offset : 0;
  }

  bool liesInVectors() const {
    const Shape tap{Size::index(0, window_.extents[0]), Size::index(1, window_.extents[1])};
    for (int64_t first = 0; first < out_[1].constant(); first += lanes_) {
      const Size lane = Size::index(2, min(out_[1] - first, lanes_));
      if (weightOffset(first + lane, tap) - weightOffset(first, tap) != lane) return false;
    }
    return true;
  }

  Size slotOf(const Size& vector, const Size& tap) const { return (vector * taps_ + tap) * lanes_; }

  // Reads along the taps, and transposes a square at a time in registers.
  void copyWeights() {
    b_.loop(firstVector_, endVector_, 1, [&](const Size& vector) {
      for (int64_t done = 0; done < taps_; done += lanes_) {
        withVector(b_, done, taps_, lanes_, [&](const Size& tap, const Size&, const Lanes& lanes) {
          const Shape at = unflatten(tap, window_.extents);
          std::vector<Value> square;
          for (int i = 0; i < lanes_; ++i) {
            const Size channel =
                out_[1] % lanes_ == 0 ? vector * lanes_ + i : b_.name(min(vector * lanes_ + i, out_[1] - 1), out_[1]);
            square.push_back(
                splat(elementOf(b_, kernel_, node_.operands[1], own({channel, 0, at[0], at[1]}), lanes), lanes_));
          }
          square = transposed(square);
          for (int i = 0; i < lanes_ && done + i < taps_; ++i) storeScratch(b_, slotOf(vector, done + i), square[i]);
        });
      }
    });
  }

  Value weight(const Size& first, const Shape& tap, const Lanes& lanes) const {
    if (!inPlace_) return loadScratch(b_, slotOf(first / lanes_, flatten(tap, window_.extents)), lanes_);
    return load(b_, *inPlace_, weightOffset(first, tap) + b_.consecutive(0, lanes_, lanes_), lanes);
  }

  // For weights that lie in vectors, but are narrower than the arithmetic.
  void widenWeights() {
    b_.loop(firstVector_, endVector_, 1, [&](const Size& vector) {
      withVector(b_, b_.name(vector, ceilDiv(out_[1], lanes_)) * lanes_, out_[1], lanes_,
                 [&](const Size&, const Size& first, const Lanes& lanes) {
                   forEachTap(b_, window_.extents, [&](const Shape& tap) {
                     const Value wide = ir::loop::convert(weight(first, tap, lanes), b_.working());
                     storeScratch(b_, slotOf(vector, flatten(tap, window_.extents)), splat(wide, lanes_));
                   });
                 });
    });
    inPlace_.reset();
  }

  Size reach(int axis, int outputs) const {
    return (outputs - 1) * window_.strides[axis] + (window_.extents[axis] - 1) * window_.dilations[axis] + 1;
  }

  // Tiles whose inputs are all there need no checks. At a fixed width, the others are checked at compile time.
  void band(const Size& image, const Size& y) {
    const Size step = window_.strides[1] * width_;
    const Size tiles = ceilDiv(out_[3], width_);
    const Size firstInner = max(min(ceilDiv(window_.padding[1], step), tiles), 0);
    const Size endInner =
        max(min((in_[3] + window_.padding[1] - reach(1, width_)) / step + 1, out_[3] / width_), firstInner);
    const auto inner = [&](const Size& number) { tile(image, y, number * width_, false); };
    const auto outer = [&](const Size& number) { tile(image, y, number * width_, true); };
    if (tiles.isConstant() && endInner.isConstant() && (tiles - endInner + firstInner).constant() <= 3) {
      for (int64_t number = 0; number < firstInner.constant(); ++number) outer(number);
      b_.loop(firstInner, endInner, 1, inner);
      for (int64_t number = endInner.constant(); number < tiles.constant(); ++number) outer(number);
      return;
    }
    b_.loop(tiles, [&](const Size& number) {
      b_.branch(
          b_.less(firstInner - 1, number) & b_.less(number, endInner), [&] { inner(number); }, [&] { outer(number); });
    });
  }

  void tile(const Size& image, const Size& y, const Size& x, bool checked) {
    const int width =
        checked && (out_[3] - x).isConstant() ? static_cast<int>(min(out_[3] - x, width_).constant()) : width_;
    b_.loop(firstVector_, endVector_, 1, [&](const Size& vector) {
      const Size start = b_.name(vector, ceilDiv(out_[1], lanes_)) * lanes_;
      withVector(b_, start, out_[1], lanes_, [&](const Size& channel, const Size& first, const Lanes& lanes) {
        std::vector<Value> sums(static_cast<size_t>(height_) * width);
        for (Value& sum : sums) sum = b_.variable(splat(b_.real(0), lanes_));
        const Shape corner{image, channel, window_.source(0, y, 0), window_.source(1, x, 0)};
        const std::vector<ir::loop::Address> ahead = addressesBelow({image, first, y, x}, width);
        // A tile may reach below the task's last line, where it need not read.
        const Size endSource = min(window_.source(0, endLine_ - 1, 0) + reach(0, 1), in_[2]);
        const int64_t lines = reach(0, height_).constant();
        for (int64_t line = 0; line < lines; ++line) {
          // A processor drops the prefetches that come in a long burst.
          for (int64_t i = std::ssize(ahead) * line / lines; i < std::ssize(ahead) * (line + 1) / lines; ++i)
            prefetch(b_, ahead[i].array, ahead[i].offset);
          if (std::ranges::none_of(ir::axesBetween(0, height_), [&](int i) { return tapFor(0, line, i) >= 0; }))
            continue;
          const Value inside = b_.less(-1, corner[2] + line) & b_.less(corner[2] + line, endSource);
          b_.branch(inside, [&] { addLine(sums, corner, line, first, lanes, checked); });
        }
        for (int i = 0; i < height_; ++i) {
          b_.ifLess(i == 0 ? endLine_ - 1 : y + i, endLine_, [&] {
            for (int j = 0; j < width; ++j) {
              b_.ifLess(checked ? x + j : out_[3] - 1, out_[3], [&] {
                writeOutput(b_, kernel_, own({image, channel, y + i, x + j}), lanes, b_.read(sums[i * width + j]));
              });
            }
          });
        }
      });
    });
  }

  // The outputs of the tile below this one, and then the inputs that that tile is the first to read.
  std::vector<ir::loop::Address> addressesBelow(const Shape& at, int width) const {
    std::vector<ir::loop::Address> found;
    if (out_[2] == 1) return found;
    for (int i = 0; i < height_ * width; ++i) {
      const Shape below{at[0], at[1], at[2] + height_ + i / width, at[3] + i % width};
      std::ranges::copy(epilogueAddresses(kernel_, below), std::back_inserter(found));
    }
    const Size top = window_.source(0, at[2], 0) + reach(0, height_);
    for (int64_t i = 0; i < std::min(height_ * window_.strides[0], reach(0, height_)).constant(); ++i) {
      for (int64_t j = 0; j < width * std::min<int64_t>(window_.strides[1].constant(), 2); ++j) {
        const auto address =
            ir::loop::addressOf(kernel_, node_.operands[0], {at[0], at[1], top + i, at[3] * window_.strides[1] + j});
        if (address) found.push_back(*address);
      }
    }
    return found;
  }

  // The tap with which output number `output` of a tile reads its input number `input`, or -1.
  int64_t tapFor(int axis, int64_t input, int output) const {
    const int64_t distance = input - output * window_.strides[axis].constant();
    const int64_t dilation = window_.dilations[axis].constant();
    const bool reads =
        distance >= 0 && distance % dilation == 0 && distance / dilation < window_.extents[axis].constant();
    return reads ? distance / dilation : -1;
  }

  void addLine(const std::vector<Value>& sums, const Shape& corner, int64_t line, const Size& first, const Lanes& lanes,
               bool checked) {
    const int width = static_cast<int>(sums.size()) / height_;
    std::map<Shape, Value> weights;
    for (int64_t column = 0; column < reach(1, width).constant(); ++column) {
      const Shape at{corner[0], corner[1], corner[2] + line, corner[3] + column};
      if (provablyLess(at[3], 0) || provablyNonNegative(at[3] - in_[3])) continue;
      Lanes live = lanes;
      if (checked && !provablyNonNegative(at[3])) live = live.where(b_.less(-1, at[3]));
      if (checked && !provablyLess(at[3], in_[3])) live = live.where(b_.less(at[3], in_[3]));
      std::optional<Value> input;
      for (int i = 0; i < std::ssize(sums); ++i) {
        const Shape tap{tapFor(0, line, i / width), tapFor(1, column, i % width)};
        if (tap[0] == -1 || tap[1] == -1) continue;
        if (!input) input = live.fill(elementOf(b_, kernel_, node_.operands[0], own(at), live), b_.real(0));
        if (!weights.contains(tap)) weights.emplace(tap, weight(first, tap, lanes));
        b_.assign(sums[i], fma(*input, weights.at(tap), b_.read(sums[i])));
      }
    }
  }

  Builder& b_;
  const Kernel& kernel_;
  const Node& node_;
  const Machine& machine_;
  const ir::Window window_;
  const Shape in_;
  const Shape out_;
  const int lanes_;
  const int height_;
  const int width_;
  const int64_t taps_;
  std::optional<ir::loop::Array> inPlace_;  // The weights, unless they are copied.
  Size firstVector_;
  Size endVector_;
  Size endLine_;  // Of the task's part of the current image.
};

Grid lowerDepthwise(Builder& b, const Site& site, const Schedule& schedule) {
  return Depthwise(b, site, schedule).emit();
}

bool matches(const Site& site) {
  constexpr int64_t kMostTaps = 81;
  if (site.node().op != Op::Conv || site.node().type.rank() > 4) return false;
  const Contraction contraction(site);
  return contraction.n() == 1 && contraction.channels() == 1 && contraction.isChannelsLast() &&
         ir::product(contraction.taps()).constant() <= kMostTaps;
}

// The tiles as height and width, cheapest first. A tile's accumulators and the weights in use share the registers.
Tiles tilesOf(const Site& site) {
  const Node& node = site.node();
  const ir::Window window = windowOf(site.kernel, node);
  if (node.type.rank() == 3) return {{1, 8}, {1, 6}, {1, 12}};
  const auto cost = [&](std::pair<int, int> tile) {
    double loads = 1;
    double waste = 1;
    for (const auto& [axis, outputs] : {std::pair(0, tile.first), std::pair(1, tile.second)}) {
      const Size reach =
          min(window.strides[axis] * (outputs - 1) + window.extents[axis], window.extents[axis] * outputs);
      loads *= static_cast<double>(reach.constant()) / outputs;
      if (const Size& extent = node.type.shape[axis + 2]; extent.isConstant() && extent != 0) {
        const auto count = static_cast<double>(extent.constant());
        waste *= axis == 0 ? roundedUp(count, outputs) / count : std::sqrt(roundedUp(count, outputs) / count);
      }
    }
    const auto taps = static_cast<double>(product(window.extents).constant());
    return waste * (taps * (1 + 1.0 / tile.second) + 3 * loads) * std::max(8.0 / (tile.first * tile.second), 1.0);
  };
  Tiles tiles;
  for (int height = 1; height <= 2; ++height) {
    for (int width = 2; width <= 8; ++width) {
      if (height == 1 || height * (width + window.extents[1].constant()) < site.machine.isa.registers)
        tiles.emplace_back(height, width);
    }
  }
  std::ranges::stable_sort(tiles, {}, cost);
  return tiles;
}

Schedule heuristic(const Site& site) {
  const auto [height, width] = tilesOf(site).front();
  return {height, width, 1, 1, 1};
}

std::vector<Schedule> candidates(const Site& site, const Schedule& centre, const ir::Search& search) {
  return BlockingSpace{[&](const Schedule&) { return tilesOf(site); }}.around(centre, search.reach);
}

std::string traitsOf(const Site& /*site*/, const ir::Search& /*search*/) { return " depthwise"; }

}  // namespace

extern constexpr KernelKind kDepthwise{matches, lowerDepthwise, kBlockingKnobs, heuristic, candidates, traitsOf};

}  // namespace sol::cpu
