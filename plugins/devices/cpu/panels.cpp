#include "plugins/devices/cpu/panels.h"

#include "ir/kernel/math.h"
#include "plugins/devices/cpu/pairs.h"
#include "plugins/devices/cpu/tile.h"
#include "sdk/error.h"

namespace sol::cpu {
namespace {

constexpr int64_t kLineBytes = 64;
// Weights whose next channel is further away than this waste cache lines, or crowd into few sets.
constexpr int64_t kLongestStep = 64;

// Where weights lie, with channels and taps as one position.
struct Source {
  enum Kind : uint8_t { Plain, Pairs, Converted };

  bool exists() const {
    const Size batch = Size::index(0, p.batches());
    const Size channel = Size::index(1, p.channels() / (kind == Pairs ? 2 : 1));
    return find(batch, Size::index(2, p.rows()), channel, Shape(p.taps().size())) &&
           find(0, 0, 0, Shape(p.taps().size()));
  }

  std::optional<ir::loop::Address> find(const Size& batch, const Size& row, const Size& channel,
                                        const Shape& tap) const {
    if (kind != Pairs) return p.weightAddress(batch, row, channel, tap, kind == Converted);
    return pairAddress(p.weightAddress(batch, row, channel * 2, tap),
                       p.weightAddress(batch, row, channel * 2 + 1, tap));
  }

  // If they exist.
  ir::loop::Address at(const Size& batch, const Size& row, const Size& position) const {
    const Size taps = product(p.taps());
    const Size channel = position / taps * (kind == Pairs ? 2 : 1);
    const auto found = p.weightAddress(batch, row, channel, unflatten(position % taps, p.taps()), kind == Converted);
    if (!found) fail(SOL_INTERNAL, "the weights have no address");
    return kind == Pairs ? inPairs(*found) : *found;
  }

  Size distance(const Size& row, const Size& position) const {
    return at(0, row, position).offset - at(0, 0, 0).offset;
  }
  Size anyPosition() const { return Size::index(1, p.depth() / (kind == Pairs ? 2 : 1)); }

  // From one term of the sum to the next, or 0 if that varies.
  Size step() const { return distance(0, anyPosition()) == anyPosition() * distance(0, 1) ? distance(0, 1) : 0; }

  // Whether `count` features from `first` on lie side by side.
  bool sideBySide(const Size& first, const Size& count) const {
    const Size batch = Size::index(0, p.batches());
    const Size lane = Size::index(2, count);
    return at(batch, first + lane, anyPosition()).offset - at(batch, first, anyPosition()).offset == lane;
  }

  // Whether the last features' vector stays within the array, as it does if that is padded. It then needs no mask.
  bool hasWholeVectors(int lanes) const {
    if (p.rows() % lanes == 0) return true;
    const ir::loop::Address last = at(Size::index(0, p.batches()), p.rows() / lanes * lanes, anyPosition());
    return provablyNonNegative(last.array.elements - last.offset - lanes);
  }

