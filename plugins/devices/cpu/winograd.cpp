// Convolutions by Winograd's minimal filtering (Lavin and Gray, 2016), with lanes over the features. Each tile of 6 x 6
// inputs and each filter are taken as polynomials and evaluated at six points in each direction. At each of the 36
// points, the sum over the channels is a matrix product, and interpolation then gives 4 x 4 outputs for a 3 x 3 filter.
//
// Filters are transformed on the way from memory, a portion at a time. Stored transformed, they would be four times as
// large, and for a small batch slower to read than to compute.
//
// Every input of a tile adds rounding error to all of its outputs. So an output whose own window is far smaller than
// the rest of its tile, as one beside a fill value of -9999 is, comes from the definition.
#include <array>
#include <cmath>

#include "plugins/devices/cpu/division.h"
#include "plugins/devices/cpu/panels.h"
#include "plugins/devices/cpu/tile.h"

namespace sol::cpu {
namespace {

constexpr int kSide = 6;
constexpr int kPoints = kSide * kSide;
// The points are 0, each of these with both signs, and infinity. They round less than 1 and 2 would.
constexpr std::array kPairs{0.625, 1.5};
// How many times the magnitude of an output's window that of its tile may be. A magnitude is a sum of absolute values,
// over all channels, so in an even picture the ratio is 4 at most.
constexpr double kMostContrast = 64;

using Line = std::vector<Value>;

Value scaled(Value x, double factor, Value plus) { return fma(x, number(x, factor), plus); }

// The polynomial with these coefficients, at each point.
Line evaluated(const Line& taps) {
  Line out{taps.front()};
  for (const double point : kPairs) {
    Value even = taps[0];
    Value odd = taps[1];
    for (size_t i = 2; i < taps.size(); ++i) {
      Value& part = i % 2 == 0 ? even : odd;
      part = scaled(taps[i], std::pow(point, i - i % 2), part);
    }
    out.insert(out.end(), {scaled(odd, point, even), scaled(odd, -point, even)});
  }
  out.push_back(taps.back());
  return out;
}

// The inputs, weighted by the coefficients of the polynomial that is zero at all finite points but one.
Line spread(const Line& x) {
  const std::array squares{kPairs[0] * kPairs[0], kPairs[1] * kPairs[1]};
  const auto end = [&](int i) {
    return scaled(x[i], squares[0] * squares[1], scaled(x[i + 2], -squares[0] - squares[1], x[i + 4]));
  };
  Line out{end(0)};
  for (size_t pair = 0; pair < kPairs.size(); ++pair) {
    const Value even = scaled(x[2], -squares[1 - pair], x[4]);
    const Value odd = scaled(x[1], -squares[1 - pair], x[3]);
    out.insert(out.end(), {scaled(odd, kPairs[pair], even), scaled(odd, -kPairs[pair], even)});
  }
  out.push_back(end(1));
  return out;
}

// `count` outputs from the products at the points. It divides by what those polynomials are at their own points.
Line interpolated(const Line& products, int count) {
  const std::array squares{kPairs[0] * kPairs[0], kPairs[1] * kPairs[1]};
  Line out;
  for (int i = 0; i < count; ++i) {
    std::vector<std::pair<Value, double>> terms;
    if (i == 0) terms.emplace_back(products.front(), 1 / (squares[0] * squares[1]));
    for (size_t pair = 0; pair < kPairs.size(); ++pair) {
      const Value plus = products[1 + 2 * pair];
      const Value minus = products[2 + 2 * pair];
      terms.emplace_back(i % 2 == 0 ? plus + minus : plus - minus,
                         std::pow(kPairs[pair], i) / (2 * squares[pair] * (squares[pair] - squares[1 - pair])));
    }
    const auto [first, factor] = terms.front();
    Value sum = i == count - 1 ? scaled(first, factor, products.back()) : first * number(first, factor);
    for (const auto& [x, weight] : std::span(terms).subspan(1)) sum = scaled(x, weight, sum);
    out.push_back(sum);
  }
  return out;
}

// Applies `transform` down the columns of a square and then along its rows.
void bothWays(int side, const std::function<Value(int y, int x)>& source,
              const std::function<Line(const Line&)>& transform,
              const std::function<void(int y, int x, Value value)>& sink) {
  std::vector<Line> columns;
  for (int x = 0; x < side; ++x) {
    Line column;
    for (int y = 0; y < side; ++y) column.push_back(source(y, x));
    columns.push_back(transform(column));
  }
  for (int y = 0; y < std::ssize(columns.front()); ++y) {
    Line row;
    for (const Line& column : columns) row.push_back(column[y]);
    row = transform(row);
    for (int x = 0; x < std::ssize(row); ++x) sink(y, x, row[x]);
  }
}

class Winograd {
 public:
  Winograd(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine, const Schedule& schedule)
      : b_(b),
        anchor_(anchor),
        p_(kernel, anchor),
        out_(p_.node().type.shape),
        rows_(schedule.rows),
        vectors_(schedule.vectors),
        lanes_(machine.isa.lanes),
        width_(vectors_ * lanes_),
        taps_(static_cast<int>(p_.taps().front().constant())),
        outputs_(kSide + 1 - taps_),
        tiles_{out_[0], ceilDiv(out_[2], outputs_), ceilDiv(out_[3], outputs_)},
        passChannels_(
            channelsOfPass(p_.channels(), p_.taps(), int64_t{schedule.depth} * taps_ * taps_ / kPoints, lanes_)),
        passes_(ceilDiv(p_.channels(), passChannels_)),
        weights_(p_, lanes_, false, vectors_, passChannels_, 0) {
    // A block's products at all points take `blockKiB`.
    const int64_t blockTiles = std::max<int64_t>(int64_t{schedule.blockKiB} * 256 / (kPoints * width_), 1);
    division_ = divide(b, machine,
                       {.batches = 1,
                        .pixels = product(tiles_),
                        .panels = ceilDiv(p_.rows(), width_),
                        .work = product(tiles_) * kPoints * p_.channels() * ceilDiv(p_.rows(), lanes_),
                        .granule = rows_,
                        .share = schedule.share,
                        .block = blockTiles});
    const int64_t most = ir::ceilDiv(blockTiles, rows_).constant() * rows_;
    // Each point's part is an odd number of vectors, to spread over the sets of the cache.
    const auto odd = [&](const Size& floats) { return (ceilDiv(floats, 2 * lanes_) * 2 + 1) * lanes_; };
    inputLine_ = odd(p_.channels());
    filterStride_ = odd(passChannels_ * width_);
    productStride_ = odd(most * width_);
    inputStride_ = odd(most * inputLine_);
    filters_ = weights_.scratchFloats();
    products_ = filters_ + kPoints * filterStride_;
    results_ = products_ + kPoints * productStride_;
    magnitudes_ = results_ + outputs_ * outputs_ * lanes_;
    inputs_ = magnitudes_ + ir::ceilDiv(most * (kPoints + 1), lanes_) * lanes_;
  }

