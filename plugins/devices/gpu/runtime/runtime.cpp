// The runtime half's entry points. The driver starts when it is first needed, and builds a program when it first runs.
#include <pthread.h>

#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "plugins/devices/gpu/format/code.h"
#include "plugins/devices/gpu/format/survey.h"
#include "plugins/devices/gpu/runtime/device.h"
#include "sdk/export.h"

using namespace sol;
using namespace sol::gpu;

struct SolKernel {
  KernelCode code;
  mutable std::mutex mutex;
  mutable std::vector<std::map<Device*, std::shared_ptr<Pipeline>>> pipelines;  // For each program.
};

struct SolModule {
  std::map<std::string, SolKernel> kernels;
};

struct SolQueue {
  Device* device;
  std::unique_ptr<Stream> stream;
  void* scratch = nullptr;
  int64_t scratchBytes = 0;
  uint64_t libraryCalls = 0;
};

namespace {

// Programs count its elements in 32 bits.
constexpr int64_t kMostScratchBytes = 4 * kMaxElements;

// Never destroyed, because a driver may have shut itself down by the time that the process runs its destructors.
class Session {
 public:
  static Session& get() {
    static auto* const session = new Session;
    return *session;
  }

  // A forked child has none of the driver's threads.
  bool isForked() const { return forked_; }
  void requireOwner() const {
    if (isForked()) {
      fail(SOL_UNAVAILABLE, "{} was started before this process was forked; start processes with \"spawn\" instead",
           kRuntimeName);
    }
  }

  const std::vector<Target>& targets() const { return driver_->targets; }

  float loadOf(size_t index) const { return driver_->loadOf(index); }

  Device& device(uint32_t index) {
    requireOwner();
    if (index >= targets().size()) fail(SOL_UNAVAILABLE, "there is no {} device {}", kRuntimeName, index);
    if (const Target& target = targets()[index]; !target.unavailable.empty())
      fail(SOL_UNAVAILABLE, "{} cannot run SOL's kernels: {}", target.model, target.unavailable);
    const std::scoped_lock lock(mutex_);
    if (!devices_[index]) devices_[index] = driver_->open(index);
    return *devices_[index];
  }

 private:
  // A flag, because asking for the process's id would be a system call in each launch.
  Session() {
    static std::atomic<bool>* const flag = &forked_;
    pthread_atfork(nullptr, nullptr, [] { *flag = true; });
  }

