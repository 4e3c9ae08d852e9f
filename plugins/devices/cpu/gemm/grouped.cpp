// A matmul of bytes by 4-bit weights, with scales for each group of K (ir::GroupedMatmulView). Vector lanes run along
// N. A tile adds up one group in integers, and then scales those sums into its float accumulators.
//
//   for each task's block of M, and each panel of `vectors` vectors in its part of N
//     with a few rows, as in decoding: each tile unpacks the nibbles in registers as they come from memory
//     with many: unpack the panel to bytes in scratch memory once, and meanwhile prefetch the next
#include "plugins/devices/cpu/gemm/blocking.h"
#include "plugins/devices/cpu/gemm/division.h"
#include "plugins/devices/cpu/gemm/words.h"
#include "plugins/devices/cpu/lowering/sweep.h"

namespace sol::cpu {
namespace {

using ir::loop::Factors;
using View = ir::GroupedMatmulView;

constexpr int kWordsOfUnit = View::kGroupUnit / ir::kNibblesInWord;
constexpr int kTilesWorthUnpacking = 3;
constexpr int kWordsAhead = 512;  // How far a tile prefetches within its own panel.

class GroupedGemm {
 public:
  GroupedGemm(Builder& b, const Site& site, const Schedule& schedule)
      : b_(b),
        kernel_(site.kernel),
        node_(site.node()),
        bytes_(site.machine.bytes),
        lanes_(site.machine.isa.lanes),
        rows_(schedule.rows),
        vectors_(schedule.vectors),
        n_(node_.type.shape.back()),
        words_(shapeOf(View::kWords)[1].constant()),
        groups_(shapeOf(View::kScales).back().constant()),
        rowAxes_(ir::axesBetween(0, node_.type.rank() - 1)),
        m_(product(pick(node_.type.shape, rowAxes_))) {
    const int64_t depth = words_ * ir::kNibblesInWord;
    division_ = divide(b, site.machine,
                       {.batches = 1,
                        .pixels = m_,
                        .panels = ceilDiv(n_, vectors_ * lanes_),
                        .work = max(m_, rows_) * words_ * 2 * ceilDiv(n_, lanes_),
                        .granule = rows_,
                        .share = schedule.share,
                        .block = std::max<int64_t>(int64_t{schedule.blockKiB} * 1024 / depth, 1)});
  }

  Grid emit() {
    const Division& d = division_;
    const Size tiles = b_.name((d.endPixel - d.firstPixel) / rows_);
    b_.loop(d.firstPanel, d.endPanel, 1, [&](const Size& panel) {
      const auto wholeTiles = [&](bool unpacked) {
        b_.loop(tiles,
                [&](const Size& number) { tile(panel, d.firstPixel + number * rows_, rows_, unpacked, number); });
      };
      if (!provablyLess(m_, rows_)) {
        b_.ifLess(tiles, kTilesWorthUnpacking, [&] { wholeTiles(false); }, [&] { unpack(panel), wholeTiles(true); });
      }
      // The rows that are left go in pairs, and then alone.
      Size next = d.firstPixel + tiles * rows_;
      for (const int rows : {2, 1}) {
        if (rows >= rows_ || m_ % rows_ == 0) continue;
        const Size first = b_.name(next);
        const Size count = b_.name((d.endPixel - first) / rows);
        b_.loop(count, [&](const Size& number) { tile(panel, first + number * rows, rows, false, 0); });
        next = first + count * rows;
      }
    });
    return {d.tasks, results() + rows_ * vectors_ * lanes_};
  }

 private:
  const Shape& shapeOf(View::Operand operand) const { return kernel_[node_.operands[operand]].type.shape; }
  // Where a tile's results wait for the epilogue, after the unpacked panel.
  Size results() const { return words_ * 2 * vectors_ * lanes_; }
  Size slotOf(const Size& word, int half, int vector) const { return ((word * 2 + half) * vectors_ + vector) * lanes_; }

