// The runtime half's entry points. A launch has finished when it returns.
#include <dlfcn.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "plugins/devices/cpu/entry.h"
#include "plugins/devices/cpu/runtime/team.h"
#include "sdk/descriptor.h"
#include "sdk/export.h"

namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kHugePage = 2U << 20U;

void* allocateAligned(size_t bytes) {
  const size_t alignment = bytes >= kHugePage / 8 ? kHugePage : kCacheLine;
  const size_t rounded = (bytes / alignment + 1) * alignment;
  void* memory = std::aligned_alloc(alignment, rounded);
  if (memory == nullptr) sol::fail(SOL_UNAVAILABLE, "out of memory: cannot allocate {} bytes", bytes);
  // Besides sparing the TLB, a huge page spreads evenly over the sets of the L2 cache.
  if (alignment == kHugePage) madvise(memory, rounded, MADV_HUGEPAGE);
  return memory;
}

// The tasks that one thread starts with, and that others take from once their own are done.
struct alignas(kCacheLine) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

}  // namespace

struct SolKernel {
  sol::cpu::Entry task;
  sol::cpu::Entry grid;
};

struct SolModule {
  // Open for as long as the library is loaded: glibc takes a reused /proc/self/fd path for the library it had before.
  sol::Descriptor file;
  std::unique_ptr<void, int (*)(void*)> library{nullptr, dlclose};
  std::mutex mutex;
  std::deque<SolKernel> kernels;
};

struct SolQueue {
  explicit SolQueue(uint32_t threads) : shares(std::max(threads, 1U)) {}

  void launch(const SolLaunch& launch) {
    std::array<int64_t, 2> grid{};
    void* const answer = grid.data();
    launch.kernel->grid(&answer, launch.sizes, 0, nullptr);
    const int64_t tasks = grid[0];
    // All threads or one: an OpenMP runtime ends the threads that a smaller team leaves out.
    const int threads = tasks > 1 ? static_cast<int>(shares.size()) : 1;
    const size_t stride = (grid[1] / kCacheLine + 1) * kCacheLine;
    if (stride * threads > scratchBytes) {
      scratch.reset(allocateAligned(stride * threads));
      scratchBytes = stride * threads;
    }
    for (int i = 0; i < threads; ++i) {
      shares[i].next.store(tasks * i / threads, std::memory_order_relaxed);
      shares[i].end = tasks * (i + 1) / threads;
    }
    const auto member = [&](int thread) {
      void* own = static_cast<char*>(scratch.get()) + stride * thread;
      for (int i = 0; i < threads; ++i) {
        Share& share = shares[(thread + i) % threads];
        for (int64_t task = share.next++; task < share.end; task = share.next++) {
          launch.kernel->task(launch.buffers, launch.sizes, task, own);
        }
      }
    };
    sol::cpu::runTeam(threads, std::ref(member));
  }

  std::vector<Share> shares;
  std::unique_ptr<void, void (*)(void*)> scratch{nullptr, std::free};
  size_t scratchBytes = 0;
};

namespace {

SolStatus open(uint32_t /*device*/, uint32_t threads, SolQueue** queue, const SolSink* error) {
  return sol::guarded(error, [&] { *queue = new SolQueue(threads); });
}

SolStatus allocate(SolQueue* /*queue*/, size_t bytes, void** memory, const SolSink* error) {
  return sol::guarded(error, [&] { *memory = allocateAligned(bytes); });
}

SolStatus copy(SolQueue* /*queue*/, void* to, const void* from, size_t bytes, const SolSink* /*error*/) {
  if (bytes > 0) std::memcpy(to, from, bytes);
  return SOL_OK;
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
    const std::scoped_lock lock(module->mutex);
    module->kernels.push_back({entry(symbol), entry(std::string(symbol) + sol::cpu::kGridSuffix)});
    *kernel = &module->kernels.back();
  });
}

SolStatus launch(SolQueue* queue, const SolLaunch* launch, const SolSink* error) {
  return sol::guarded(error, [&] { queue->launch(*launch); });
}

}  // namespace

const SolRuntimePlugin* sol_runtime_plugin() {
  static const SolRuntimePlugin table{
      .header = {sizeof(SolRuntimePlugin), SOL_ABI_VERSION, "cpu", SOL_VERSION},
      .open = open,
      .close = [](SolQueue* queue) { delete queue; },
      .allocate = allocate,
      .release = [](SolQueue*, void* memory) { std::free(memory); },
      .upload = copy,
      .download = copy,
      .load = load,
      .unload = [](SolModule* module) { delete module; },
      .find = find,
      .launch = launch,
      .finish = [](SolQueue*, const SolSink*) { return SOL_OK; },
  };
  return &table;
}
