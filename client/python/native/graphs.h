// A stage with library calls may be captured once, and then replayed as one CUDA graph.
#pragma once

#include "client/execution/executable.h"
#include "client/python/native/library_calls.h"

namespace sol::python {

// Whether the host would keep the device waiting, by a rough model of both.
bool graphPays(const FlatPlan& plan, const SolStage& stage, const StageCalls& calls, const PlanSizes& sizes);

// All that a captured run depends on: its sizes, its stream, and every address.
nanobind::bytes graphKey(const PlanSizes& sizes, std::span<const SolView> inputs, std::span<const SolView> outputs,
                         const client::Executable::RunOptions& options);

}  // namespace sol::python
