// A matmul of bytes by weights of 4 or 8 bits, with scales for each group of K (ir::GroupedMatmulView). Vector lanes
// run along N. A tile adds up one group in integers, and then scales those sums into its float accumulators.
//
//   for each task's block of M, and each panel of `vectors` vectors in its part of N
//     with a few rows, as in decoding: one tile has them all, and takes the weights as they come from memory
//     with many: unpack any nibbles to bytes in scratch memory once, and meanwhile prefetch the next panel
#include "plugins/devices/cpu/gemm/blocking.h"
#include "plugins/devices/cpu/gemm/division.h"
#include "plugins/devices/cpu/gemm/words.h"
#include "plugins/devices/cpu/lowering/sweep.h"

namespace sol::cpu {
namespace {

using ir::loop::Address;
using ir::loop::Factors;
using View = ir::GroupedMatmulView;

constexpr int kStepsOfUnit = View::kGroupUnit / 4;
constexpr int kTilesWorthUnpacking = 3;

class GroupedGemm {
 public:
  GroupedGemm(Builder& b, const Site& site, const Schedule& schedule)
      : b_(b),
        kernel_(site.kernel),
        node_(site.node()),
        view_{kernel_, node_},
        bytes_(site.machine.bytes),
        lanes_(site.machine.isa.lanes),
        rows_(schedule.rows),
        vectors_(schedule.vectors),
        halves_(view_.hasBytes() ? 1 : 2),
        n_(node_.type.shape.back()),
        words_(shapeOf(View::kWords)[1].constant()),
        groups_(shapeOf(View::kScales).back().constant()),
        rowAxes_(ir::axesBetween(view_.hasChoices() ? 1 : 0, node_.type.rank() - 1)),
        m_(product(pick(node_.type.shape, rowAxes_))) {
    const Size batches = view_.hasChoices() ? node_.type.shape[0] : 1;
    division_ = divide(b, site.machine,
                       {.batches = batches,
                        .pixels = m_,
                        .panels = ceilDiv(n_, vectors_ * lanes_),
                        .work = batches * max(m_, rows_) * words_ * 2 * ceilDiv(n_, lanes_),
                        .granule = rows_,
                        .share = schedule.share,
                        .block = std::max<int64_t>(int64_t{schedule.blockKiB} * 256 / (words_ * halves_), 1)});
    if (!view_.hasChoices()) return;
    const Size blocks = ceilDiv(n_, View::kBlock);
    const Size matrices = shapeOf(View::kWords)[0] / blocks;
    const Value choice = elementOf(b, kernel_, node_.operands.back(), {division_.batch}, {});
    const Value clamped = compute(Op::Max, {compute(Op::Min, {choice, b.lower(matrices - 1)}), b.lower(0)});
    firstBlock_ = b.name(clamped, matrices) * blocks;
  }

  Grid emit() {
    const Division& d = division_;
    const Size count = b_.name(d.endPixel - d.firstPixel);
    const Size whole = b_.name(count / rows_);
    b_.loop(d.firstPanel, d.endPanel, 1, [&](const Size& panel) {
      const Value done = b_.variable(b_.lower(0));
      if (!provablyLess(m_, kTilesWorthUnpacking * rows_)) {
        b_.ifLess(kTilesWorthUnpacking - 1, whole, [&] {
          if (halves_ == 2) unpack(panel);
          b_.loop(whole, [&](const Size& number) { tile(panel, d.firstPixel + number * rows_, rows_, number); });
          b_.assign(done, b_.lower(whole * rows_));
        });
      }
      b_.loop(d.firstPixel + b_.name(b_.read(done), Size::symbol(-1)), d.endPixel, rows_,
              [&](const Size& first) { smallestTile(panel, first, 1); });
    });
    return {d.tasks, results() + rows_ * vectors_ * lanes_};
  }

 private:
  const Shape& shapeOf(View::Operand operand) const { return kernel_[node_.operands[operand]].type.shape; }
  // Where a tile's results wait for the epilogue, after the unpacked panel.
  Size results() const { return halves_ == 2 ? words_ * 2 * vectors_ * lanes_ : 0; }
  Size slotOf(const Size& step, int vector) const { return (step * vectors_ + vector) * lanes_; }

