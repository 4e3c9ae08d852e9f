// The gradients of attention's Q, K and V. As in Dao and others, "FlashAttention" (2022), the softmax's weights P are
// worked out again, so nothing of the size of the scores is ever saved.
//
//   for each head, which tasks divide
//     for each panel of queries
//       P from QK^T, dP = dO V^T, and dS = P * (dP - the sum over the keys of P * dP), in the L2 cache
//       dQ = dS K for this panel
//       dK += dS^T Q and dV += P^T dO, in scratch memory, and so in the order of the panels
#include <utility>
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
        features_(head.sizeOf(kQuery, 1)),
        longest_(max(head.queries, head.keys)),
        totalLines_(ceilDiv(longest_, lanes_) * lanes_ + head.schedule.rows),
        totalFloats_(totalLines_ * ceilDiv(features_, head.width) * head.width) {}

  Size scratchFloats() const { return end_; }

  void emit() {
    b_.loop(ofKeys_, ofValues_ + totalFloats_, lanes_, [&](const Size& i) { storeScratch(b_, i, zero()); });
    b_.loop(head_.panels(), [&](const Size& panel) {
      head_.startPanel(panel, head_.schedule.rows);  // accumulate() takes whole tiles of keys.
      head_.pack(kQuery, queries_);
      head_.pack(kOutputGradient, outputGradients_);
      head_.multiplyQK(kKey, queries_, weights_);
      head_.multiplyQK(kValue, outputGradients_, ofScores_);
      head_.forEachQuery(
          [&](const Size& query, const Size& column, const Lanes& lanes) { softmax(query, column, lanes); });
      head_.multiplyPV(kKey, ofScores_, accumulators_,
                       [&](const Size& query, const Size& feature, const Size&, const Lanes& lanes, Value sum) {
                         write(kQuery, query, feature, lanes, sum);
                       });
      accumulate(ofScores_, queries_, ofKeys_);
      accumulate(weights_, outputGradients_, ofValues_);
    });
    writeTotals(kKey, ofKeys_);
    writeTotals(kValue, ofValues_);
    b_.loop(head_.queries, longest_, 1, [&](const Size& query) {
      b_.loop(features_, [&](const Size& feature) { write(kQuery, query, feature, {}, b_.real(0)); });
    });
  }

 private:
  Value zero() const { return splat(b_.real(0), lanes_); }
  Size take(const Size& floats) { return std::exchange(end_, end_ + floats); }

  void write(int part, const Size& row, const Size& feature, const Lanes& lanes, Value value) const {
    Shape at = head_.at(row, feature);
    at.insert(at.begin(), part);
    writeOutput(b_, head_.kernel, at, lanes, value);
  }

  // The softmax and its backward pass. Leaves P times the dropout factors in weights_, and dS * scale in ofScores_.
  void softmax(const Size& query, const Size& column, const Lanes& lanes) const {
    const Value norm = head_.exponentiate(weights_ + column, query, lanes, false);
    const Value mean = b_.variable(zero());
    b_.loop(head_.visible, [&](const Size& key) {
      const Size slot = key * head_.width + column;
      const Value weight = loadScratch(b_, weights_ + slot, lanes_) * norm;
      const Value kept = weight * head_.read(kFactors, query, key, lanes);
      const Value share = kept * loadScratch(b_, ofScores_ + slot, lanes_);
      storeScratch(b_, plain_ + key * lanes_, weight);
      storeScratch(b_, weights_ + slot, kept);
      storeScratch(b_, ofScores_ + slot, share);
      b_.assign(mean, b_.read(mean) + share);
    });
    const Value total = b_.read(mean);
    const Value scale = head_.scale();
    b_.loop(head_.visible, [&](const Size& key) {
      const Size slot = ofScores_ + key * head_.width + column;
      storeScratch(b_, slot,
                   (loadScratch(b_, slot, lanes_) - loadScratch(b_, plain_ + key * lanes_, lanes_) * total) * scale);
    });
  }

  std::vector<Value> turned(const std::function<Size(int line)>& offsetOf) const {
    std::vector<Value> square(lanes_);
    for (int i = 0; i < lanes_; ++i) square[i] = loadScratch(b_, offsetOf(i), lanes_);
    return transposed(square);
  }

  // totals[key][feature] += scalars[key][query] * panel[feature][query]. The totals lie in blocks as wide as a panel.
  void accumulate(const Size& scalars, const Size& panel, const Size& totals) const {
    const Schedule& schedule = head_.schedule;
    const int width = head_.width;
    const Size count = b_.name(min(head_.queries - head_.first, width));
    b_.loop(0, features_, width, [&](const Size& block) {
      b_.loop(0, width, lanes_, [&](const Size& feature) {
        b_.loop(0, count, lanes_, [&](const Size& query) {
          const std::vector<Value> square =
              turned([&](int i) { return panel + min(block + feature + i, features_ - 1) * width + query; });
          for (int i = 0; i < lanes_; ++i) storeScratch(b_, turned_ + (query + i) * width + feature, square[i]);
        });
      });
      b_.loop(0, head_.visible, schedule.rows, [&](const Size& key) {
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

  void writeTotals(int part, const Size& totals) const {
    b_.loop(0, features_, lanes_, [&](const Size& feature) {
      const Size block = b_.name(feature / head_.width * head_.width);
      b_.loop(0, longest_, lanes_, [&](const Size& start) {
        const std::vector<Value> square =
            turned([&](int i) { return totals + block * totalLines_ + (start + i) * head_.width + feature - block; });
        for (int i = 0; i < lanes_; ++i) storeScratch(b_, turned_ + i * lanes_, square[i]);
        withVector(b_, start, longest_, lanes_, [&](const Size& key, const Size&, const Lanes& lanes) {
          const Value real = b_.less(key, head_.keys);
          b_.loop(b_.name(min(features_ - feature, lanes_)), [&](const Size& i) {
            write(part, key, feature + i, lanes, select(real, loadScratch(b_, turned_ + i * lanes_, lanes_), zero()));
          });
        });
      });
    });
  }

  Builder& b_;
  Head& head_;
  const int lanes_;
  const Size features_;
  const Size longest_;
  const Size totalLines_;
  const Size totalFloats_;

  // Offsets in scratch memory.
  Size end_;
  const Size queries_ = take(features_ * head_.width);
  const Size outputGradients_ = take(features_ * head_.width);
  const Size weights_ = take(head_.scoreFloats());
  const Size ofScores_ = take(head_.scoreFloats());
  const Size plain_ = take(head_.keys * lanes_);  // One vector's weights, without their dropout factors.
  const Size accumulators_ = take(head_.schedule.rows * head_.width);
  const Size turned_ = take(head_.width * head_.width);
  const Size ofKeys_ = take(totalFloats_);
  const Size ofValues_ = take(totalFloats_);
};

Grid lowerAttentionGradient(Builder& b, const Site& site, const Schedule& schedule) {
  Head head(b, site, schedule);
  AttentionGradient gradient(head);
  const Size work = head.panels() * head.keys * head.sizeOf(kKey, 1) * 5 * schedule.vectors;
  const Size tasks = head.forEach(site.machine, 1, work, [&](const Size&) { gradient.emit(); });
  return {tasks, gradient.scratchFloats()};
}

}  // namespace

extern constexpr KernelKind kAttentionGradient{[](const Site& site) { return site.node().op == Op::AttentionGradient; },
                                               lowerAttentionGradient, kBlockingKnobs, Head::heuristic,
                                               Head::candidates};

}  // namespace sol::cpu
