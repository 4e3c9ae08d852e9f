// The runtime half's entry points. Launches wait in their queue until something needs their results.
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>

#include "plugins/devices/cpu/runtime/ceilings.h"
#include "plugins/devices/cpu/runtime/memory.h"
#include "plugins/devices/cpu/runtime/team.h"
#include "runtime/host/batch.h"
#include "runtime/host/code_object.h"
#include "sdk/export.h"
#include "support/os/cores.h"
#include "support/os/descriptor.h"

struct SolKernel : SolHostKernel {};

struct SolModule {
  // Open for as long as the library is loaded: glibc takes a reused /proc/self/fd path for the library it had before.
  sol::Descriptor file;
  std::unique_ptr<void, int (*)(void*)> library{nullptr, dlclose};
  std::mutex mutex;
  std::deque<SolKernel> kernels;
};

struct SolQueue {
  explicit SolQueue(uint32_t wanted) : threads(static_cast<int>(std::clamp(wanted, 1U, sol::usableCores()))) {
    if (!batch) throw std::bad_alloc();
  }

  int threads;
  std::unique_ptr<SolBatch, void (*)(SolBatch*)> batch{sol_batch_open(threads, sol::cpu::runTeam), sol_batch_close};
};

namespace {

SolStatus open(uint32_t /*device*/, uint32_t threads, SolQueue** queue, const SolSink* error) {
  return sol::guarded(error, [&] { *queue = new SolQueue(threads); });
}

SolStatus allocate(SolQueue* /*queue*/, size_t bytes, void** memory, const SolSink* error) {
  return sol::guarded(error, [&] { *memory = sol::cpu::allocateAligned(bytes); });
}

SolStatus finish(SolQueue* queue, const SolSink* /*error*/) {
  sol_batch_run(queue->batch.get());
  return SOL_OK;
}

SolStatus copy(SolQueue* queue, void* to, const void* from, size_t bytes, const SolSink* error) {
  const SolStatus status = finish(queue, error);
  if (status == SOL_OK && bytes > 0) std::memcpy(to, from, bytes);
  return status;
}

void release(SolQueue* queue, void* memory) {
  sol_batch_run(queue->batch.get());
  std::free(memory);
}

SolStatus load(uint32_t /*device*/, SolBytes binary, SolModule** module, const SolSink* error) {
  if (const SolStatus status = sol_code_check(binary, error); status != SOL_OK) return status;
  return sol::guarded(error, [&] {
    auto loaded = std::make_unique<SolModule>();
    if (binary.size > 0) {
      loaded->file = sol::sealedFile({binary.data, binary.size});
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
      if (address == nullptr) sol::fail(SOL_INVALID, "the code object has no kernel {}", name);
      return reinterpret_cast<SolEntry>(address);
    };
    const std::string name = symbol;
    const SolEntry task = entry(name);
    const SolKernel found{sol_host_kernel(task, entry(name + SOL_GRID_SUFFIX), entry(name + SOL_ARGUMENTS_SUFFIX))};
    const std::scoped_lock lock(module->mutex);
    *kernel = &module->kernels.emplace_back(found);
  });
}

SolStatus measure(SolQueue* queue, SolCeilings* ceilings, const SolSink* error) {
  return sol::guarded(error, [&] { *ceilings = sol::cpu::measureCeilings(queue->threads); });
}

SolStatus launch(SolQueue* queue, const SolLaunch* launch, const SolSink* error) {
  return sol::guarded(error, [&] {
    if (!sol_batch_add(queue->batch.get(), launch->kernel, launch->buffers, launch->sizes)) throw std::bad_alloc();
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