  // Of 1, 2, 4... rows, the first that has all which are left.
  void smallestTile(const Size& panel, const Size& first, int rows) {
    if (rows >= rows_ || provablyLess(m_, rows + 1)) return tile(panel, first, std::min(rows, rows_), std::nullopt);
    b_.ifLess(
        division_.endPixel - first, rows + 1, [&] { tile(panel, first, rows, std::nullopt); },
        [&] { smallestTile(panel, first, rows * 2); });
  }

  // The block, and the lanes within it. Vectors past the end repeat the last.
  std::pair<Size, Size> placeOf(const Size& panel, int vector) const {
    const Size count = ceilDiv(n_, lanes_);
    const Size own = b_.name(min(panel * vectors_ + vector, count - 1), count);
    const int inBlock = View::kBlock / lanes_;
    return {firstBlock_ + b_.name(own / inBlock, ceilDiv(n_, View::kBlock)),
            b_.consecutive(b_.name(own % inBlock, inBlock) * lanes_, View::kBlock, lanes_)};
  }

  Value ofWeights(View::Operand operand, const Size& panel, int vector, const Size& line) const {
    const auto [block, lane] = placeOf(panel, vector);
    return splat(elementOf(b_, kernel_, node_.operands[operand], {block, line, lane}, {lanes_}), lanes_);
  }

  // Four bytes of an operand, which lie along its last dimension from `at` on.
  Value wordAt(View::Operand operand, const Shape& at, const Lanes& lanes) const {
    const auto byte = [&](int i) {
      Shape own = at;
      own.back() = own.back() + i;
      return own;
    };
    const auto addressOf = [&](int i) { return ir::loop::addressOf(kernel_, node_.operands[operand], byte(i)); };
    if (const auto address = wordsOfBytes().addressOf(addressOf(0), addressOf(3)))
      return load(b_, address->array, address->offset, lanes);
    return wordOf(ir::mapped(ir::axesBetween(0, 4),
                             [&](int i) { return elementOf(b_, kernel_, node_.operands[operand], byte(i), lanes); }));
  }

  // Four weights for each lane.
  Value weightsOf(const Size& panel, int vector, const Size& word, int half) const {
    if (halves_ == 2) return halfOf(ofWeights(View::kWords, panel, vector, word), half);
    const auto [block, lane] = placeOf(panel, vector);
    return splat(wordAt(View::kWords, {block, word, lane, 0}, {lanes_}), lanes_);
  }

  // Some of the next panel's cache lines, in the order in which they lie. Memory gives one stream twice as fast as
  // four.
  void prefetchNext(View::Operand operand, const Size& panel, const Size& first, int count) const {
    Shape at(shapeOf(operand).size());
    at[0] = placeOf(b_.name(min(panel + 1, division_.endPanel - 1)), 0).first;
    const std::optional<Address> start = ir::loop::addressOf(kernel_, node_.operands[operand], at);
    const Size each = product(std::span(shapeOf(operand)).subspan(2));
    for (int i = 0; start && i < count; ++i) prefetch(b_, start->array, start->offset + (first + i) * each);
  }
  int blocksOfPanel() const { return std::max(vectors_ * lanes_ / View::kBlock, 1); }

  Shape rowAt(const Size& row, const Size& last) const {
    Shape at(node_.type.shape.size());
    if (view_.hasChoices()) at.front() = division_.batch;
    place(at, node_.type.shape, rowAxes_, row);
    at.back() = last;
    return at;
  }

  Value ofRow(View::Operand operand, const Size& row, const Size& last) const {
    return elementOf(b_, kernel_, node_.operands[operand], rowAt(row, last), {});
  }

  static Words wordsOfBytes() {
    Words words;
    words.together = 4;
    words.parts = 2;
    return words;
  }

  Value halfOf(Value word, int half) const {
    return (half == 0 ? word : word >> 4) & b_.integer(DType::I32, 0x0f0f0f0f);
  }

  void unpack(const Size& panel) {
    b_.loop(words_, [&](const Size& word) {
      for (int v = 0; v < vectors_; ++v) {
        const Value packed = ofWeights(View::kWords, panel, v, word);
        for (const int half : {0, 1})
          storeScratch(b_, slotOf(word * 2 + half, v), bitcast(halfOf(packed, half), b_.working()));
      }
    });
  }

