// The runtime half's entry points. Launches wait in their queue until something needs their results.
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>

#include "plugins/devices/cpu/runtime/batch.h"
#include "plugins/devices/cpu/runtime/ceilings.h"
#include "sdk/cores.h"
#include "sdk/descriptor.h"
#include "sdk/export.h"

struct SolKernel {
  sol::cpu::Entry task;
  sol::cpu::Entry grid;
  std::array<int64_t, 2> arguments{};  // How many buffers and sizes it takes.
};

struct SolModule {
  // Open for as long as the library is loaded: glibc takes a reused /proc/self/fd path for the library it had before.
  sol::Descriptor file;
  std::unique_ptr<void, int (*)(void*)> library{nullptr, dlclose};
  std::mutex mutex;
  std::deque<SolKernel> kernels;
};

struct SolQueue {
  explicit SolQueue(uint32_t threads) : batch(std::clamp(threads, 1U, sol::usableCores())) {}

  sol::cpu::Batch batch;
};

namespace {

SolStatus open(uint32_t /*device*/, uint32_t threads, SolQueue** queue, const SolSink* error) {
  return sol::guarded(error, [&] { *queue = new SolQueue(threads); });
}

SolStatus allocate(SolQueue* /*queue*/, size_t bytes, void** memory, const SolSink* error) {
  return sol::guarded(error, [&] { *memory = sol::cpu::allocateAligned(bytes); });
}

SolStatus finish(SolQueue* queue, const SolSink* error) {
  return sol::guarded(error, [&] { queue->batch.run(); });
}

SolStatus copy(SolQueue* queue, void* to, const void* from, size_t bytes, const SolSink* error) {
  const SolStatus status = finish(queue, error);
  if (status == SOL_OK && bytes > 0) std::memcpy(to, from, bytes);
  return status;
}

void release(SolQueue* queue, void* memory) {
  const SolSink ignored{sizeof(SolSink), nullptr, [](void*, SolBytes) {}};
  finish(queue, &ignored);
  std::free(memory);
}

SolStatus load(uint32_t /*device*/, SolBytes image, SolModule** module, const SolSink* error) {
  return sol::guarded(error, [&] {
    auto loaded = std::make_unique<SolModule>();
    if (image.size > 0) {
      loaded->file = sol::sealedFile({image.data, image.size});
      loaded->library.reset(dlopen(fmt::format("/proc/self/fd/{}", loaded->file.get()).c_str(), RTLD_NOW));
      if (!loaded->library) sol::fail(SOL_UNAVAILABLE, "cannot load the kernels: {}", dlerror());
    }
    *module = loaded.release();
  });
}

// A symbol is a hash of all that its code was made from, so even a stale library cannot supply the wrong code.
SolStatus find(SolModule* module, const char* symbol, const SolKernel** kernel, const SolSink* error) {
  return sol::guarded(error, [&] {
    const auto entry = [&](const std::string& name) {
      void* address = module->library ? dlsym(module->library.get(), name.c_str()) : nullptr;
      if (address == nullptr) sol::fail(SOL_INVALID, "the image has no kernel {}", name);
      return reinterpret_cast<sol::cpu::Entry>(address);
    };
    SolKernel found{entry(symbol), entry(std::string(symbol) + sol::cpu::kGridSuffix)};
    void* const answer = found.arguments.data();
    void* const count = dlsym(module->library.get(), (std::string(symbol) + sol::cpu::kArgumentsSuffix).c_str());
    if (count != nullptr) reinterpret_cast<sol::cpu::Entry>(count)(&answer, nullptr, 0, nullptr);
    const std::scoped_lock lock(module->mutex);
    module->kernels.push_back(found);
    *kernel = &module->kernels.back();
  });
}

SolStatus measure(SolQueue* queue, SolCeilings* ceilings, const SolSink* error) {
  return sol::guarded(error, [&] { *ceilings = sol::cpu::measureCeilings(queue->batch.threads()); });
}

SolStatus launch(SolQueue* queue, const SolLaunch* launch, const SolSink* error) {
  return sol::guarded(error, [&] {
    const SolKernel& kernel = *launch->kernel;
    const auto [buffers, sizes] = kernel.arguments;
    if (buffers == 0) return queue->batch.runNow(kernel.task, kernel.grid, launch->buffers, launch->sizes);
    queue->batch.add(kernel.task, kernel.grid, {launch->buffers, launch->buffers + buffers},
                     {launch->sizes, launch->sizes + sizes});
  });
}

}  // namespace

const SolRuntimePlugin* sol_runtime_plugin() {
  static const SolRuntimePlugin table{
      .header = {sizeof(SolRuntimePlugin), SOL_ABI_VERSION, "cpu", SOL_VERSION},
      .open = open,
      .close = [](SolQueue* queue) { delete queue; },
      .allocate = allocate,
      .release = release,
      .upload = copy,
      .download = copy,
      .load = load,
      .unload = [](SolModule* module) { delete module; },
      .find = find,
      .launch = launch,
      .finish = finish,
      .measure = measure,
  };
  return &table;
}