  // The block, and the lanes within it. Vectors past the end repeat the last.
  std::pair<Size, Size> placeOf(const Size& panel, int vector) const {
    const Size count = ceilDiv(n_, lanes_);
    const Size own = b_.name(min(panel * vectors_ + vector, count - 1), count);
    const int inBlock = View::kBlock / lanes_;
    return {b_.name(own / inBlock, ceilDiv(n_, View::kBlock)),
            b_.consecutive(b_.name(own % inBlock, inBlock) * lanes_, View::kBlock, lanes_)};
  }

  Value ofWeights(View::Operand operand, const Size& panel, int vector, const Size& line) const {
    const auto [block, lane] = placeOf(panel, vector);
    return splat(elementOf(b_, kernel_, node_.operands[operand], {block, line, lane}, {lanes_}), lanes_);
  }

  void prefetchWeights(View::Operand operand, const Size& panel, int vector, const Size& line, int ahead) const {
    if (vector * lanes_ % View::kBlock != 0) return;
    if (const auto address =
            ir::loop::addressOf(kernel_, node_.operands[operand], {placeOf(panel, vector).first, line, 0}))
      prefetch(b_, address->array, address->offset + ahead);
  }

  Shape rowAt(const Size& row, const Size& last) const {
    Shape at(node_.type.shape.size());
    place(at, node_.type.shape, rowAxes_, row);
    at.back() = last;
    return at;
  }

  Value ofRow(View::Operand operand, const Size& row, const Size& last) const {
    return elementOf(b_, kernel_, node_.operands[operand], rowAt(row, last), {});
  }

  // Four consecutive codes of a row.
  Value codesOf(const Size& row, const Size& word) const {
    Words bytes;
    bytes.together = 4;
    const auto addressOf = [&](int i) {
      return ir::loop::addressOf(kernel_, node_.operands[View::kCodes], rowAt(row, word * 4 + i));
    };
    if (const auto address = bytes.addressOf(addressOf(0), addressOf(3)))
      return load(b_, address->array, address->offset, {});
    return wordOf(ir::mapped(ir::axesBetween(0, 4), [&](int i) { return ofRow(View::kCodes, row, word * 4 + i); }));
  }

  Value halfOf(Value word, int half) const {
    return (half == 0 ? word : word >> 4) & b_.integer(DType::I32, 0x0f0f0f0f);
  }

  void unpack(const Size& panel) {
    b_.loop(words_, [&](const Size& word) {
      for (int v = 0; v < vectors_; ++v) {
        const Value packed = ofWeights(View::kWords, panel, v, word);
        for (const int half : {0, 1})
          storeScratch(b_, slotOf(word, half, v), bitcast(halfOf(packed, half), b_.working()));
      }
    });
  }

  // Adds the products of 32 terms to the sums. Without an extension, they stay within 16 bits on the way.
  void addUnit(std::vector<Value>& sums, const Size& panel, const Shape& rows, const Size& firstWord,
               bool unpacked) const {
    const Factors factors = bytes_ == nullptr    ? Factors::Nibbles
                            : bytes_->mixesSigns ? Factors::MixedBytes
                                                 : Factors::SignedBytes;
    std::vector<Value> own = bytes_ == nullptr ? std::vector(sums.size(), b_.integer(DType::I32, 0)) : sums;
    for (int step = 0; step < 2 * kWordsOfUnit; ++step) {
      const Size word = firstWord + step / 2;
      const std::vector<Value> weights = ir::mapped(ir::axesBetween(0, vectors_), [&](int v) {
        if (unpacked) return bitcast(loadScratch(b_, slotOf(word, step % 2, v), lanes_), DType::I32);
        if (step % 2 == 0) prefetchWeights(View::kWords, panel, v, word, kWordsAhead);
        return halfOf(ofWeights(View::kWords, panel, v, word), step % 2);
      });
      for (size_t row = 0; row < rows.size(); ++row) {
        const Value codes = codesOf(rows[row], firstWord * 2 + step);
        for (int v = 0; v < vectors_; ++v)
          own[row * vectors_ + v] = dot(factors, weights[v], codes, own[row * vectors_ + v]);
      }
    }
    for (size_t i = 0; i < sums.size(); ++i)
      sums[i] = bytes_ == nullptr ? dot(Factors::Shorts, own[i], b_.integer(DType::I32, 0x10001), sums[i]) : own[i];
  }

