// The gradients of attention's Q, K and V. As in Dao and others, "FlashAttention" (2022), the softmax's weights P are
// worked out again, from the statistics of the forward pass, so nothing of the size of the scores is ever saved.
//
//   for each head, which tasks divide
//     copy K and V, in pairs if they and their factors are bfloat16
//     for each panel of queries
//       P from QK^T, dP = dO V^T, and dS = P * (dP - delta), in the L2 cache
//       dQ = dS K for this panel
//       dK += dS^T Q and dV += P^T dO, in scratch memory, and so in the order of the panels
#include <utility>

#include "ir/loop/series.h"
#include "plugins/devices/cpu/attention/head.h"

namespace sol::cpu {
namespace {

using enum ir::AttentionView::Operand;

class AttentionGradient {
 public:
  explicit AttentionGradient(Head& head)
      : b_(head.b),
        head_(head),
        lanes_(head.lanes),
        totalLines_(ceilDiv(head.keys, lanes_) * lanes_ + head.schedule.rows) {}

  Size scratchFloats() const { return end_; }

  void emit() {
    b_.loop(ofKeys_, end_, lanes_, [&](const Size& i) { storeScratch(b_, i, zero()); });
    const std::optional<Head::Copy> keys = copied(kKey, kQuery, keys_);
    const std::optional<Head::Copy> values = copied(kValue, kOutputGradient, values_);
    b_.loop(head_.panels(), [&](const Size& panel) {
      head_.startPanel(panel, head_.schedule.rows);  // accumulate() takes whole tiles of keys.
      multiplyQK(kQuery, queries_, kKey, keys, weights_);
      multiplyQK(kOutputGradient, outputGradients_, kValue, values, ofScores_);
      head_.forEachQuery(
          [&](const Size& query, const Size& column, const Lanes& lanes) { softmax(query, column, lanes); });
      const auto write = [&](const Size& query, const Size& feature, const Size&, const Lanes& lanes, Value sum) {
        writeResult(b_, head_.kernel, kQuery, head_.at(query, feature), lanes, sum);
      };
      if (head_.writesAlongFeatures(kQuery) && head_.liesAlongFeatures(kKey)) {
        head_.multiplyPVAlongFeatures(kKey, ofScores_, write);
      } else {
        head_.multiplyPV(kKey, ofScores_, accumulators_, write);
      }
      accumulate(kQuery, ofScores_, queries_, ofKeys_);
      accumulate(kOutputGradient, weights_, outputGradients_, ofValues_);
    });
    writeTotals(kKey, ofKeys_);
    writeTotals(kValue, ofValues_);
  }

 private:
  Value zero() const { return splat(b_.real(0), lanes_); }
  Size take(const Size& floats) { return std::exchange(end_, end_ + floats); }
  Size featuresOf(Head::Operand operand) const { return head_.sizeOf(operand, 1); }
  Size totalFloats(Head::Operand operand) const {
    return totalLines_ * ceilDiv(featuresOf(operand), head_.width) * head_.width;
  }

  // Rows that lie far apart would come from the last cache again for each panel.
  std::optional<Head::Copy> copied(Head::Operand operand, Head::Operand factor, const Size& offset) const {
    if (!head_.liesAlongFeatures(operand)) return std::nullopt;
    Head::Copy copy{offset, head_.wordsOf(operand, factor)};
    head_.copyRows(operand, copy, 0, head_.keys);
    return copy;
  }

  void multiplyQK(Head::Operand packed, const Size& panel, Head::Operand rows, const std::optional<Head::Copy>& copy,
                  const Size& to) const {
    head_.pack(packed, panel, copy ? copy->words : Words());
    head_.multiplyQK(rows, panel, to, copy);
  }

  // The softmax and its backward pass. Leaves P times the dropout factors in weights_, and dS * scale in ofScores_.
  void softmax(const Size& query, const Size& column, const Lanes& lanes) const {
    const Value peak = head_.read(kPeak, query, 0, lanes);
    const Value norm = head_.read(kNorm, query, 0, lanes);
    const Value delta = head_.read(kDelta, query, 0, lanes);
    const Value scale = head_.scale();
    head_.forEachKey([&](const Size& key) {
      const Size slot = key * head_.width + column;
      const Value score = head_.score(loadScratch(b_, weights_ + slot, lanes_), query, key, lanes);
      const Value weight = ir::loop::flushedExpOfNegative(score - peak) * norm;
      const Value factor = head_.read(kFactors, query, key, lanes);
      storeScratch(b_, weights_ + slot, weight * factor);
      storeScratch(b_, ofScores_ + slot, (loadScratch(b_, ofScores_ + slot, lanes_) * factor - delta) * weight * scale);
    });
  }

  std::vector<Value> turned(const std::function<Size(int line)>& offsetOf) const {
    std::vector<Value> square(lanes_);
    for (int i = 0; i < lanes_; ++i) square[i] = loadScratch(b_, offsetOf(i), lanes_);
    return transposed(square);
  }

