#include <algorithm>
#include "ir/passes/passes.h"
#include "ir/verifier.h"

namespace sol::ir {
namespace {

Graph optimize(Graph graph, const DeviceTraits& device) {
  graph = decompose(graph, device.composites);
  graph = foldConstants(graph);
  graph = simplify(graph);
  return removeDeadCode(graph);
}

}  // namespace

Plan lower(const Graph& network, const DeviceTraits& device) {
  verifyNetwork(network);
  const Graph graph = flattenBranches(network);
  Plan plan;
  if (std::ranges::any_of(graph.outputs(), &Port::differentiable)) {
    Stages stages = splitStages(differentiate(graph), device);
    for (Graph& stage : stages.graphs) stage = optimize(stage, device);
    plan = extractKernels(graph, stages, device);
  } else {
    plan = extractKernels(optimize(graph, device), device);
  }
  planMemory(plan);
  return plan;
}

}  // namespace sol::ir