  // Where all bytes have to be signed, those of the weights lose their middle, and the sums need no correction.
  bool centresWeights() const { return halves_ == 1 && bytes_ != nullptr && !bytes_->mixesSigns; }

  Value multiplyAdd(Value weights, Value codes, Value sum) const {
    if (centresWeights()) weights = compute(Op::Xor, {weights, b_.integer(DType::I32, 0x80808080)});
    if (bytes_ != nullptr)
      return dot(bytes_->mixesSigns ? Factors::MixedBytes : Factors::SignedBytes, weights, codes, sum);
    if (halves_ == 2) return dot(Factors::Nibbles, weights, codes, sum);
    // The roles are the reverse of those in Words: here the weights are unsigned.
    const std::vector<Value> left = wordsOfBytes().partsOfInput(weights);
    const std::vector<Value> right = wordsOfBytes().partsOfWeights(splat(codes, lanes_));
    return dot(Factors::Shorts, left[0], right[0], dot(Factors::Shorts, left[1], right[1], sum));
  }

  // Adds the products of 32 terms to the sums. Those of nibbles stay within 16 bits on the way, if there is no
  // extension.
  void addUnit(std::vector<Value>& sums, const Size& panel, const Shape& rows, const Size& unit, bool isCached) const {
    const bool inShorts = bytes_ == nullptr && halves_ == 2;
    std::vector<Value> own = inShorts ? std::vector(sums.size(), b_.integer(DType::I32, 0)) : sums;
    const int words = kStepsOfUnit / halves_;
    for (int step = 0; step < kStepsOfUnit; ++step) {
      if (!isCached && step % halves_ == 0)
        prefetchNext(View::kWords, panel, (unit * words + step / halves_) * blocksOfPanel(), blocksOfPanel());
      const std::vector<Value> weights = ir::mapped(ir::axesBetween(0, vectors_), [&](int v) {
        if (isCached && halves_ == 2)
          return bitcast(loadScratch(b_, slotOf(unit * kStepsOfUnit + step, v), lanes_), DType::I32);
        return weightsOf(panel, v, unit * words + step / halves_, step % halves_);
      });
      for (size_t row = 0; row < rows.size(); ++row) {
        const Value codes = wordAt(View::kCodes, rowAt(rows[row], (unit * kStepsOfUnit + step) * 4), {});
        for (int v = 0; v < vectors_; ++v)
          own[row * vectors_ + v] = multiplyAdd(weights[v], codes, own[row * vectors_ + v]);
      }
    }
    for (size_t i = 0; i < sums.size(); ++i)
      sums[i] = inShorts ? dot(Factors::Shorts, own[i], b_.integer(DType::I32, 0x10001), sums[i]) : own[i];
  }

  std::vector<Value> sumsOfGroup(const Size& panel, const Shape& rows, const Size& group, bool isCached) const {
    const int64_t units = words_ * halves_ / groups_ / kStepsOfUnit;
    std::vector<Value> sums;
    for (const Size& row : rows) {
      const Value start = centresWeights() ? b_.integer(DType::I32, 0) : ofRow(View::kCorrections, row, group);
      sums.insert(sums.end(), vectors_, splat(start, lanes_));
    }
    const std::vector<Value> totals = ir::mapped(sums, [&](Value sum) { return b_.variable(sum); });
    const auto current = [&] { return ir::mapped(totals, [&](Value total) { return b_.read(total); }); };
    b_.loop(units, [&](const Size& unit) {
      sums = current();
      addUnit(sums, panel, rows, group * units + unit, isCached);
      for (size_t i = 0; i < sums.size(); ++i) b_.assign(totals[i], sums[i]);
    });
    return current();
  }

