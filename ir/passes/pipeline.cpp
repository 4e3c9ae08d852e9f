#include "ir/passes/passes.h"
#include "ir/verifier.h"

namespace sol::ir {

Plan lower(const Graph& network, const DeviceTraits& device) {
  verifyNetwork(network);
  Graph graph = flattenBranches(network);
  graph = decompose(graph, device.composites);
  graph = foldConstants(graph);
  graph = simplify(graph);
  graph = removeDeadCode(graph);
  Plan plan = extractKernels(graph, device);
  planMemory(plan);
  return plan;
}

}  // namespace sol::ir
