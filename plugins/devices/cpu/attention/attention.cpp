// Attention: softmax(Q K^T * scale + bias) V, for Q of [heads, queries, width] and K and V of [heads, keys, width].
//
//   for each head, and each panel of `vectors` vectors of queries, which tasks divide
//     pack the panel of Q
//     QK^T for all the keys that it sees, by the microkernel, into scratch memory that stays in the L2 cache
//     the softmax along the keys, with one lane for each query
//     PV by the microkernel, divided by the softmax's sum, and the epilogue
//
// Only one panel's scores exist at a time, as in Rabe and Staats, "Self-attention Does Not Need O(n^2) Memory" (2021).
#include "plugins/devices/cpu/attention/head.h"

namespace sol::cpu {
namespace {

Grid lowerAttention(Builder& b, const Site& site, const Schedule& schedule) {
  const Kernel& kernel = site.kernel;
  using enum ir::AttentionView::Operand;
  Head head(b, site, schedule);
  // In scratch memory, after the packed queries.
  const Size scores = head.sizeOf(kQuery, 1) * head.width;
  const Size sums = scores + head.scoreFloats();
  const Size norms = sums + schedule.rows * head.width;

  const int lastAxis = head.node.type.rank() - 1;
  const bool alongFeatures = kernel.outputs().front().order.back() == lastAxis && head.liesAlongFeatures(kValue);
  head.narrowsLastPanel = alongFeatures;
  const auto keys = ir::loop::addressOf(kernel, head.node.operands[kKey], Shape(lastAxis + 1));
  std::optional<Size> widened;
  if (keys && isHalf(keys->array.dtype) && head.liesAlongFeatures(kKey)) widened = norms + head.width;
  const Size work = head.keys * (head.sizeOf(kKey, 1) + head.sizeOf(kValue, 1)) * schedule.vectors;
  const Size tasks = head.forEach(site.machine, head.panels(), work, [&](const Size& panel) {
    head.startPanel(panel, 1);
    head.pack(kQuery, 0);
    if (widened) head.widen(kKey, *widened);
    head.multiplyQK(kKey, 0, scores, widened);
    head.forEachQuery([&](const Size& query, const Size& column, const Lanes& lanes) {
      const bool withFactors = ir::AttentionView{head.node}.hasFactors();
      storeScratch(b, norms + column, head.exponentiate(scores + column, query, lanes, withFactors));
    });
    if (alongFeatures) return head.multiplyPVAlongFeatures(kValue, scores, norms);
    const auto write = [&](const Size& query, const Size& feature, const Size& column, const Lanes& lanes, Value sum) {
      writeOutput(b, kernel, head.at(query, feature), lanes, sum * loadScratch(b, norms + column, head.lanes));
    };
    head.multiplyPV(kValue, scores, sums, write);
  });
  return {tasks, norms + head.width + (widened ? head.keys * head.rowFloats(kKey) : 0)};
}

}  // namespace

extern constexpr KernelKind kAttention{[](const Site& site) { return site.node().op == Op::Attention; }, lowerAttention,
                                       kBlockingKnobs, Head::heuristic, Head::candidates};

}  // namespace sol::cpu