  std::atomic<bool> forked_ = false;
  const std::unique_ptr<Driver> driver_ = startDriver();
  std::mutex mutex_;
  std::map<uint32_t, std::unique_ptr<Device>> devices_;
};

template <class Body>
SolStatus onDevice(const SolSink* error, Body&& body) {
  return guarded(error, [&] {
    Session::get().requireOwner();
    body();
  });
}

std::string devices(std::string_view request) {
  std::vector<Target> targets;
  try {
    targets = Session::get().targets();
    if (targets.empty()) targets.push_back({.unavailable = "its drivers have no device"});
  } catch (const Error& error) {
    targets.push_back({.unavailable = error.what()});
  }
  std::vector<float> loads(targets.size());
  for (size_t i = 0; i < targets.size() && request == "load"; ++i) {
    if (targets[i].unavailable.empty()) loads[i] = Session::get().loadOf(i);
  }
  return surveyOf(kRuntimeName, targets, loads);
}

SolStatus open(uint32_t index, uint32_t /*threads*/, SolQueue** queue, const SolSink* error) {
  return onDevice(error, [&] {
    Device& device = Session::get().device(index);
    *queue = new SolQueue{&device, device.openStream()};
  });
}

SolStatus finish(SolQueue* queue, const SolSink* error) {
  return onDevice(error, [&] { queue->stream->finish(); });
}

void release(SolQueue* queue, void* memory) {
  if (memory == nullptr || Session::get().isForked()) return;
  const SolSink ignored{sizeof(SolSink), nullptr, [](void*, SolBytes) {}};
  guarded(&ignored, [&] { queue->stream->finish(); });
  queue->device->release(memory);
}

void closeQueue(SolQueue* queue) {
  release(queue, queue->scratch);
  if (!Session::get().isForked()) delete queue;
}

void requireRunnable(const KernelCode& kernel, const Target& target) {
  for (const KernelCode::Dispatch& program : kernel.programs) {
    if (const std::string lack = shortfall(target.limits, parseLimits(program.needs)); !lack.empty())
      fail(SOL_UNSUPPORTED, "the plan was compiled for another device: {} lacks {}", target.model, lack);
  }
}

SolStatus load(uint32_t index, SolBytes binary, SolModule** module, const SolSink* error) {
  return onDevice(error, [&] {
    Session::get().device(index);
    auto loaded = std::make_unique<SolModule>();
    for (KernelCode& code : kernelsIn({binary.data, binary.size})) {
      requireRunnable(code, Session::get().targets()[index]);
      SolKernel& kernel = loaded->kernels[code.symbol];
      kernel.pipelines.resize(code.programs.size());
      kernel.code = std::move(code);
    }
    *module = loaded.release();
  });
}

SolStatus find(SolModule* module, const char* symbol, const SolKernel** kernel, const SolSink* error) {
  return guarded(error, [&] {
    const auto found = module->kernels.find(symbol);
    if (found == module->kernels.end()) fail(SOL_INVALID, "the code object has no kernel {}", symbol);
    *kernel = &found->second;
  });
}

void growScratch(SolQueue& queue, int64_t bytes) {
  if (bytes <= queue.scratchBytes) return;
  queue.stream->finish();
  queue.scratchBytes = 0;
  release(&queue, std::exchange(queue.scratch, nullptr));
  queue.scratch = queue.device->allocate(bytes);
  queue.scratchBytes = bytes;
}

std::shared_ptr<Pipeline> pipelineOf(Device& device, const SolKernel& kernel, size_t index) {
  const KernelCode::Dispatch& program = kernel.code.programs[index];
  const std::scoped_lock lock(kernel.mutex);
  std::shared_ptr<Pipeline>& pipeline = kernel.pipelines[index][&device];
  if (!pipeline) pipeline = device.build({program.code, parseLimits(program.needs), kernel.code.textures});
  return pipeline;
}

void follow(SolQueue& queue, void* stream) {
  if (Device& device = queue.device->beside(stream); &device != queue.device) {
    queue.scratchBytes = 0;
    release(&queue, std::exchange(queue.scratch, nullptr));
    queue.stream = device.openStream();
    queue.device = &device;
  }
  queue.stream->follow(stream);
}

std::vector<int64_t> sizesOf(const KernelCode& kernel, const int64_t* symbols) {
  std::vector<int64_t> sizes = evaluateSizes(kernel.sizes, symbols);
  if (const int64_t bytes = sizes.at(kernel.scratchBytes); bytes > kMostScratchBytes)
    fail(SOL_UNSUPPORTED, "a kernel needs {} bytes of scratch memory, past the limit of {}", bytes, kMostScratchBytes);
  return sizes;
}

GemmCall gemmCallOf(const KernelCode::Gemm& in, const std::vector<int64_t>& sizes, const std::vector<void*>& buffers,
                    int64_t scratchBytes) {
  const auto operand = [&](unsigned i) {
    const auto stride = [&](unsigned k) { return sizes.at(in.operands.at(i).strides[k]); };
    const auto* buffer = static_cast<const char*>(buffers.at(in.operands.at(i).buffer));
    return GemmCall::Operand{buffer + stride(0) * bytesOf(in.dtype), stride(1), stride(2), stride(3)};
  };
  const auto extent = [&](unsigned i) { return sizes.at(in.extents[i]); };
  const std::span scratch(static_cast<char*>(buffers.back()), scratchBytes);
  const std::array operands{operand(0), operand(1)};
  const std::span spare = scratch.subspan(sizes.at(in.spare));
  return {in.dtype,
          in.rounds,
          extent(0),
          extent(1),
          extent(2),
          extent(3),
          operands,
          buffers.at(in.sums),
          spare,
          in.result,
          in.bias < 0 ? nullptr : buffers.at(in.bias)};
}

SolStatus launch(SolQueue* queue, const SolLaunch* launch, const SolSink* error) {
  return onDevice(error, [&] {
    const KernelCode& kernel = launch->kernel->code;
    const std::vector<int64_t> sizes = sizesOf(kernel, launch->sizes);
    const int64_t scratchBytes = sizes.at(kernel.scratchBytes);
    void* const lent = launch->scratch;
    if (lent == nullptr) growScratch(*queue, scratchBytes);
    std::vector<void*> buffers(launch->buffers, launch->buffers + kernel.textures.size());
    buffers.push_back(lent == nullptr ? queue->scratch : lent);
    std::vector<uint32_t> numbers(2);
    for (const int64_t size : std::span(launch->sizes, kernel.symbols)) {
      if (size > UINT32_MAX) fail(SOL_UNSUPPORTED, "a kernel's size of {} is past the limit of {}", size, UINT32_MAX);
      numbers.push_back(size);
    }
    for (size_t i = 0; i < kernel.programs.size(); ++i) {
      const KernelCode::Dispatch& program = kernel.programs[i];
      for (numbers[1] = 0; numbers[1] < program.groups.size(); ++numbers[1]) {
        const int64_t groups = sizes.at(program.groups[numbers[1]]);
        if (groups > kMaxElements)
          fail(SOL_UNSUPPORTED, "{} workgroups are past the limit of {}", groups, kMaxElements);
        numbers[0] = groups;
        if (groups == 0) continue;
        if (program.gemm && queue->stream->multiply(gemmCallOf(*program.gemm, sizes, buffers, scratchBytes))) {
          ++queue->libraryCalls;
        } else {
          queue->stream->dispatch(pipelineOf(*queue->device, *launch->kernel, i), buffers, numbers);
        }
      }
    }
  });
}

}  // namespace

