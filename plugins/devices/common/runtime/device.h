// What the runtime half of a GPU plugin supplies. runtime.cpp makes the plugin's table of it.
#pragma once

#include <array>
#include <cmath>
#include <memory>
#include <span>
#include <vector>

#include "plugins/devices/common/target.h"
#include "sdk/dtype.h"
#include "sdk/error.h"

namespace sol::gpu {

// A program as the driver has built it. It stays alive until the streams that run it have finished.
class Pipeline {
 public:
  virtual ~Pipeline() = default;
};

// As in code.h.
struct ProgramCode {
  std::string code;
  Limits needs;
  std::vector<bool> images;  // For each buffer.
};

// A KernelCode::Product, for one launch.
struct Multiplication {
  struct Operand {
    const char* start;
    int64_t batch;  // These three are strides.
    int64_t position;
    int64_t step;
  };

  DType dtype;
  bool rounds;
  int64_t batches;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  std::array<Operand, 2> operands;
  void* sums;
  std::span<char> spare;
};

// The workgroups along the first two axes, for the drivers that take kGroupsInRow along one.
inline std::pair<uint32_t, uint32_t> gridOf(uint32_t groups) {
  return {std::min(groups, kGroupsInRow), (groups - 1) / kGroupsInRow + 1};
}

// Work in order, for one thread at a time. Nothing need happen before `finish`.
class Stream {
 public:
  virtual ~Stream() = default;
  // It has read the host's bytes when it returns.
  virtual void upload(void* device, const void* host, size_t bytes) = 0;
  virtual void download(void* host, const void* device, size_t bytes) = 0;
  // The arguments are those of code.h. The scratch memory may be null.
  virtual void dispatch(const std::shared_ptr<Pipeline>& pipeline, std::span<void* const> buffers,
                        std::span<const uint32_t> numbers) = 0;
  virtual void finish() = 0;
  // False, with nothing done, if the vendor's library is missing or declines.
  virtual bool multiply(const Multiplication& /*product*/) { return false; }
  // As in sol/plugin.h.
  virtual void follow(void* /*stream*/) { fail(SOL_UNSUPPORTED, "this device cannot use a framework's stream"); }
  virtual void submit() { finish(); }
};

// Safe on several threads. It lasts as long as the process.
class Device {
 public:
  virtual ~Device() = default;
  // The same card, in the context of a framework's stream.
  virtual Device& beside(void* /*stream*/) { return *this; }
  virtual std::unique_ptr<Stream> openStream() = 0;
  // At a multiple of 64.
  virtual void* allocate(size_t bytes) = 0;
  virtual void* allocateImage(size_t /*width*/, size_t /*height*/, size_t /*elementBytes*/) {
    fail(SOL_UNSUPPORTED, "this device has no images");
  }
  virtual void release(void* memory) = 0;
  virtual std::shared_ptr<Pipeline> build(const ProgramCode& program) = 0;
};

class Driver {
 public:
  virtual ~Driver() = default;
  virtual const std::vector<Target>& targets() const = 0;
  // Only for one that is available.
  virtual std::unique_ptr<Device> open(size_t index) = 0;
  // As in device.capnp, without opening the device.
  virtual float loadOf(size_t /*index*/) const { return NAN; }
};

// Each plugin defines these two. The second fails with the reason why there is no driver.
extern const char* const kRuntimeName;
std::unique_ptr<Driver> startDriver();

}  // namespace sol::gpu
