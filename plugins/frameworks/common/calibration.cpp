#include "plugins/frameworks/common/calibration.h"

#include <map>

#include "ir/core/value.h"

namespace sol::frontend {

ir::Graph withCalibration(const ir::Graph& graph, const nlohmann::json& model) {
  if (!model.contains("calibration")) return graph;
  std::map<ir::NodeId, std::pair<size_t, bool>> tables;
  for (const nlohmann::json& entry : model.at("calibration")) {
    const size_t weights = entry.at("weights");
    const size_t statistics = entry.at("statistics");
    if (std::max(weights, statistics) >= graph.inputs().size()) fail(SOL_INVALID, "its calibration names no input");
    tables[graph.inputs()[weights].node] = {statistics, entry.at("keeps_bits")};
  }
  return rewriteInformed(graph, [&](ir::Graph& out, ir::Node node, ir::NodeId id) {
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const auto found = tables.find(graph[id].operands[i]);
      if (found == tables.end()) continue;
      const auto [statistics, keepsBits] = found->second;
      const std::vector<ir::Value> operands{{&out, node.operands[i]}, {&out, out.inputs()[statistics].node}};
      node.operands[i] = make(ir::Op::Calibrated, operands, {keepsBits ? 1 : 0}).id;
    }
    return out.add(std::move(node));
  });
}

}  // namespace sol::frontend