const SolRuntimePlugin* sol_runtime_plugin() {
  static const SolRuntimePlugin table{
      .header = {sizeof(SolRuntimePlugin), SOL_ABI_VERSION, kRuntimeName, SOL_VERSION},
      .open = open,
      .close = closeQueue,
      .allocate =
          [](SolQueue* queue, size_t bytes, void** memory, const SolSink* error) {
            // A kernel may read a vector of an empty tensor, which it ignores.
            return onDevice(error, [&] { *memory = queue->device->allocate(bytes == 0 ? 64 : bytes); });
          },
      .release = release,
      .upload =
          [](SolQueue* queue, void* device, const void* host, size_t bytes, const SolSink* error) {
            return bytes == 0 ? SOL_OK : onDevice(error, [&] { queue->stream->upload(device, host, bytes); });
          },
      .download =
          [](SolQueue* queue, void* host, const void* device, size_t bytes, const SolSink* error) {
            if (bytes == 0) return finish(queue, error);
            return onDevice(error, [&] { queue->stream->download(host, device, bytes); });
          },
      .load = load,
      .unload =
          [](SolModule* module) {
            if (!Session::get().isForked()) delete module;
          },
      .find = find,
      .launch = launch,
      .finish = finish,
      .devices = exported<devices>,
      .allocate_image =
          [](SolQueue* queue, size_t width, size_t height, size_t elementBytes, void** texture, const SolSink* error) {
            return onDevice(error, [&] {
              *texture =
                  queue->device->allocateTexture(std::max<size_t>(width, 1), std::max<size_t>(height, 1), elementBytes);
            });
          },
      .follow = [](SolQueue* queue, void* stream,
                   const SolSink* error) { return onDevice(error, [&] { follow(*queue, stream); }); },
      .submit = [](SolQueue* queue, const SolSink* error) { return onDevice(error, [&] { queue->stream->submit(); }); },
      .scratch_bytes =
          [](const SolKernel* kernel, const int64_t* symbols, size_t* bytes, const SolSink* error) {
            return guarded(error, [&] { *bytes = sizesOf(kernel->code, symbols).at(kernel->code.scratchBytes); });
          },
      .clock =
          [](SolQueue* queue, double* seconds, const SolSink* error) {
            return onDevice(error, [&] {
              if (seconds == nullptr) return queue->stream->startClock();
              *seconds = queue->stream->stopClock();
            });
          },
      .library_calls = [](const SolQueue* queue) { return queue->libraryCalls; },
  };
  return &table;
}
