// What the runtime half of a GPU plugin supplies. runtime.cpp makes the plugin's table of it.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "plugins/devices/common/target.h"

namespace sol::gpu {

// A program as the driver has built it. It stays alive until the streams that run it have finished.
class Pipeline {
 public:
  virtual ~Pipeline() = default;
};

// As in gpu.capnp.
struct ProgramCode {
  std::string code;
  Limits needs;
  std::vector<bool> images;  // For each buffer.
};

// Work in order, for one thread at a time. Nothing need happen before `finish`.
class Stream {
 public:
  virtual ~Stream() = default;
  // It has read the host's bytes when it returns.
  virtual void upload(void* device, const void* host, size_t bytes) = 0;
  virtual void download(void* host, const void* device, size_t bytes) = 0;
  // The arguments are those of gpu.capnp. The scratch memory may be null.
  virtual void dispatch(const std::shared_ptr<Pipeline>& pipeline, std::span<void* const> buffers,
                        std::span<const uint32_t> numbers) = 0;
  virtual void finish() = 0;
};

// Safe on several threads. It lasts as long as the process.
class Device {
 public:
  virtual ~Device() = default;
  virtual std::unique_ptr<Stream> openStream() = 0;
  // At a multiple of 64.
  virtual void* allocate(size_t bytes) = 0;
  virtual void* allocateImage(size_t width, size_t height, size_t elementBytes) = 0;
  virtual void release(void* memory) = 0;
  virtual std::shared_ptr<Pipeline> build(const ProgramCode& program) = 0;
};

class Driver {
 public:
  virtual ~Driver() = default;
  virtual const std::vector<Target>& targets() const = 0;
  // Only for one that is available.
  virtual std::unique_ptr<Device> open(size_t index) = 0;
};

// Each plugin defines these two. The second fails with the reason why there is no driver.
extern const char* const kRuntimeName;
std::unique_ptr<Driver> startDriver();

}  // namespace sol::gpu
