// Compiles graphs with a device plugin and runs them with its runtime, with no daemon between.
#pragma once

#include <filesystem>

#include "conformance/random_graph.h"
#include "ir/passes/passes.h"
#include "sdk/schemas/device.capnp.h"
#include "sdk/wire.h"
#include "support/host/execution.h"

namespace sol::conformance {

struct Setup {
  std::filesystem::path plugin;  // The compiler half. The runtime half lies beside it.
  unsigned index = 0;
  std::string target;  // One that the plugin names, to compile for in place of the device.
  std::string compilerOptions;
  // Gives each tensor an allocation of exactly its size, for a memory checker. Otherwise it lies between guard bytes,
  // which read as NaN and are checked for writes after the run.
  bool exact = false;
  std::string preferred;                      // Schedules are drawn from those that have this text, if any do.
  const SolRuntimePlugin* runtime = nullptr;  // In place of the plugin's own, for a target that runs elsewhere.
};

// A graph's plan, with its kernels compiled.
struct Built {
  ir::Plan plan;
  std::string code;
  std::vector<std::string> schedules;  // One for each kernel.
  std::vector<std::string> sources;    // One for each kernel.
};

class Harness {
 public:
  explicit Harness(Setup setup);

  wire::Device::Reader device() const { return device_; }

  // With a `draw` other than 0, each kernel gets one of the schedules that the tuner would try at these sizes.
  Built build(const ir::Graph& graph, ir::LoweringOptions options, unsigned determinism, unsigned draw = 0,
              const std::vector<int64_t>& sizes = {}) const;
  LoadedKernels load(const Built& built) const;
  ir::Outputs run(const Built& built, const LoadedKernels& kernels, std::span<const ir::Tensor> inputs,
                  const std::vector<int64_t>& symbols) const;

 private:
  void writeTarget(wire::Target::Builder out, unsigned determinism) const;
  std::string drawSchedule(const ir::Kernel& kernel, const std::vector<int64_t>& sizes, unsigned determinism,
                           unsigned draw) const;

  Setup setup_;
  const SolCompilerPlugin* compiler_;
  Decoded<wire::Description> description_;
  const SolRuntimePlugin* runtime_;
  std::optional<Decoded<wire::Description>> survey_;
  wire::Device::Reader device_;
};

}  // namespace sol::conformance