  Grid emit() {
    const Size count = b_.name(division_.endPixel - division_.firstPixel);
    b_.loop(count, [&](const Size& tile) { transformInput(tile); });
    // Leftovers in the last rows could be subnormal, which is slow.
    b_.loop(count, b_.name(ceilDiv(count, rows_) * rows_), 1, [&](const Size& tile) {
      b_.loop(kPoints, [&](const Size& point) {
        b_.loop(0, inputLine_, lanes_, [&](const Size& channel) {
          storeScratch(b_, inputAt(point, tile, channel), splat(b_.real(0), lanes_));
        });
      });
    });
    b_.loop(division_.firstPanel, division_.endPanel, 1, [&](const Size& panel) {
      b_.loop(passes_, [&](const Size& pass) { multiply(panel, pass, count); });
      b_.loop(count, [&](const Size& tile) {
        const Size vectors = b_.name(min(ceilDiv(p_.rows(), lanes_) - panel * vectors_, vectors_));
        b_.loop(vectors, [&](const Size& vector) { transformOutput(tile, panel, vector); });
      });
    });
    return {division_.tasks, inputs_ + kPoints * inputStride_};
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

  // Each tile has one for each pixel, and then the least that a window may have.
  Size magnitudeAt(const Size& tile, const Size& pixel) const { return magnitudes_ + tile * (kPoints + 1) + pixel; }
  Size leastMagnitudeAt(const Size& tile) const { return magnitudeAt(tile, kPoints); }

  void transformInput(const Size& tile) {
    const NodeId input = p_.node().operands[0];
    const Shape& in = p_.kernel()[input].type.shape;
    const Shape padding = windowOf(p_.kernel(), p_.node()).padding;
    const Shape corner = cornerOf(tile);
    const Size top = corner[1] - padding[0];
    const Size left = corner[2] - padding[1];
    const auto within = [&](const Size& first, int count, const Size& extent) {
      return b_.less(-1, first) & b_.less(first + count - 1, extent);
    };
    const auto pixel = [&](const Size& channel, const Size& y, const Size& x, const Lanes& lanes, bool checked) {
      const Lanes live = checked ? lanes.where(within(top + y, 1, in[2]) & within(left + x, 1, in[3])) : lanes;
      const Value value = elementOf(b_, p_.kernel(), input, {corner[0], channel, top + y, left + x}, live);
      return splat(live.fill(value, b_.real(0)), lanes_);
    };
    const auto forEachChannel = [&](const ir::loop::VectorBody& body) {
      b_.loop(0, p_.channels(), lanes_, [&](const Size& start) { withVector(b_, start, p_.channels(), lanes_, body); });
    };
    const Value whole = b_.variable(splat(b_.real(0), lanes_));
    const auto channels = [&](bool checked) {
      forEachChannel([&](const Size& channel, const Size& first, const Lanes& lanes) {
        Value column{};
        const auto source = [&](int y, int x) {
          const Value value = pixel(channel, y, x, lanes, checked);
          column = y == 0 ? compute(Op::Abs, {value}) : column + compute(Op::Abs, {value});
          if (y == kSide - 1) b_.assign(whole, b_.read(whole) + column);
          return value;
        };
        bothWays(kSide, source, spread,
                 [&](int y, int x, Value value) { storeScratch(b_, inputAt(y * kSide + x, tile, first), value); });
      });
    };
    b_.branch(
        within(top, kSide, in[2]) & within(left, kSide, in[3]), [&] { channels(false); }, [&] { channels(true); });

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

  // Stores the least magnitude for the tile's windows, or 0 if none of them has less. `whole` is the tile's.
  void measure(const Size& tile, Value whole, const std::function<Value(const Size& y, const Size& x)>& magnitude) {
    const Value least = whole * b_.real(1 / kMostContrast);
    const Value isEven = b_.variable(b_.integer(DType::Bool, 1));
    const auto require = [&](Value enough) { b_.assign(isEven, b_.read(isEven) & enough); };
    // Every window has one of the four pixels in the middle.
    b_.loop(4, [&](const Size& i) { require(compute(Op::LessEqual, {least, magnitude(i / 2 + 2, i % 2 + 2)})); });
    b_.branch(b_.read(isEven), {}, [&] {
      b_.loop(kPoints, [&](const Size& i) { storeScratch(b_, magnitudeAt(tile, i), magnitude(i / kSide, i % kSide)); });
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
      sum = sum + loadScratch(b_, magnitudeAt(tile, (y + tap / taps_) * kSide + x + tap % taps_), 1);
    return sum;
  }

  // The height and the width of the tile's outputs that lie in the picture.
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

  void multiply(const Size& panel, const Size& pass, const Size& count) {
    const Size channels = channelsInPass(b_, p_.channels(), passChannels_, pass);
    const Panels::Portion own{0, panel * vectors_, pass * passChannels_};
    weights_.fetch(b_, own, vectors_, channels);
    b_.loop(vectors_, [&](const Size& vector) {
      const Panels::Reader read = weights_.reader(b_, own, vector);
      b_.loop(channels, [&](const Size& channel) {
        const Size slot = filters_ + (vector * passChannels_ + channel) * lanes_;
        bothWays(
            taps_, [&](int y, int x) { return read(channel, {y, x}); }, evaluated,
            [&](int y, int x, Value value) { storeScratch(b_, slot + (y * kSide + x) * filterStride_, value); });
      });
    });

    const auto [nextPanel, nextPass] = division_.after(b_, panel, 1, pass, passes_);
    const Panels::Portion next{0, nextPanel * vectors_, nextPass * passChannels_};
    const auto lines =
        static_cast<int>(std::ceil(weights_.linesPerChannel(vectors_) * static_cast<double>(passChannels_) / kPoints));
    b_.loop(kPoints, [&](const Size& point) {
      b_.loop(0, count, rows_, [&](const Size& first) {
        Tile tile{.rows = rows_,
                  .vectors = vectors_,
                  .lanes = lanes_,
                  .steps = channels,
                  .result = products_ + point * productStride_ + first * width_,
                  .width = width_,
                  .scalar =
                      [&](int row, const Size& step, const Shape&) {
                        return loadScratch(b_, inputAt(point, first + row, own.firstChannel + step), 1);
                      },
                  .vector =
                      [&](int v, const Size& step, const Shape&) {
                        return loadScratch(b_, filters_ + point * filterStride_ + (v * passChannels_ + step) * lanes_,
                                           lanes_);
                      }};
        if (passes_ != 1) tile.resume = b_.less(0, pass);
        const int unroll = Tile::stepsAtOnce({});
        const auto each = static_cast<int>(ir::ceilDiv(lines * unroll, passChannels_).constant());
        tile.prefetch = [&](const Size& step) {
          weights_.prefetch(b_, next, b_.name(point * lines + step * lines / passChannels_), each);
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
        kSide, [&](int y, int x) { return loadScratch(b_, slot + (y * kSide + x) * productStride_, lanes_); },
        [&](const Line& products) { return interpolated(products, outputs_); },
        [&](int y, int x, Value value) {
          storeScratch(b_, resultAt(y, x), value);
          total = total ? *total + value : value;
        });
    const Shape corner = cornerOf(tile);
    const auto [height, width] = extentsOf(tile);
    withVector(b_, (panel * vectors_ + vector) * lanes_, p_.rows(), lanes_,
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
                                    splat(elementOf(b_, p_.kernel(), anchor_, at(y, x), lanes), lanes_));
                     };
                     const auto clear = [&] { storeScratch(b_, resultAt(y, x), splat(b_.real(0), lanes_)); };
                     b_.branch(isFinite & compute(Op::LessEqual, {least, window}), {},
                               [&] { b_.branch(isFinite & equal(window, b_.real(0)), clear, define); });
                   });
                 });
                 b_.loop(height, [&](const Size& y) {
                   for (int x = 0; x < outputs_; ++x) {
                     b_.ifLess(x, width, [&] {
                       writeOutput(b_, p_.kernel(), at(y, x), lanes, loadScratch(b_, resultAt(y, x), lanes_));
                     });
                   }
                 });
               });
  }

  Builder& b_;
  const NodeId anchor_;
  const Product p_;
  const Shape& out_;
  const int rows_;
  const int vectors_;
  const int lanes_;
  const int width_;
  const int taps_;     // In each direction,
  const int outputs_;  // as are a tile's.
  const Shape tiles_;
  const int64_t passChannels_;
  const Size passes_;
  const Panels weights_;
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

}  // namespace

Grid lowerWinograd(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine, const Schedule& schedule) {
  return Winograd(b, kernel, anchor, machine, schedule).emit();
}

}  // namespace sol::cpu
