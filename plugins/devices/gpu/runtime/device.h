// What the runtime half of a GPU plugin supplies. runtime.cpp makes the plugin's table of it.
#pragma once

#include <array>
#include <cmath>
#include <memory>
#include <span>
#include <vector>

#include "plugins/devices/gpu/format/target.h"
#include "sdk/dtype.h"
#include "sdk/error.h"

namespace sol::gpu {

// A program as the driver has built it. It stays alive until the streams that run it have finished.
class Pipeline {
 public:
  Pipeline() = default;
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  virtual ~Pipeline() = default;
};

// What a driver needs of a KernelCode::Dispatch (format/code.h) to build it.
struct ProgramCode {
  std::string code;
  Limits needs;
  std::vector<uint8_t> textures;  // For each buffer.
};

// A KernelCode::Gemm, for one launch.
struct GemmCall {
  struct Operand {
    const char* start;
    int64_t batch;     // The stride between batches, in elements.
    int64_t position;  // The stride along M or N.
    int64_t step;      // The stride along K.
  };

  DType dtype;
  bool rounds;
  int64_t batches;
  int64_t m;
  int64_t n;
  int64_t k;
  std::array<Operand, 2> operands;
  void* c;
  std::span<char> spare;
  DType result;
  const void* bias;  // May be null.
};

// A vendor's BLAS library, on the GPU that is current on this thread.
class Blas {
 public:
  virtual ~Blas() = default;
  // False if it declines. `stream` is the driver's handle.
  virtual bool multiply(const GemmCall& gemm, void* stream) = 0;
};

// The workgroups along the first two axes, for the drivers that take kGroupsInRow along one.
inline std::pair<uint32_t, uint32_t> gridOf(uint32_t groups) {
  return {std::min(groups, kGroupsInRow), (groups - 1) / kGroupsInRow + 1};
}

// An in-order queue, for one host thread at a time. It may put off all its work until `finish`.
class Stream {
 public:
  Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;
  // It has read the host's bytes when it returns.
  virtual void upload(void* device, const void* host, size_t bytes) = 0;
  virtual void download(void* host, const void* device, size_t bytes) = 0;
  // The arguments are those of code.h. The scratch memory may be null.
  virtual void dispatch(const std::shared_ptr<Pipeline>& pipeline, std::span<void* const> buffers,
                        std::span<const uint32_t> numbers) = 0;
  virtual void finish() = 0;
  // False, with nothing done, if the vendor's library is missing or declines.
  virtual bool multiply(const GemmCall& /*gemm*/) { return false; }
  // As in sol/plugin.h.
  virtual void startClock() {}
  virtual double stopClock() { return finish(), NAN; }
  virtual void follow(void* /*stream*/) { fail(SOL_UNSUPPORTED, "this device cannot use a framework's stream"); }
  virtual void submit() { finish(); }
};

// Safe on several threads. It lasts as long as the process.
class Device {
 public:
  virtual ~Device() = default;
  // The same GPU, in the context of a framework's stream.
  virtual Device& beside(void* /*stream*/) { return *this; }
  virtual std::unique_ptr<Stream> openStream() = 0;
  // The memory is aligned to 64 bytes.
  virtual void* allocate(size_t bytes) = 0;
  virtual void* allocateTexture(size_t /*width*/, size_t /*height*/, size_t /*elementBytes*/) {
    fail(SOL_UNSUPPORTED, "this device has no textures");
  }
  virtual void release(void* memory) = 0;
  virtual std::shared_ptr<Pipeline> build(const ProgramCode& program) = 0;
};

class Driver {
 public:
  virtual ~Driver() = default;
  // Only for one that is available.
  virtual std::unique_ptr<Device> open(size_t index) = 0;
  // Device.load of device.capnp, found without opening the device.
  virtual float loadOf(size_t /*index*/) const { return NAN; }

  std::vector<Target> targets;  // The constructor lists them.
};

// Each plugin defines these two. The second fails with the reason why there is no driver.
extern const char* const kRuntimeName;
std::unique_ptr<Driver> startDriver();

}  // namespace sol::gpu
