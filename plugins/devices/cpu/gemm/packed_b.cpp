#include "plugins/devices/cpu/gemm/packed_b.h"

#include "ir/loop/math.h"
#include "plugins/devices/cpu/gemm/microkernel.h"

namespace sol::cpu {
namespace {

constexpr int64_t kLineBytes = 64;
// Weights whose next channel is further away than this waste cache lines, or crowd into few sets.
constexpr int64_t kLongestStep = 64;
// The rows of B that a copy reads side by side, so that it writes several cache lines in a row.
constexpr int kRowsAtOnce = 8;

// Where weights lie, with channels and taps as one position.
struct Source {
  bool exists() const {
    const Size batch = Size::index(0, p.batches());
    const Size channel = Size::index(1, words.countFor(p.channels()));
    return find(batch, Size::index(2, p.n()), channel, Shape(p.taps().size())) && find(0, 0, 0, Shape(p.taps().size()));
  }

  std::optional<ir::loop::Address> find(const Size& batch, const Size& row, const Size& channel,
                                        const Shape& tap) const {
    const auto of = [&](int place) {
      return p.weightAddress(batch, row, channel * words.together + place, tap, converted);
    };
    return words.together == 1 ? of(0) : words.addressOf(of(0), of(words.together - 1));
  }

  // Requires exists().
  ir::loop::Address at(const Size& batch, const Size& row, const Size& position) const {
    const Size taps = product(p.taps());
    const auto found =
        p.weightAddress(batch, row, position / taps * words.together, unflatten(position % taps, p.taps()), converted);
    if (!found) fail(SOL_INTERNAL, "the weights have no address");
    return words.together == 1 ? *found : words.inWords(*found);
  }

  Size distance(const Size& row, const Size& position) const {
    return at(0, row, position).offset - at(0, 0, 0).offset;
  }
  Size anyPosition() const { return Size::index(1, words.countFor(p.channels()) * product(p.taps())); }

  // The stride along K, or 0 if that varies.
  Size step() const { return distance(0, anyPosition()) == anyPosition() * distance(0, 1) ? distance(0, 1) : 0; }

  // Whether `count` features from `first` on lie side by side.
  bool sideBySide(const Size& first, const Size& count) const {
    const Size batch = Size::index(0, p.batches());
    const Size lane = Size::index(2, count);
    return at(batch, first + lane, anyPosition()).offset - at(batch, first, anyPosition()).offset == lane;
  }

  // Whether the last features' vector stays within the array, as it does if that is padded. It then needs no mask.
  bool hasWholeVectors(int lanes) const {
    if (p.n() % lanes == 0) return true;
    const ir::loop::Address last = at(Size::index(0, p.batches()), p.n() / lanes * lanes, anyPosition());
    return provablyNonNegative(last.array.elements - last.offset - lanes);
  }

