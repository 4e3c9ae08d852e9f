// Hands launches to a stream: one by one, or as a CUDA graph once the same sequence of kernels has repeated.
#pragma once

#include <map>

#include "plugins/devices/cuda/runtime/api.h"

namespace sol::cuda {

struct Launch {
  // The result points into this launch and into `parameters`.
  CUDA_KERNEL_NODE_PARAMS describe(std::vector<void*>& parameters);

  std::shared_ptr<Pipeline> pipeline;
  std::vector<void*> buffers;
  std::vector<uint32_t> numbers;
};

// The context must be current, for the destructor too.
class Graphs {
 public:
  explicit Graphs(const Api& api) : api_(api) {}

  void run(std::vector<Launch> launches, CUstream stream);

 private:
  struct Graph {
    std::shared_ptr<CUgraph_st> definition;  // Its nodes name those of the executable.
    std::shared_ptr<CUgraphExec_st> executable;
    std::vector<CUgraphNode> nodes;
    std::vector<Launch> last;
    int sightings = 0;
  };

  Graph* graphFor(const std::vector<Launch>& launches, CUstream stream);
  void build(Graph& graph, std::vector<Launch>& launches) const;
  void update(Graph& graph, std::vector<Launch>& launches) const;

  const Api& api_;
  std::map<std::vector<uint64_t>, Graph> graphs_;
};

}  // namespace sol::cuda