  // Only the whole tiles of many rows have a `number`. In the others, rows past the end repeat the last.
  void tile(const Size& panel, const Size& firstRow, int count, const std::optional<Size>& number) {
    constexpr int kTilesThatPrefetch = 4;
    constexpr int64_t kMostPrefetches = 8;
    const Size first = b_.name(firstRow, number ? max(m_ - count + 1, 1) : m_);
    const Shape rows = ir::mapped(ir::axesBetween(0, count), [&](int i) {
      return number || i == 0 ? first + i : b_.name(min(first + i, division_.endPixel - 1), m_);
    });
    std::vector<Value> totals(static_cast<size_t>(count) * vectors_);
    for (Value& total : totals) total = b_.variable(splat(b_.real(0), lanes_));
    b_.loop(groups_, [&](const Size& group) {
      const int lines =
          static_cast<int>(std::min<int64_t>(words_ / groups_ / kTilesThatPrefetch, kMostPrefetches)) * blocksOfPanel();
      if (number)
        prefetchNext(View::kWords, panel, b_.name((*number * groups_ + group) * lines % (words_ * blocksOfPanel())),
                     lines);
      prefetchNext(View::kWeightScales, panel, group * blocksOfPanel(), blocksOfPanel());
      const std::vector<Value> sums = sumsOfGroup(panel, rows, group, number.has_value());
      for (int v = 0; v < vectors_; ++v) {
        const Value scales = ofWeights(View::kWeightScales, panel, v, group);
        for (int row = 0; row < count; ++row) {
          const Value total = totals[row * vectors_ + v];
          Value term = cast(sums[row * vectors_ + v], DType::F32) * scales;
          if (view_.hasOffsets()) {
            const Value codes =
                cast(ofRow(View::kCorrections, rows[row], group), DType::F32) * b_.real(-1.0 / view_.middle());
            term = fma(codes, ofWeights(View::kOffsets, panel, v, group), term);
          }
          b_.assign(total, fma(term, ofRow(View::kScales, rows[row], group), b_.read(total)));
        }
      }
    });
    for (int i = 0; i < std::ssize(totals); ++i) storeScratch(b_, results() + i * lanes_, b_.read(totals[i]));
    finish(panel, first, number || count == 1 ? count : b_.name(min(division_.endPixel - first, count)));
  }

  void finish(const Size& panel, const Size& firstRow, const Size& count) {
    b_.loop(b_.name(min(ceilDiv(n_, lanes_) - panel * vectors_, vectors_)), [&](const Size& v) {
      withVector(b_, (panel * vectors_ + v) * lanes_, n_, lanes_,
                 [&](const Size& feature, const Size&, const Lanes& lanes) {
                   b_.loop(count, [&](const Size& row) {
                     const Value sum = loadScratch(b_, results() + (row * vectors_ + v) * lanes_, lanes_);
                     writeOutput(b_, kernel_, rowAt(b_.name(firstRow + row, m_), feature), lanes, sum);
                   });
                 });
    });
  }

  Builder& b_;
  const Kernel& kernel_;
  const Node& node_;
  const View view_;
  const ByteExtension* const bytes_;
  const int lanes_;
  const int rows_;
  const int vectors_;
  const int halves_;  // The steps of four terms that one word of weights has.
  const Size n_;
  const int64_t words_;  // Along K.
  const int64_t groups_;
  const Axes rowAxes_;
  const Size m_;
  Division division_;
  Size firstBlock_;  // Of the matrix that the task's batch has chosen.
};

Grid lowerGrouped(Builder& b, const Site& site, const Schedule& schedule) {
  return GroupedGemm(b, site, schedule).emit();
}

// A tile has two registers for each accumulator.
Tiles tilesOf(const Site& site) {
  return site.machine.isa.registers == 32 ? Tiles{{6, 2}, {4, 3}, {5, 2}} : Tiles{{4, 2}, {3, 2}, {5, 1}};
}

Schedule heuristic(const Site& site) {
  constexpr int kRowsWorthAThread = 256;
  const auto [rows, vectors] = tilesOf(site).front();
  return {rows, vectors, 1, site.machine.isa.lanes == 16 ? 384 : 192, kRowsWorthAThread};
}

std::vector<Schedule> candidates(const Site& site, const Schedule& centre, const ir::Search& search) {
  return BlockingSpace{[&](const Schedule&) { return tilesOf(site); }}.around(centre, search.reach);
}

}  // namespace

extern constexpr KernelKind kGroupedGemm{[](const Site& site) { return site.node().op == Op::GroupedMatmul; },
                                         lowerGrouped, kBlockingKnobs, heuristic, candidates};

}  // namespace sol::cpu