  const Contraction& p;
  Words words;
  bool converted = false;  // Whether casts and scales may lie between the weights and their memory.
};

// How far each tap lies from the first in memory, if one feature's taps lie together and the next feature's follow
// them. The filters of an input's gradient lie so, since their features are the convolution's channels.
std::vector<int64_t> placesOfTaps(const Contraction& p) {
  constexpr int64_t kMostTaps = 64;
  const Source source{p, {}, true};
  if (p.node().op != Op::Conv || !source.exists() || provablyLess(p.n(), 2)) return {};
  const Size apart = source.distance(1, 0);
  if (!apart.isConstant() || apart.constant() < 2 || apart.constant() > kMostTaps) return {};
  std::vector<int64_t> places;
  for (int64_t tap = 0; tap < product(p.taps()).constant(); ++tap) {
    const Size batch = Size::index(0, p.batches());
    const Size channel = Size::index(1, p.channels());
    const Size row = Size::index(2, p.n());
    const Size place = source.at(batch, row, channel * product(p.taps()) + tap).offset -
                       source.at(batch, 0, channel * product(p.taps())).offset - row * apart;
    if (!place.isConstant() || std::abs(place.constant()) >= apart.constant()) return {};
    places.push_back(place.constant());
  }
  return places;
}

}  // namespace

PackedB::PackedB(const Contraction& contraction, int lanes, const Words& words, int64_t vectors, int64_t channels)
    : c_(contraction),
      lanes_(lanes),
      words_(words),
      together_(words.together),
      vectors_(vectors),
      channels_(channels),
      taps_(ir::product(contraction.taps()).constant()),
      pairsLate_(words.arePairs() && taps_ > 1 && !contraction.weightsLieAlongN(lanes)),
      // An odd number of vectors, to spread over the sets of the cache.
      stride_((ir::ceilDiv(channels * (pairsLate_ ? 2 : words.parts) * taps_, lanes).constant() * lanes + 1) * lanes),
      inBlocks_(lieInBlocks(contraction, lanes, words)),
      inPlace_((inBlocks_ && words.parts == 1) || isReadInRows(contraction, lanes, words)) {}

bool PackedB::lieInBlocks(const Contraction& p, int lanes, const Words& words) {
  const Source source{p, words};
  // What follows the last channel in memory need not be zero, nor even finite.
  const bool endsInHalfAPair = words.arePairs() && p.channels() % 2 != 0;
  if (!p.n().isConstant() || endsInHalfAPair || !source.exists()) return false;
  const Size step = source.step();
  if (!step.isConstant() || step.constant() < 1 || step.constant() > kLongestStep) return false;
  for (int64_t first = 0; first < p.n().constant(); first += lanes) {
    if (!source.sideBySide(first, min(p.n() - first, lanes))) return false;
  }
  return true;
}

bool PackedB::isReadInRows(const Contraction& p, int lanes, const Words& words) {
  const Source source{p, words};
  if (words.together > 1 || product(p.taps()) != 1 || p.n() % lanes != 0 || !source.exists()) return false;
  const DType dtype = source.at(0, 0, 0).array.dtype;
  const Size step = source.step();
  return dtype == p.node().type.dtype && lanes * bytesOf(dtype) == kLineBytes && step != 0 && step % lanes == 0 &&
         source.sideBySide(0, p.n()) && !lieInBlocks(p, lanes, words);
}

Size PackedB::featureOf(Builder& b, const Size& vector) const {
  const Size vectors = ceilDiv(c_.n(), lanes_);
  return b.name(min(vector, vectors - 1), vectors) * lanes_;
}

void PackedB::fetch(Builder& b, const CacheBlock& cacheBlock, const Size& vectors, const Size& channels) const {
  if (inPlace_) return;
  if (words_.areBytes()) return copyBytes(b, cacheBlock, vectors, channels);
  if (c_.weightsLieAlongN(lanes_)) return copy(b, cacheBlock, vectors, channels);
  const CacheBlock single{cacheBlock.batch, cacheBlock.firstVector, cacheBlock.firstChannel * together_};
  b.loop(vectors, [&](const Size& vector) {
    if (words_.arePairs() && !pairsLate_) return turnPairs(b, cacheBlock, vector, channels);
    if (!c_.weightsLieAlongChannels(lanes_) && !placesOfTaps(c_).empty())
      return turnTaps(b, single, vector, channels * together_);
    turn(b, single, vector, channels * together_);
  });
  if (pairsLate_) pairUp(b, vectors, channels);
}

void PackedB::storeWord(Builder& b, const Size& vector, const Size& channel, const Size& tap, Value word) const {
  for (int part = 0; const Value each : words_.partsOfWeights(splat(word, lanes_)))
    storeScratch(b, vector * stride_ + ((channel * words_.parts + part++) * taps_ + tap) * lanes_, each);
}

// Beyond the last channel the input has zeros, so any weights will do there.
void PackedB::copyBytes(Builder& b, const CacheBlock& cacheBlock, const Size& vectors, const Size& channels) const {
  const Source source{c_, words_};
  b.loop(vectors, [&](const Size& vector) {
    if (!inBlocks_ && taps_ == 1 && source.exists() && source.step() == 1)
      return turnBytes(b, cacheBlock, vector, channels);
    const Reader ofBlocks = inBlocks_ ? readerOfBlocks(b, cacheBlock, vector) : Reader();
    b.loop(channels, [&](const Size& channel) {
      b.loop(taps_, [&](const Size& position) {
        const Shape tap = unflatten(position, c_.taps());
        if (inBlocks_) return storeWord(b, vector, channel, position, ofBlocks(channel, tap));
        withVector(b, featureOf(b, cacheBlock.firstVector + vector), c_.n(), lanes_,
                   [&](const Size& row, const Size&, const Lanes& lanes) {
                     std::vector<Value> bytes;
                     for (const Size& own :
                          tileRows(b, (cacheBlock.firstChannel + channel) * together_, together_, c_.channels()))
                       bytes.push_back(c_.weight(b, cacheBlock.batch, row, own, tap, lanes));
                     storeWord(b, vector, channel, position, wordOf(bytes));
                   });
      });
    });
  });
}

void PackedB::turnBytes(Builder& b, const CacheBlock& cacheBlock, const Size& vector, const Size& channels) const {
  const Shape rows = tileRows(b, featureOf(b, cacheBlock.firstVector + vector), lanes_, c_.n());
  b.loop(0, channels, lanes_, [&](const Size& done) {
    const Size lane = b.consecutive(done, channels, lanes_);
    const Lanes lanes = channels % lanes_ == 0 ? Lanes{lanes_} : Lanes{lanes_, b.less(lane, channels)};
    const std::vector<Value> square = transposed(ir::mapped(rows, [&](const Size& row) {
      const auto [array, offset] = Source{c_, words_}.at(cacheBlock.batch, row, cacheBlock.firstChannel);
      return splat(load(b, array, offset + lane, lanes), lanes_);
    }));
    for (int i = 0; i < lanes_; ++i)
      b.ifLess(i, channels % lanes_ == 0 ? lanes_ : channels - done,
               [&] { storeWord(b, vector, done + i, 0, square[i]); });
  });
}

void PackedB::pairUp(Builder& b, const Size& vectors, const Size& pairs) const {
  b.loop(vectors, [&](const Size& vector) {
    b.loop(pairs, [&](const Size& pair) {
      b.loop(taps_, [&](const Size& tap) {
        const auto slot = [&](const Size& channel) { return vector * stride_ + (channel * taps_ + tap) * lanes_; };
        const Value even = loadScratch(b, slot(pair * 2), lanes_);
        storeScratch(b, slot(pair), pairOf(even, loadScratch(b, slot(pair * 2 + 1), lanes_)));
      });
    });
  });
}

void PackedB::copy(Builder& b, const CacheBlock& cacheBlock, const Size& vectors, const Size& channels) const {
  const int group = taps_ == 1 ? kRowsAtOnce / together_ : 1;
  b.loop(0, channels, group, [&](const Size& begin) {
    const Size count = channels % group == 0 ? group : b.name(min(channels - begin, group));
    forEachTap(b, c_.taps(), [&](const Shape& tap) {
      b.loop(vectors, [&](const Size& vector) {
        const auto copyVector = [&](const Size& row, const Size&, const Lanes& lanes) {
          const auto element = [&](const Size& channel) {
            return splat(c_.weight(b, cacheBlock.batch, row, channel, tap, lanes), lanes_);
          };
          b.loop(count, [&](const Size& i) {
            storeScratch(b, vector * stride_ + ((begin + i) * taps_ + flatten(tap, c_.taps())) * lanes_,
                         words_.wordAt(b, cacheBlock.firstChannel + begin + i, c_.channels(), element));
          });
        };
        withVector(b, featureOf(b, cacheBlock.firstVector + vector), c_.n(), lanes_, copyVector);
      });
    });
  });
}

void PackedB::turnPairs(Builder& b, const CacheBlock& cacheBlock, const Size& vector, const Size& pairs) const {
  const Shape rows = tileRows(b, featureOf(b, cacheBlock.firstVector + vector), lanes_, c_.n());
  const Shape tap(c_.taps().size());
  const bool inside = c_.channels() % (2 * lanes_) == 0 && channels_ % lanes_ == 0;
  b.loop(0, pairs, lanes_, [&](const Size& done) {
    const std::vector<Value> square = transposed(ir::mapped(rows, [&](const Size& row) {
      const auto elements = [&](const Size& channel, const Lanes& lanes) {
        return c_.weight(b, cacheBlock.batch, row, channel, tap, lanes);
      };
      return pairsFrom(b, (cacheBlock.firstChannel + done) * 2, c_.channels(), lanes_, elements, inside);
    }));
    for (int i = 0; i < lanes_; ++i) storeScratch(b, vector * stride_ + (done + i) * lanes_, square[i]);
  });
}

// Reads each feature's taps as they lie, and transposes those in registers.
void PackedB::turnTaps(Builder& b, const CacheBlock& cacheBlock, const Size& vector, const Size& channels) const {
  const Source source{c_, {}, true};
  const std::vector<int64_t> places = placesOfTaps(c_);
  const auto [lowest, highest] = std::ranges::minmax(places);
  const Size feature = featureOf(b, cacheBlock.firstVector + vector);
  const Shape rows = tileRows(b, feature, lanes_, c_.n());
  b.loop(channels, [&, lowest = lowest, highest = highest](const Size& own) {
    const Size channel = b.name(cacheBlock.firstChannel + own, c_.channels());
    const ir::loop::Address first = source.at(cacheBlock.batch, 0, channel * taps_);
    for (int64_t done = lowest; done <= highest; done += lanes_) {
      const Size lane = b.consecutive(0, lanes_, lanes_);
      const std::vector<Value> square = transposed(ir::mapped(rows, [&](const Size& row) {
        const Size offset = first.offset + row * source.distance(1, 0) + done + lane;
        return load(b, first.array, offset, {lanes_, b.less(lane, highest + 1 - done)});
      }));
      for (int64_t tap = 0; tap < taps_; ++tap) {
        if (places[tap] < done || places[tap] >= done + lanes_) continue;
        const Value stored = square[places[tap] - done];
        withVector(b, feature, c_.n(), lanes_, [&](const Size& row, const Size&, const Lanes& lanes) {
          storeScratch(b, vector * stride_ + (own * taps_ + tap) * lanes_,
                       c_.weightFrom(b, stored, cacheBlock.batch, row, channel, unflatten(tap, c_.taps()), lanes));
        });
      }
    }
  });
}

// Reads along K, and transposes a square at a time in registers.
void PackedB::turn(Builder& b, const CacheBlock& cacheBlock, const Size& vector, const Size& channels) const {
  const Shape rows = tileRows(b, featureOf(b, cacheBlock.firstVector + vector), lanes_, c_.n());
  // The square's vectors go `spacing` terms apart, from `term` on.
  const auto square = [&](const Size& channel, const Shape& tap, const Lanes& lanes, const Size& term, int64_t spacing,
                          const Size& count) {
    std::vector<Value> vectors;
    for (const Size& row : rows)
      vectors.push_back(splat(c_.weight(b, cacheBlock.batch, row, channel, tap, lanes), lanes_));
    vectors = transposed(vectors);
    for (int i = 0; i < lanes_; ++i) {
      b.ifLess(i, count, [&] { storeScratch(b, vector * stride_ + (term + i * spacing) * lanes_, vectors[i]); });
    }
  };
  const auto along = [&](const Size& start, const Size& extent, int64_t most) {
    const Size index = b.consecutive(start, extent, lanes_);
    const bool whole = extent % lanes_ == 0 && most % lanes_ == 0;
    return std::pair(index, whole ? Lanes{lanes_} : Lanes{lanes_, b.less(index, extent)});
  };
  if (const Source source{c_, {}, true};
      taps_ > 1 && source.exists() && source.step() != 1) {  // As channels-last weights are.
    b.loop(taps_, [&](const Size& tap) {
      b.loop(0, channels, lanes_, [&](const Size& done) {
        const auto [channel, lanes] = along(cacheBlock.firstChannel + done, c_.channels(), channels_ * together_);
        square(channel, unflatten(tap, c_.taps()), lanes, done * taps_ + tap, taps_,
               channels % lanes_ == 0 ? lanes_ : channels - done);
      });
    });
    return;
  }
  b.loop(0, channels * taps_, lanes_, [&](const Size& done) {
    const auto [term, lanes] = along(cacheBlock.firstChannel * taps_ + done, c_.k(), channels_ * together_ * taps_);
    square(term / taps_, unflatten(term % taps_, c_.taps()), lanes, done, 1, lanes_);
  });
}

PackedB::Reader PackedB::reader(Builder& b, const CacheBlock& cacheBlock, const Size& vector) const {
  if (inPlace_) return readerOfBlocks(b, cacheBlock, vector);
  return [=, this, &b](const Size& channel, const Shape& tap) {
    return loadScratch(b, vector * stride_ + (channel * taps_ + flatten(tap, c_.taps())) * lanes_, lanes_);
  };
}

PackedB::Reader PackedB::readerOfBlocks(Builder& b, const CacheBlock& cacheBlock, const Size& vector) const {
  const Size first = featureOf(b, cacheBlock.firstVector + vector);
  const Source source{c_, words_};
  const ir::loop::Address start = source.at(cacheBlock.batch, first, cacheBlock.firstChannel * taps_);
  const Size lane = b.consecutive(0, lanes_, lanes_);
  const Size base = b.name(start.offset) + lane;
  const Lanes lanes = source.hasWholeVectors(lanes_) ? Lanes{lanes_} : Lanes{lanes_, b.less(first + lane, c_.n())};
  return [=, this, &b, step = source.step()](const Size& channel, const Shape& tap) {
    return ir::loop::convert(load(b, start.array, base + (channel * taps_ + flatten(tap, c_.taps())) * step, lanes),
                             b.working());
  };
}

double PackedB::linesPerChannel(int vectors) const {
  const Source source{c_, {}, true};
  if (!source.exists()) return 0;
  const double lines = static_cast<double>(vectors * lanes_ * bytesOf(source.at(0, 0, 0).array.dtype)) / kLineBytes;
  return static_cast<double>(taps_ * together_) *
         (lines + (mayStraddle() ? 1.0 * vectors / static_cast<double>(vectors_) : 0));
}

// Weights that are mapped from a file may start anywhere.
bool PackedB::mayStraddle() const { return !inBlocks_ && Source{c_, {}, true}.distance(1, 0) == 1; }

bool PackedB::isFresh() const {
  constexpr int64_t kCachedBytes = 2 << 20;
  if (!inPlace_) return false;
  const ir::loop::Array array = Source{c_, words_}.at(0, 0, 0).array;
  return !c_.kernel().inputs().at(array.buffer).parameter &&
         provablyLess(array.elements * bytesOf(array.dtype), kCachedBytes);
}

void PackedB::prefetch(Builder& b, const CacheBlock& cacheBlock, const Size& line, const Size& count,
                       const std::optional<Size>& vectors) const {
  const bool inWords = inBlocks_ && together_ > 1;
  const Source source = inWords ? Source{c_, words_} : Source{c_, {}, true};
  if (!source.exists() || isFresh()) return;
  const int64_t terms = taps_ * (inWords ? 1 : together_);
  const ir::loop::Address start =
      source.at(cacheBlock.batch, cacheBlock.firstVector * lanes_, cacheBlock.firstChannel * terms);
  // The cache block lies in runs of memory: one for each feature, for each block of features, or for each term.
  const Size step = source.step();
  Size run = channels_ * terms;
  Size spacing = source.distance(1, 0);
  const int64_t elements = kLineBytes / bytesOf(start.array.dtype);
  std::optional<Size> runs;  // Those before the line.
  if (inBlocks_ && step.constant() < vectors_ * lanes_) {
    run = run * step;
    spacing = source.distance(step, 0);
  } else if (spacing == 1) {
    run = b.name(vectors.value_or(vectors_) * lanes_ + (mayStraddle() ? elements : 0));
    spacing = step;
    // A division by a variable would be too slow for the microkernel's loop.
    constexpr int64_t kUnit = int64_t{1} << 30;
    if (!run.isConstant()) runs = b.name(line * b.name(ceilDiv(elements * kUnit, max(run, 1))) / kUnit);
  }
  const Size offset =
      b.name(start.offset) + b.name(runs.value_or(line * elements / run) * (spacing - run) + line * elements);
  const auto fetch = [&](const Size& i) { ir::loop::prefetch(b, start.array, offset + i * elements); };
  if (!count.isConstant()) return b.loop(count, fetch);
  for (int i = 0; i < count.constant(); ++i) fetch(i);
}

}  // namespace sol::cpu
