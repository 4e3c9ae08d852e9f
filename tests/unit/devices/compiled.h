// Graphs through the real CPU plugin and executor, without a daemon.
#pragma once

#include "client/execution/executable.h"
#include "conformance/random_graph.h"
#include "ir/passes/passes.h"
#include "sdk/schemas/device.capnp.h"

namespace sol::ir {

// Those with dot products of bytes differ from their bases only in integer contractions.
std::vector<std::string> hostArchitectures(bool withByteExtensions = false);

struct Build {
  std::string architecture;
  unsigned threads = 2;
  std::string schedule;  // For every kernel that has knobs.
  LoweringOptions options;
  unsigned determinism = 0;
  bool pairs = false;  // Of bfloat16, as the host multiplies them if the architecture is its own, and else emulated.
};

bool hostHasPairs();
// Each kernel's generated code.
std::vector<std::string> sourcesOf(const Graph& graph, const Build& build);
// The candidates of the heuristic schedule, for the last kernel.
std::vector<std::string> candidatesOf(const Graph& graph, const Build& build, wire::SchedulesRequest::Reach reach);
// For the last kernel, which must have no symbols.
int64_t tasksOf(const Graph& graph, const Build& build);

// For each task of the last kernel, the positions that it writes in that kernel's one output, which must be of float32.
std::vector<std::vector<int64_t>> writesOfTasks(const Graph& graph, const Build& build,
                                                const std::vector<int64_t>& sizes);

// An Executable message.
std::string compileForCpu(const Graph& graph, const Build& build);

// Each tensor touches a forbidden page, at its end or at its start, so that a stray access crashes.
Outputs runCompiled(const client::Executable& executable, const Graph& graph, std::span<const Tensor> inputs,
                    bool fenceAtEnd = true);

// The forward pass, and then the backward stages from `first` on. The inputs are those of `derivative.graph`, and so
// are the outputs, of which the skipped stages' are empty. What those stages would have handed on is NaN.
Outputs runStages(const client::Executable& executable, const Derivative& derivative, std::span<const Tensor> inputs,
                  int first, bool fenceAtEnd);

}  // namespace sol::ir