  const Product& p;
  Kind kind;
};

}  // namespace

Panels::Panels(const Product& product, int lanes, bool paired, int64_t vectors, int64_t channels, Size scratch)
    : p_(product),
      lanes_(lanes),
      together_(paired ? 2 : 1),
      vectors_(vectors),
      channels_(channels),
      taps_(ir::product(product.taps()).constant()),
      // An odd number of vectors, to spread over the sets of the cache.
      stride_((ir::ceilDiv(channels * together_ * taps_, lanes).constant() * lanes + 1) * lanes),
      scratch_(std::move(scratch)),
      inPlace_(lieInBlocks(product, lanes, paired)) {}

bool Panels::lieInBlocks(const Product& p, int lanes, bool paired) {
  const Source source{p, paired ? Source::Pairs : Source::Plain};
  if (!p.rows().isConstant() || !source.exists()) return false;
  const Size step = source.step();
  if (!step.isConstant() || step.constant() < 1 || step.constant() > kLongestStep) return false;
  for (int64_t first = 0; first < p.rows().constant(); first += lanes) {
    if (!source.sideBySide(first, min(p.rows() - first, lanes))) return false;
  }
  return true;
}

Size Panels::featureOf(Builder& b, const Size& vector) const {
  const Size vectors = ceilDiv(p_.rows(), lanes_);
  return b.name(min(vector, vectors - 1), vectors) * lanes_;
}

void Panels::fetch(Builder& b, const Portion& portion, const Size& vectors, const Size& channels) const {
  if (inPlace_) return;
  const Portion single{portion.batch, portion.firstVector, portion.firstChannel * together_};
  if (p_.weightsLieAlongRows(lanes_)) {
    copy(b, single, vectors, channels * together_);
  } else {
    b.loop(vectors, [&](const Size& vector) { turn(b, single, vector, channels * together_); });
  }
  if (together_ == 2) pairUp(b, vectors, channels);
}

void Panels::pairUp(Builder& b, const Size& vectors, const Size& pairs) const {
  b.loop(vectors, [&](const Size& vector) {
    b.loop(pairs, [&](const Size& pair) {
      b.loop(taps_, [&](const Size& tap) {
        const auto slot = [&](const Size& channel) {
          return scratch_ + vector * stride_ + (channel * taps_ + tap) * lanes_;
        };
        const Value even = loadScratch(b, slot(pair * 2), lanes_);
        storeScratch(b, slot(pair), pairOf(even, loadScratch(b, slot(pair * 2 + 1), lanes_)));
      });
    });
  });
}

void Panels::copy(Builder& b, const Portion& portion, const Size& vectors, const Size& channels) const {
  b.loop(channels, [&](const Size& channel) {
    forEachTap(b, p_.taps(), [&](const Shape& tap) {
      b.loop(vectors, [&](const Size& vector) {
        withVector(b, featureOf(b, portion.firstVector + vector), p_.rows(), lanes_,
                   [&](const Size& row, const Size&, const Lanes& lanes) {
                     storeScratch(
                         b, scratch_ + vector * stride_ + (channel * taps_ + flatten(tap, p_.taps())) * lanes_,
                         splat(p_.weight(b, portion.batch, row, portion.firstChannel + channel, tap, lanes), lanes_));
                   });
      });
    });
  });
}

// Reads along the sum, and transposes a square at a time in registers.
void Panels::turn(Builder& b, const Portion& portion, const Size& vector, const Size& channels) const {
  const Shape rows = tileRows(b, featureOf(b, portion.firstVector + vector), lanes_, p_.rows());
  // The square's vectors go `spacing` terms apart, from `term` on.
  const auto square = [&](const Size& channel, const Shape& tap, const Lanes& lanes, const Size& term, int64_t spacing,
                          const Size& count) {
    std::vector<Value> vectors;
    for (const Size& row : rows)
      vectors.push_back(splat(p_.weight(b, portion.batch, row, channel, tap, lanes), lanes_));
    vectors = transposed(vectors);
    for (int i = 0; i < lanes_; ++i) {
      b.ifLess(i, count,
               [&] { storeScratch(b, scratch_ + vector * stride_ + (term + i * spacing) * lanes_, vectors[i]); });
    }
  };
  const auto along = [&](const Size& start, const Size& extent, int64_t most, const auto& body) {
    const Size index = b.consecutive(start, extent, lanes_);
    body(index, extent % lanes_ == 0 && most % lanes_ == 0 ? Lanes{lanes_} : Lanes{lanes_, b.less(index, extent)});
  };
  if (const Source source{p_, Source::Converted};
      taps_ > 1 && source.exists() && source.step() != 1) {  // As channels-last weights are.
    b.loop(taps_, [&](const Size& tap) {
      b.loop(0, channels, lanes_, [&](const Size& done) {
        along(portion.firstChannel + done, p_.channels(), channels_ * together_,
              [&](const Size& channel, const Lanes& lanes) {
                square(channel, unflatten(tap, p_.taps()), lanes, done * taps_ + tap, taps_,
                       channels % lanes_ == 0 ? lanes_ : channels - done);
              });
      });
    });
    return;
  }
  b.loop(0, channels * taps_, lanes_, [&](const Size& done) {
    along(portion.firstChannel * taps_ + done, p_.depth(), channels_ * together_ * taps_,
          [&](const Size& term, const Lanes& lanes) {
            square(term / taps_, unflatten(term % taps_, p_.taps()), lanes, done, 1, lanes_);
          });
  });
}

Panels::Reader Panels::reader(Builder& b, const Portion& portion, const Size& vector) const {
  const auto termOf = [this](const Size& channel, const Shape& tap) {
    return channel * taps_ + flatten(tap, p_.taps());
  };
  if (!inPlace_) {
    return [=, this, &b](const Size& channel, const Shape& tap) {
      return loadScratch(b, scratch_ + vector * stride_ + termOf(channel, tap) * lanes_, lanes_);
    };
  }
  const Size first = featureOf(b, portion.firstVector + vector);
  const Source source{p_, together_ == 2 ? Source::Pairs : Source::Plain};
  const ir::loop::Address start = source.at(portion.batch, first, portion.firstChannel * taps_);
  const Size lane = b.consecutive(0, lanes_, lanes_);
  const Size base = b.name(start.offset) + lane;
  const Lanes lanes = source.hasWholeVectors(lanes_) ? Lanes{lanes_} : Lanes{lanes_, b.less(first + lane, p_.rows())};
  return [=, &b, step = source.step()](const Size& channel, const Shape& tap) {
    return ir::loop::convert(load(b, start.array, base + termOf(channel, tap) * step, lanes), b.working());
  };
}

double Panels::linesPerChannel(int vectors) const {
  const Source source{p_, Source::Converted};
  if (!source.exists()) return 0;
  return static_cast<double>(taps_ * together_ * vectors * lanes_ * bytesOf(source.at(0, 0, 0).array.dtype)) /
         kLineBytes;
}

void Panels::prefetch(Builder& b, const Portion& portion, const Size& line, const Size& count) const {
  const bool pairs = inPlace_ && together_ == 2;
  const Source source{p_, pairs ? Source::Pairs : Source::Converted};
  if (!source.exists()) return;
  const int64_t terms = taps_ * (pairs ? 1 : together_);
  const ir::loop::Address start = source.at(portion.batch, portion.firstVector * lanes_, portion.firstChannel * terms);
  // The portion lies in runs of memory: one for each feature, for each block of features, or for each term.
  const Size step = source.step();
  Size run = channels_ * terms;
  Size spacing = source.distance(1, 0);
  if (inPlace_ && step.constant() < vectors_ * lanes_) {
    run = run * step;
    spacing = source.distance(step, 0);
  } else if (spacing == 1) {
    run = vectors_ * lanes_;
    spacing = step;
  }
  const int64_t elements = kLineBytes / bytesOf(start.array.dtype);
  const Size offset = b.name(start.offset) + b.name(line * elements / run * (spacing - run) + line * elements);
  const auto fetch = [&](const Size& i) { ir::loop::prefetch(b, start.array, offset + i * elements); };
  if (!count.isConstant()) return b.loop(count, fetch);
  for (int i = 0; i < count.constant(); ++i) fetch(i);
}

}  // namespace sol::cpu
