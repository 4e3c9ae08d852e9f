// Attention: softmax(Q K^T * scale + bias) V, for Q of [heads, queries, width] and K and V of [heads, keys, width].
//
//   for each head, and each panel of `vectors` vectors of queries, which tasks divide
//     pack the panel of Q, in pairs if Q and K are bfloat16
//     QK^T for all the keys that it sees, by the microkernel, into scratch memory that stays in the L2 cache
//     the softmax along the keys, with one lane for each query
//     PV by the microkernel, divided by the softmax's sum, and the epilogue
//
// A panel skips the keys before the first and after the last that any of its queries sees. For training, the kernel
// also stores each query's maximum and 1 / its sum.
//
// A few queries go to few_queries.cpp instead.
//
// Only one panel's scores exist at a time, as in Rabe and Staats, "Self-attention Does Not Need O(n^2) Memory" (2021).
#include "plugins/devices/cpu/attention/few_queries.h"
#include "plugins/devices/cpu/attention/head.h"

namespace sol::cpu {
namespace {

Grid inPanels(Builder& b, const Site& site, const Schedule& schedule) {
  const Kernel& kernel = site.kernel;
  using enum ir::AttentionView::Operand;
  Head head(b, site, schedule);
  // In scratch memory, after the packed queries.
  const Size scores = head.sizeOf(kQuery, 1) * head.width;
  const Size sums = scores + head.scoreFloats();
  const Size norms = sums + schedule.rows * head.width;

  const int lastAxis = kernel[head.node.operands[kQuery]].type.rank() - 1;
  const bool alongFeatures = head.writesAlongFeatures(0) && head.liesAlongFeatures(kValue);
  head.narrowsLastPanel = alongFeatures;
  head.prefetches = alongFeatures && head.liesAlongFeatures(kKey);
  const auto keys = ir::loop::addressOf(kernel, head.node.operands[kKey], Shape(lastAxis + 1), true);
  std::optional<Head::Copy> copy;
  if (keys && bytesOf(keys->array.dtype) < 4 && head.liesAlongFeatures(kKey))
    copy = {norms + head.width, head.wordsOf(kKey, kQuery)};
  const Size work = head.keys * (head.sizeOf(kKey, 1) + head.sizeOf(kValue, 1)) * schedule.vectors;
  const Size tasks = head.forEach(head.panels(), work, [&](const Size& part) {
    // Under a causal mask, the panels from the two ends take turns, so that each task gets as much work.
    const Size odd = part % 2;
    const Size panel = head.isMasked() ? b.name(part / 2 + odd * (head.panels() - part), head.panels()) : part;
    head.startPanel(panel, ir::AttentionView{head.node}.hasBounds() ? schedule.rows : 1);
    head.pack(kQuery, 0, copy ? copy->words : Words());
    if (copy) head.copyRows(kKey, *copy, head.skipped, b.name(min(head.visible + schedule.rows, head.keys)));
    head.multiplyQK(kKey, 0, scores, copy);
    head.forEachQuery([&](const Size& query, const Size& column, const Lanes& lanes) {
      const auto [peak, norm] = head.exponentiate(scores + column, query, lanes);
      storeScratch(b, norms + column, norm);
      if (head.node.op != Op::AttentionForward) return;
      writeResult(b, kernel, 1, head.at(query, 0), lanes, peak);
      writeResult(b, kernel, 2, head.at(query, 0), lanes, norm);
    });
    const auto write = [&](const Size& query, const Size& feature, const Size& column, const Lanes& lanes, Value sum) {
      head.write(head.at(query, feature), lanes, sum * loadScratch(b, norms + column, alongFeatures ? 1 : head.lanes));
    };
    if (alongFeatures) return head.multiplyPVAlongFeatures(kValue, scores, write);
    head.multiplyPV(kValue, scores, sums, write);
  });
  return {tasks, norms + head.width + (copy ? head.keys * head.rowFloats(kKey) : 0)};
}

// In self-attention, a few queries have as few keys, and a second algorithm would not repay its compile.
Grid lowerAttention(Builder& b, const Site& site, const Schedule& schedule) {
  const Shape& scores = site.kernel[site.node().operands[ir::AttentionView::kBias]].type.shape;
  const Size& queries = *(scores.end() - 2);
  const auto many = [&] { return inPanels(b, site, schedule); };
  if (queries == scores.back() || !suitsFewQueries(site)) return many();
  return eitherOf(b, queries, kFewQueries, [&] { return lowerFewQueries(b, site); }, many);
}

// Narrower panels are a little slower, but may give work to threads that would have none.
Schedule heuristic(const Site& site) {
  Schedule schedule = Head::heuristic(site);
  const Shape& shape = site.kernel[site.node().operands[ir::AttentionView::kQuery]].type.shape;
  const Size& queries = *(shape.end() - 2);
  if (!queries.isConstant()) return schedule;
  const int64_t heads = smallest(product(std::span(shape).first(shape.size() - 2)));
  if (heads >= 2 * site.machine.threads) return schedule;
  const auto time = [&](std::pair<int, int> tile) {
    const Size panels = ceilDiv(queries, tile.second * site.machine.isa.lanes) * heads;
    return ceilDiv(panels, site.machine.threads).constant() * (2 * tile.second + 1);
  };
  std::tie(schedule.rows, schedule.vectors) = std::ranges::min(channelsFirstTiles(site.machine.isa), {}, time);
  return schedule;
}

bool matches(const Site& site) { return site.node().op == Op::Attention || site.node().op == Op::AttentionForward; }

}  // namespace

extern constexpr KernelKind kAttention{matches, lowerAttention, kBlockingKnobs, heuristic, Head::candidates};

}  // namespace sol::cpu
