#include "plugins/devices/cpu/head.h"

namespace sol::cpu {

Grid lowerAttention(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine, const Schedule& schedule) {
  using enum Head::Operand;
  Head head(b, kernel, kernel[anchor], machine.isa.lanes, schedule);
  // In scratch memory, after the packed queries.
  const Size scores = head.sizeOf(kQuery, 1) * head.width;
  const Size sums = scores + head.scoreFloats();
  const Size norms = sums + schedule.rows * head.width;

  const int lastAxis = kernel[anchor].type.rank() - 1;
  const bool alongFeatures = kernel.outputs().front().order.back() == lastAxis && head.liesAlongFeatures(kValue);
  head.narrowsLastPanel = alongFeatures;
  const auto keys = ir::loop::addressOf(kernel, kernel[anchor].operands[kKey], Shape(lastAxis + 1));
  std::optional<Size> widened;
  if (keys && isHalf(keys->array.dtype) && head.liesAlongFeatures(kKey)) widened = norms + head.width;
  const Size work = head.keys * (head.sizeOf(kKey, 1) + head.sizeOf(kValue, 1)) * schedule.vectors;
  const Size tasks = head.forEach(machine, head.panels(), work, [&](const Size& panel) {
    head.startPanel(panel, 1);
    head.pack(kQuery, 0);
    if (widened) head.widen(kKey, *widened);
    head.score(kKey, 0, scores, widened);
    head.forEachQuery([&](const Size& query, const Size& column, const Lanes& lanes) {
      const bool withFactors = kernel[anchor].operands.size() > kFactors;
      storeScratch(b, norms + column, head.exponentiate(scores + column, query, lanes, withFactors));
    });
    if (alongFeatures) return head.mixAlongFeatures(kValue, scores, norms);
    head.mix(kValue, scores, sums,
             [&](const Size& query, const Size& feature, const Size& column, const Lanes& lanes, Value sum) {
               writeOutput(b, kernel, head.at(query, feature), lanes, sum * loadScratch(b, norms + column, head.lanes));
             });
  });
  return {tasks, norms + head.width + (widened ? head.keys * head.rowFloats(kKey) : 0)};
}

}  // namespace sol::cpu
