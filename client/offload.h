// Runs a plan on a device with memory of its own, for tensors that lie on the host.
#pragma once

#include <set>

#include "client/executable.h"

namespace sol::client {

// A result that has stayed on its device.
struct Resident {
  void copyTo(void* host) const;

  Layout layout;
  Device* device;
  std::shared_ptr<char> memory;
};

// A tensor of one call. An input is in one of the two places. An output with no place on the host stays on the device.
struct Operand {
  void* host = nullptr;
  std::shared_ptr<char> device;
};

// What a plan's calls have spent beside its kernels.
struct OffloadCosts {
  int64_t checksumBytes = 0;
  double checksumSeconds = 0;
  int64_t copiedBytes = 0;
};

// Several threads may use it. They take turns on the device.
class Offload : public Executable {
 public:
  // `frozen` are the inputs that the plan was compiled to take as frozen. A null `runtime` is the one that it names.
  Offload(std::string_view bytes, uint32_t device, std::vector<uint32_t> frozen,
          const SolRuntimePlugin* runtime = nullptr);
  ~Offload();

  const std::vector<uint32_t>& frozen() const { return frozen_; }
  // As Executable's, but the result also holds the frozen inputs that later steps read.
  Prepared upload(const Sizes& sizes, std::span<const Operand> inputs, Shelf& shelf) const;

  // As runStage(). Weights are uploaded if their checksums have changed, unless they are among the `prepared`.
  bool offloadStage(size_t stage, const Sizes& sizes, std::span<const Operand> inputs, std::span<Operand> outputs,
                    std::vector<Timing>* timings = nullptr, const Prepared* prepared = nullptr) const;

  OffloadCosts costs() const;

 private:
  std::string checksum(const void* host, int64_t bytes) const;
  Prepared uploadLocked(const Sizes& sizes, std::span<const Operand> inputs, Shelf& shelf) const;
  std::shared_ptr<char> place(uint32_t buffer, const Sizes& sizes, const Operand& input) const;

  std::vector<uint32_t> frozen_;
  std::vector<std::set<uint32_t>> used_;  // The buffers of each stage's steps.
  // The device's lock guards these two.
  mutable std::map<uint32_t, std::shared_ptr<Mirror>> mirrors_;
  mutable OffloadCosts costs_;
  mutable std::atomic<bool> hasRun_ = false;
};

}  // namespace sol::client