  std::vector<Value> sumsOfGroup(const Size& panel, const Shape& rows, const Size& group, bool unpacked) const {
    const int64_t units = words_ / groups_ / kWordsOfUnit;
    std::vector<Value> sums;
    for (const Size& row : rows)
      sums.insert(sums.end(), vectors_, splat(ofRow(View::kCorrections, row, group), lanes_));
    const std::vector<Value> totals = ir::mapped(sums, [&](Value sum) { return b_.variable(sum); });
    const auto current = [&] { return ir::mapped(totals, [&](Value total) { return b_.read(total); }); };
    b_.loop(units, [&](const Size& unit) {
      sums = current();
      addUnit(sums, panel, rows, (group * units + unit) * kWordsOfUnit, unpacked);
      for (size_t i = 0; i < sums.size(); ++i) b_.assign(totals[i], sums[i]);
    });
    return current();
  }

  void tile(const Size& panel, const Size& firstRow, int count, bool unpacked, const Size& number) {
    const Size first = b_.name(firstRow, max(m_ - count + 1, 1));
    const Shape rows = ir::mapped(ir::axesBetween(0, count), [&](int i) { return first + i; });
    std::vector<Value> totals(static_cast<size_t>(count) * vectors_);
    for (Value& total : totals) total = b_.variable(splat(b_.real(0), lanes_));
    b_.loop(groups_, [&](const Size& group) {
      // The first tiles share the next panel's lines between them.
      for (int v = 0; v < vectors_ && unpacked; ++v) {
        const Size line = b_.name((number * groups_ + group) % words_, words_);
        prefetchWeights(View::kWords, panel + 1, v, line, 0);
      }
      const std::vector<Value> sums = sumsOfGroup(panel, rows, group, unpacked);
      for (int v = 0; v < vectors_; ++v) {
        const Value scales = ofWeights(View::kWeightScales, panel, v, group);
        for (int row = 0; row < count; ++row) {
          const Value total = totals[row * vectors_ + v];
          Value term = cast(sums[row * vectors_ + v], DType::F32) * scales;
          if (View{node_}.hasOffsets()) {
            const Value codes =
                cast(ofRow(View::kCorrections, rows[row], group), DType::F32) * b_.real(-1.0 / View::kMiddle);
            term = fma(codes, ofWeights(View::kOffsets, panel, v, group), term);
          }
          b_.assign(total, fma(term, ofRow(View::kScales, rows[row], group), b_.read(total)));
        }
      }
    });
    for (int i = 0; i < std::ssize(totals); ++i) storeScratch(b_, results() + i * lanes_, b_.read(totals[i]));
    finish(panel, first, count);
  }

  void finish(const Size& panel, const Size& firstRow, int count) {
    b_.loop(b_.name(min(ceilDiv(n_, lanes_) - panel * vectors_, vectors_)), [&](const Size& v) {
      withVector(b_, (panel * vectors_ + v) * lanes_, n_, lanes_,
                 [&](const Size& feature, const Size&, const Lanes& lanes) {
                   b_.loop(count, [&](const Size& row) {
                     const Value sum = loadScratch(b_, results() + (row * vectors_ + v) * lanes_, lanes_);
                     writeOutput(b_, kernel_, rowAt(firstRow + row, feature), lanes, sum);
                   });
                 });
    });
  }

  Builder& b_;
  const Kernel& kernel_;
  const Node& node_;
  const ByteExtension* const bytes_;
  const int lanes_;
  const int rows_;
  const int vectors_;
  const Size n_;
  const int64_t words_;  // Along K.
  const int64_t groups_;
  const Axes rowAxes_;
  const Size m_;
  Division division_;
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