  // Fills turned_ with a line for each of `count` queries, which has a block of the operand's features. It takes them
  // from the operand's packed `panel`, unless it can read them as they lie.
  void turn(Head::Operand operand, const Size& panel, const Size& block, const Size& count) const {
    const Size features = featuresOf(operand);
    const int width = head_.width;
    b_.loop(0, width, lanes_, [&](const Size& feature) {
      if (features % lanes_ == 0 && head_.liesAlongFeatures(operand)) {
        const Size first = b_.name(min(block + feature, features - lanes_));
        return b_.loop(count, [&](const Size& query) {
          storeScratch(b_, turned_ + query * width + feature, head_.readWords(operand, head_.first + query, first, {}));
        });
      }
      b_.loop(0, count, lanes_, [&](const Size& query) {
        const std::vector<Value> square =
            turned([&](int i) { return panel + min(block + feature + i, features - 1) * width + query; });
        for (int i = 0; i < lanes_; ++i) storeScratch(b_, turned_ + (query + i) * width + feature, square[i]);
      });
    });
  }

  // totals[key][feature] += scalars[key][query] * operand[query][feature]. The totals lie in blocks as wide as a panel.
  void accumulate(Head::Operand operand, const Size& scalars, const Size& panel, const Size& totals) const {
    const Schedule& schedule = head_.schedule;
    const int width = head_.width;
    const Size count = b_.name(min(head_.queries - head_.first, width));
    b_.loop(0, featuresOf(operand), width, [&](const Size& block) {
      turn(operand, panel, block, count);
      b_.loop(head_.skipped, head_.visible, schedule.rows, [&](const Size& key) {
        const Shape rows = tileRows(b_, key, schedule.rows, head_.keys);
        const auto scalar = [&](int row, const Size& step, const Shape&) {
          return loadScratch(b_, scalars + rows[row] * width + step, 1);
        };
        const Size result = totals + block * totalLines_ + key * width;
        Microkernel tile{schedule.rows, schedule.vectors, lanes_, count, {}, turned_, result, width, scalar};
        tile.resume = b_.integer(DType::Bool, 1);
        tile.emit(b_);
      });
    });
  }

  void writeTotals(Head::Operand operand, const Size& totals) const {
    const Size features = featuresOf(operand);
    if (head_.writesAlongFeatures(operand)) {
      return b_.loop(head_.keys, [&](const Size& key) {
        forEachVector(
            b_, 0, features, features, lanes_, [&](const Size& feature, const Size& first, const Lanes& lanes) {
              const Size block = b_.name(first / head_.width * head_.width);
              writeResult(b_, head_.kernel, operand, head_.at(key, feature), lanes,
                          loadScratch(b_, totals + block * totalLines_ + key * head_.width + first - block, lanes_));
            });
      });
    }
    b_.loop(0, features, lanes_, [&](const Size& feature) {
      const Size block = b_.name(feature / head_.width * head_.width);
      b_.loop(0, head_.keys, lanes_, [&](const Size& start) {
        const std::vector<Value> square =
            turned([&](int i) { return totals + block * totalLines_ + (start + i) * head_.width + feature - block; });
        for (int i = 0; i < lanes_; ++i) storeScratch(b_, turned_ + i * lanes_, square[i]);
        withVector(b_, start, head_.keys, lanes_, [&](const Size& key, const Size&, const Lanes& lanes) {
          b_.loop(b_.name(min(features - feature, lanes_)), [&](const Size& i) {
            writeResult(b_, head_.kernel, operand, head_.at(key, feature + i), lanes,
                        loadScratch(b_, turned_ + i * lanes_, lanes_));
          });
        });
      });
    });
  }

  Builder& b_;
  Head& head_;
  const int lanes_;
  const Size totalLines_;

  // Offsets in scratch memory.
  Size end_;
  const Size queries_ = take(featuresOf(kKey) * head_.width);
  const Size outputGradients_ = take(featuresOf(kValue) * head_.width);
  const Size keys_ = take(head_.keys * head_.rowFloats(kKey));
  const Size values_ = take(head_.keys * head_.rowFloats(kValue));
  const Size weights_ = take(head_.scoreFloats());
  const Size ofScores_ = take(head_.scoreFloats());
  const Size accumulators_ = take(head_.schedule.rows * head_.width);
  const Size turned_ = take(head_.width * head_.width);
  const Size ofKeys_ = take(totalFloats(kKey));
  const Size ofValues_ = take(totalFloats(kValue));
};

Grid lowerAttentionGradient(Builder& b, const Site& site, const Schedule& schedule) {
  Head head(b, site, schedule);
  AttentionGradient gradient(head);
  const Size work = head.panels() * head.keys * head.sizeOf(kKey, 1) * 5 * schedule.vectors;
  const Size tasks = head.forEach(1, work, [&](const Size&) { gradient.emit(); });
  return {tasks, gradient.scratchFloats()};
}

}  // namespace

extern constexpr KernelKind kAttentionGradient{[](const Site& site) { return site.node().op == Op::AttentionBackward; },
                                               lowerAttentionGradient, kBlockingKnobs, Head::heuristic,
                                               Head::candidates};

}  // namespace sol::cpu
