#include "plugins/devices/cuda/runtime/graphs.h"

#include <bit>
#include <utility>

namespace sol::cuda {
namespace {

constexpr size_t kLeastLaunches = 4;
constexpr int kSightingsBeforeGraph = 2;
constexpr size_t kMostGraphs = 256;

}  // namespace

CUDA_KERNEL_NODE_PARAMS Launch::describe(std::vector<void*>& parameters) {
  parameters.clear();
  for (void*& buffer : buffers) parameters.push_back(static_cast<void*>(&buffer));
  for (uint32_t& number : numbers) parameters.push_back(&number);
  const auto [width, height] = gpu::gridOf(numbers[0]);
  return {pipeline->function, width, height, 1, pipeline->threads, 1, 1, pipeline->sharedBytes, parameters.data()};
}

// An executable graph runs once at a time, so each stream has its own.
Graphs::Graph* Graphs::graphFor(const std::vector<Launch>& launches, CUstream stream) {
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  if (launches.size() < kLeastLaunches || api_.cuStreamIsCapturing(stream, &capture) != CUDA_SUCCESS ||
      capture != CU_STREAM_CAPTURE_STATUS_NONE)
    return nullptr;
  std::vector sequence{std::bit_cast<uint64_t>(stream)};
  for (const Launch& launch : launches) sequence.push_back(std::bit_cast<uint64_t>(launch.pipeline->function));
  if (graphs_.size() == kMostGraphs && !graphs_.contains(sequence)) graphs_.clear();
  Graph& graph = graphs_[sequence];
  if (graph.sightings == kSightingsBeforeGraph) return &graph;
  ++graph.sightings;
  return nullptr;
}

void Graphs::build(Graph& graph, std::vector<Launch>& launches) const {
  CUgraph definition = nullptr;
  api_.check(api_.cuGraphCreate(&definition, 0), "make a graph");
  graph.definition.reset(definition, api_.cuGraphDestroy);
  graph.nodes.assign(launches.size(), nullptr);
  std::vector<void*> parameters;
  for (size_t i = 0; i < launches.size(); ++i) {
    const CUDA_KERNEL_NODE_PARAMS node = launches[i].describe(parameters);
    api_.check(api_.cuGraphAddKernelNode(&graph.nodes[i], definition, i == 0 ? nullptr : &graph.nodes[i - 1],
                                         i == 0 ? 0 : 1, &node),
               "make a graph");
  }
  CUgraphExec executable = nullptr;
  api_.check(api_.cuGraphInstantiateWithFlags(&executable, definition, 0), "make a graph");
  graph.executable.reset(executable, api_.cuGraphExecDestroy);
}

// Launches that are under way keep the parameters that they had. Changing a node costs less than launching a kernel.
void Graphs::update(Graph& graph, std::vector<Launch>& launches) const {
  const std::vector<Launch> last = std::exchange(graph.last, {});
  std::vector<void*> parameters;
  for (size_t i = 0; i < launches.size(); ++i) {
    if (!last.empty() && launches[i].buffers == last[i].buffers && launches[i].numbers == last[i].numbers) continue;
    const CUDA_KERNEL_NODE_PARAMS node = launches[i].describe(parameters);
    api_.check(api_.cuGraphExecKernelNodeSetParams(graph.executable.get(), graph.nodes[i], &node), "update a graph");
  }
}

void Graphs::run(std::vector<Launch> launches, CUstream stream) {
  if (Graph* graph = graphFor(launches, stream)) {
    if (graph->executable) {
      update(*graph, launches);
    } else {
      build(*graph, launches);
    }
    api_.check(api_.cuGraphLaunch(graph->executable.get(), stream), "run kernels");
    graph->last = std::move(launches);
    return;
  }
  std::vector<void*> parameters;
  for (Launch& launch : launches) {
    const CUDA_KERNEL_NODE_PARAMS node = launch.describe(parameters);
    api_.check(api_.cuLaunchKernel(node.func, node.gridDimX, node.gridDimY, 1, node.blockDimX, 1, 1,
                                   node.sharedMemBytes, stream, node.kernelParams, nullptr),
               "run a kernel");
  }
}

}  // namespace sol::cuda
