// Compiles graphs with a device plugin and runs them with its runtime, with no daemon between.
#pragma once

#include <filesystem>
#include <map>

#include "ir/passes/passes.h"
#include "sdk/conformance/random_graph.h"
#include "sdk/runtime.h"
#include "sdk/schemas/device.capnp.h"
#include "sdk/wire.h"

namespace sol::conformance {

// The compiler half of a plugin that is installed, or at this path.
std::filesystem::path pluginNamed(const std::string& name);

struct Setup {
  std::filesystem::path plugin;  // The compiler half. The runtime half lies beside it.
  unsigned index = 0;
  std::string target;  // One that the plugin names, to compile for in place of the device.
  std::string compilerOptions;
  // Each tensor is an allocation of exactly its size, for a tool that watches every access. Otherwise it lies between
  // guards, which must stay as they are and which spoil what is computed from them.
  bool exact = false;
  std::string preferred;                      // Schedules are drawn from those that have this text, if any do.
  const SolRuntimePlugin* runtime = nullptr;  // In place of the plugin's own, for a target that runs elsewhere.
};

// A graph's plan, with its kernels compiled.
struct Built {
  ir::Plan plan;
  std::string image;
  std::vector<std::string> schedules;  // These two are for each kernel.
  std::vector<std::string> sources;
};

class Rig {
 public:
  explicit Rig(Setup setup);

  wire::Device::Reader device() const { return device_; }

  // With a `draw` other than 0, each kernel gets one of the schedules that the tuner would try at these sizes.
  Built build(const ir::Graph& graph, ir::LoweringOptions options, unsigned determinism, unsigned draw = 0,
              const std::vector<int64_t>& sizes = {}) const;
  // With the schedule that `choose` gives for each kernel, at the kernel's own sizes.
  using Chooser = std::function<std::string(const ir::Kernel& kernel, const std::vector<int64_t>& sizes, int number)>;
  Built build(const ir::Graph& graph, ir::LoweringOptions options, unsigned determinism, const Chooser& choose,
              const std::vector<int64_t>& sizes) const;
  std::vector<std::string> rivalsOf(const ir::Kernel& kernel, const std::vector<int64_t>& sizes, unsigned determinism,
                                    const std::string& schedule, wire::SchedulesRequest::Reach reach) const;
  ir::Outputs run(const Built& built, const Module& module, std::span<const ir::Tensor> inputs,
                  const std::vector<int64_t>& sizes) const;
  Module load(const Built& built) const { return {*runtime_, built.image, setup_.index}; }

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
