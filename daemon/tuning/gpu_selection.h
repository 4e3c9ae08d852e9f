// Chooses the GPU for a job's trials, among those with the architecture of the job's device.
#pragma once

#include "daemon/tuning/kernel_builder.h"

namespace sol::daemon {

class GpuSelection {
 public:
  explicit GpuSelection(KernelBuilder& builder) : builder_(builder), index_(builder.device().index) {}
  GpuSelection(const GpuSelection&) = delete;
  GpuSelection& operator=(const GpuSelection&) = delete;
  ~GpuSelection() { leave(); }

  // Picks an idle GPU that is not excluded, among those that are `visible` as in RequestPolicy. Once it has failed, it
  // keeps failing. It always succeeds for a device without a UUID.
  bool secure(const std::string& visible);
  uint32_t index() const { return index_; }
  // Why secure() has failed.
  const std::string& obstacle() const { return obstacle_; }
  // Ends the worker that has the GPU open, which frees its memory there.
  void leave();

 private:
  bool choose(const std::string& visible, bool patient);

  KernelBuilder& builder_;
  uint32_t index_;
  std::optional<Clock::time_point> secured_;
  std::string obstacle_;
};

}  // namespace sol::daemon
