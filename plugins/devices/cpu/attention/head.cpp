#include "plugins/devices/cpu/attention/head.h"

#include <numeric>

#include "ir/loop/series.h"

namespace sol::cpu {
namespace {

constexpr int64_t kBlockKeys = 512;  // The keys in one partial sum. See summation.h.

}  // namespace

Head::Head(Builder& b, const Site& site, const Schedule& schedule)
    : b(b),
      kernel(site.kernel),
      node(site.node()),
      machine(site.machine),
      schedule(schedule),
      lanes(site.machine.isa.lanes),
      width(lanes * schedule.vectors),
      kind(ir::AttentionView{node}.kind()),
      queries(sizeOf(kQuery, 2)),
      keys(sizeOf(kKey, 2)) {}

Shape Head::at(const Size& row, const Size& column) const {
  Shape coordinates = position;
  coordinates.insert(coordinates.end(), {row, column});
  return coordinates;
}

Value Head::read(Operand operand, const Size& row, const Size& column, const Lanes& lanes) const {
  return elementOf(b, kernel, node.operands[operand], at(row, column), lanes);
}

Size Head::forEach(const Size& parts, const Size& work, const std::function<void(const Size&)>& body) {
  const Shape& shape = kernel[node.operands[kQuery]].type.shape;
  Shape units(shape.begin(), shape.end() - 2);
  units.push_back(parts);
  const Size total = product(units);
  Size tasks = min(threadsFor(machine, total * work), total);
  const Size task = taskIndex(b, tasks);
  const Size begin = boundary(b, task, tasks, total);
  b.loop(begin, boundary(b, task + 1, tasks, total), 1, [&](const Size& unit) {
    Shape place = unflatten(unit, units);
    for (size_t i = 0; i < place.size(); ++i) place[i] = b.name(place[i], units[i]);
    position.assign(place.begin(), place.end() - 1);
    body(place.back());
  });
  return tasks;
}

void Head::startPanel(const Size& panel, int granule) {
  first = b.name(panel * width);
  skipped = 0;
  visible = keys;
  if (!isMasked()) return;
  Size end = kind == ir::AttentionKind::Causal ? first + width : keys;
  Size begin = 0;
  if (const ir::AttentionView view{node}; view.hasBounds()) {
    const Value lowest = b.variable(b.lower(keys));
    const Value highest = b.variable(b.lower(0));
    b.loop(first, b.name(min(first + width, queries)), 1, [&](const Size& query) {
      const auto bound = [&](NodeId id) { return cast(elementOf(b, kernel, id, at(query, 0), {}), DType::I64); };
      b.assign(lowest, compute(Op::Min, {b.read(lowest), bound(view.firstKeys())}));
      b.assign(highest, compute(Op::Max, {b.read(highest), bound(view.endKeys())}));
    });
    end = b.name(min(end, b.name(b.read(highest), Size::symbol(-1))));
    begin = b.name(min(end, b.name(compute(Op::Max, {b.read(lowest), b.lower(0)}), Size::symbol(-1))));
  }
  const int unit = keys % 4 == 0 ? 4 : 1;  // A loop that is known to take such a count is unrolled.
  const int multiple = std::lcm(granule, unit);
  const auto inUnits = [&](const Size& key) { return b.name(b.name(min(key, keys)) / unit, keys / unit + 1) * unit; };
  visible = inUnits(ceilDiv(end, multiple) * multiple);
  if (begin != 0) skipped = inUnits(begin / multiple * multiple);
}

// The blocks lie where they would without any skipped keys, so that the sums do not depend on the panels.
std::vector<Value> Head::sumOverKeys(int sums, const PartialSums& partial) const {
  if (skipped == 0) return sumInBlocks(b, sums, lanes, visible, kBlockKeys, partial);
  const int unit = keys % 4 == 0 ? 4 : 1;
  const auto inUnits = [&](const Size& count) { return b.name(b.name(count) / unit, keys / unit + 1) * unit; };
  const Size start = b.name(skipped / kBlockKeys) * kBlockKeys;
  return sumInBlocks(b, sums, lanes, inUnits(visible - start), kBlockKeys, [&](const Size& begin, const Size& count) {
    const Size own = inUnits(max(start + begin, skipped));
    return partial(own, inUnits(start + begin + count - own));
  });
}

void Head::write(const Shape& coordinates, const Lanes& active, Value value) const {
  if (node.isTuple()) return writeResult(b, kernel, 0, coordinates, active, value);
  writeOutput(b, kernel, coordinates, active, value);
}

void Head::forEachQuery(const ir::loop::VectorBody& body) const {
  const Size end = queries % width == 0 ? first + width : b.name(min(first + width, queries));
  forEachVector(b, first, end, queries, lanes,
                [&](const Size& query, const Size& start, const Lanes& active) { body(query, start - first, active); });
}

bool Head::liesAlongFeatures(Operand operand) const {
  return ir::loop::probe([&](Builder& trial) {
           Shape at(kernel[node.operands[operand]].type.shape.size());
           at.back() = trial.consecutive(taskIndex(trial, INT32_MAX), sizeOf(operand, 1), lanes);
           elementOf(trial, kernel, node.operands[operand], at, {lanes});
         }).irregular == 0;
}

Words Head::wordsOf(Operand operand, Operand other) const {
  const auto suits = [&](Operand each) { return holdsBFloat(kernel, node.operands[each]) && liesAlongFeatures(each); };
  const bool paired = machine.pairsBFloat && sizeOf(operand, 1) % (2 * lanes) == 0 && suits(operand) && suits(other);
  return paired ? Words::pairs(machine.isa) : Words();
}

Value Head::readWords(Operand operand, const Size& row, const Size& first, const Words& words) const {
  const Size features = sizeOf(operand, 1);
  const auto elements = [&](const Size& feature, const Lanes& active) { return read(operand, row, feature, active); };
  if (words.arePairs()) return pairsFrom(b, first * 2, features, lanes, elements, true);
  const Size feature = b.consecutive(first, features, lanes);
  return splat(elements(feature, features % lanes == 0 ? Lanes{lanes} : Lanes{lanes, b.less(feature, features)}),
               lanes);
}

void Head::pack(Operand operand, const Size& to, const Words& words) const {
  const Size features = words.countFor(sizeOf(operand, 1));
  if (queries % width != 0) {  // Leftovers in the unused columns could be subnormal, which is slow.
    b.loop(0, features * width, lanes, [&](const Size& i) { storeScratch(b, to + i, splat(b.real(0), lanes)); });
  }
  if (features % lanes == 0 && liesAlongFeatures(operand)) {
    b.loop(first, b.name(min(first + width, queries)), lanes, [&](const Size& start) {
      const Shape rows = tileRows(b, start, lanes, queries);
      b.loop(0, features, lanes, [&](const Size& done) {
        const std::vector<Value> square =
            transposed(ir::mapped(rows, [&](const Size& row) { return readWords(operand, row, done, words); }));
        for (int i = 0; i < lanes; ++i) storeScratch(b, to + (done + i) * width + start - first, square[i]);
      });
    });
    return;
  }
  forEachQuery([&](const Size& query, const Size& column, const Lanes& active) {
    b.loop(features, [&](const Size& feature) {
      storeScratch(b, to + feature * width + column, splat(read(operand, query, feature, active), lanes));
    });
  });
}

void Head::copyRows(Operand operand, const Copy& to, const Size& begin, const Size& end) const {
  b.loop(begin, end, 1, [&](const Size& position) {
    const Size key = b.name(position, keys);
    b.loop(0, to.words.countFor(sizeOf(operand, 1)), lanes, [&](const Size& first) {
      storeScratch(b, to.offset + key * rowFloats(operand) + first, readWords(operand, key, first, to.words));
    });
  });
}

// A head's rows are short and far apart, so the processor does not fetch them by itself. A cache line has the words of
// four calls, which take a quarter of the tile's rows each.
void Head::prefetchAhead(const Size& key, const Size& step) const {
  const int each = (schedule.rows + 3) / 4;
  const Size row = key + b.name(step / 4 % 4) * each;
  const int64_t together = wordsOf(kKey, kQuery).together;
  const std::array distances{std::pair(kKey, Size(2 * schedule.rows)), std::pair(kValue, Size(0)),
                             std::pair(kQuery, first + width - skipped)};
  for (const auto& [operand, ahead] : distances) {
    for (int i = 0; i < each; ++i) {
      const Shape place = at(row + ahead + i, step * together);
      if (const auto address = ir::loop::addressOf(kernel, node.operands[operand], place, true))
        prefetch(b, address->array, address->offset);
    }
  }
}

void Head::multiplyQK(Operand operand, const Size& panel, const Size& to, const std::optional<Copy>& copy) const {
  const Words words = copy ? copy->words : Words();
  const auto tiles = [&](int vectors) {
    b.loop(skipped, visible, schedule.rows, [&](const Size& key) {
      const Shape rows = tileRows(b, key, schedule.rows, keys);
      const auto scalar = [&](int row, const Size& step, const Shape&) {
        return copy ? loadScratch(b, copy->offset + rows[row] * rowFloats(operand) + step, 1)
                    : read(operand, rows[row], step);
      };
      const Size steps = words.countFor(sizeOf(operand, 1));
      Microkernel tile{schedule.rows, vectors, lanes, steps, {}, panel, to + key * width, width, scalar};
      tile.words = words;
      if (prefetches) tile.prefetch = [&](const Size& step) { prefetchAhead(key, step); };
      tile.emit(b);
    });
  };
  // A last panel of a few queries is common: a class token, or the one token that decoding adds.
  if (!narrowsLastPanel || queries % width == 0) return tiles(schedule.vectors);
  b.ifLess(queries - first, lanes + 1, [&] { tiles(1); }, [&] { tiles(schedule.vectors); });
}

Value Head::score(Value product, const Size& query, const Size& key, const Lanes& active) const {
  const Value biased = fma(product, scale(), read(kBias, query, key, active));
  return kind == ir::AttentionKind::Causal ? select(b.less(query, key), b.real(-HUGE_VAL), biased) : biased;
}

std::pair<Value, Value> Head::exponentiate(const Size& scores, const Size& query, const Lanes& active) const {
  const bool withFactors = ir::AttentionView{node}.hasFactors();
  const Value peak = b.variable(splat(b.real(-HUGE_VAL), lanes));
  forEachKey([&](const Size& key) {
    const Value own = score(loadScratch(b, scores + key * width, lanes), query, key, active);
    storeScratch(b, scores + key * width, own);
    // This maximum skips a NaN, whose weight becomes NaN anyway. That shortens the dependency chain from key to key.
    const Value before = b.read(peak);
    b.assign(peak, select(less(before, own), own, before));
  });
  const Value highest = b.read(peak);
  const Value allMasked = compute(Op::Equal, {highest, b.real(-HUGE_VAL)});
  const Value origin = kind == ir::AttentionKind::Softmax ? highest : select(allMasked, b.real(0), highest);
  const auto partial = [&](const Size& begin, const Size& count) {
    const Value sum = b.variable(splat(b.real(0), lanes));
    b.loop(begin, begin + count, 1, [&](const Size& key) {
      const Value weight = ir::loop::flushedExpOfNegative(loadScratch(b, scores + key * width, lanes) - origin);
      storeScratch(b, scores + key * width, withFactors ? weight * read(kFactors, query, key, active) : weight);
      b.assign(sum, b.read(sum) + weight);
    });
    return std::vector{b.read(sum)};
  };
  return {origin, select(allMasked, b.real(0), b.real(1) / sumOverKeys(1, partial).front())};
}

void Head::multiplyPV(Operand operand, const Size& weights, const Size& sums, const Sink& sink) const {
  const Size features = sizeOf(operand, 1);
  b.loop(0, features, schedule.rows, [&](const Size& feature) {
    const Shape rows = tileRows(b, feature, schedule.rows, features);
    Microkernel tile{
        .rows = schedule.rows, .vectors = schedule.vectors, .lanes = lanes, .result = sums, .width = width};
    const auto partial = [&](const Size& begin, const Size& count) {
      tile.steps = count;
      tile.panel = weights + begin * width;
      tile.scalar = [&](int row, const Size& step, const Shape&) { return read(operand, begin + step, rows[row]); };
      return tile.accumulators(b);
    };
    tile.store(b, sumOverKeys(tile.rows * tile.vectors, partial));
    forEachQuery([&](const Size& query, const Size& column, const Lanes& active) {
      b.loop(b.name(min(features - feature, schedule.rows)), [&](const Size& row) {
        sink(query, feature + row, column, active, loadScratch(b, sums + row * width + column, lanes));
      });
    });
  });
}

void Head::multiplyPVAlongFeatures(Operand operand, const Size& weights, const Sink& sink) const {
  const Size features = sizeOf(operand, 1);
  const Size count = b.name(min(queries - first, width));
  const Size needed = ceilDiv(features, lanes);
  const int vectors = needed.isConstant()
                          ? static_cast<int>(ceilDiv(needed, max(ceilDiv(needed, schedule.vectors), 1)).constant())
                          : schedule.vectors;
  // A last tile may reach past the panel, into the next line of weights. Those rows are dropped.
  const int rows = std::max(schedule.rows * schedule.vectors / std::max(vectors, 2), 1);
  b.loop(0, features, int64_t{std::max(vectors, 1)} * lanes, [&](const Size& firstFeature) {
    Shape indices;
    std::vector<Lanes> live;
    for (int v = 0; v < vectors; ++v) {
      indices.push_back(b.consecutive(firstFeature + v * lanes, features, lanes));
      live.push_back(features % (vectors * lanes) == 0 ? Lanes{lanes}
                                                       : Lanes{lanes}.where(b.less(indices.back(), features)));
    }
    b.loop(0, count, rows, [&](const Size& column) {
      const auto partial = [&](const Size& begin, const Size& steps) {
        Microkernel tile{.rows = rows, .vectors = vectors, .lanes = lanes, .steps = steps};
        tile.scalar = [&](int row, const Size& step, const Shape&) {
          return loadScratch(b, weights + (begin + step) * width + column + row, 1);
        };
        tile.vector = [&](int v, const Size& step, const Shape&) {
          return splat(read(operand, begin + step, indices[v], live[v]), lanes);
        };
        return tile.accumulators(b);
      };
      const std::vector<Value> sums = sumOverKeys(rows * vectors, partial);
      for (int i = 0; i < rows; ++i) {
        b.ifLess(column + i, count, [&] {
          for (int v = 0; v < vectors; ++v)
            sink(first + column + i, indices[v], column + i, live[v], sums[i * vectors + v]);
        });
      }
    });
  });
}

}  // namespace sol::cpu
