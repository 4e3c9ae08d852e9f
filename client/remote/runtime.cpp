// A remote device as a runtime plugin, and as a timing backend.
#include <bit>

#include "client/remote/remote.h"
#include "runtime/runner/runner.h"
#include "sdk/export.h"
#include "sdk/wire.h"
#include "timing/backend.h"

namespace sol::client {
namespace {

// A queue or a module.
struct Handle {
  Remote& remote;
  uint64_t there;
};

Handle& handleOf(void* opaque) { return *static_cast<Handle*>(opaque); }
uint64_t numberOf(const void* address) { return std::bit_cast<uint64_t>(address); }

// Ignores failures: once the connection is lost, whatever was to be released has gone with the runner.
void tellIfAlive(const Handle& handle, uint64_t kind, const void* address = nullptr) {
  const SolSink ignored{sizeof(SolSink), nullptr, [](void*, SolBytes) {}};
  guarded(&ignored, [&] { handle.remote.tell(kind, {handle.there, numberOf(address)}); });
}

template <uint64_t kind, class Opaque>
void dispose(Opaque* opaque) {
  tellIfAlive(handleOf(opaque), kind);
  delete &handleOf(opaque);
}

uint64_t ask(void* opaque, uint64_t kind, uint64_t a = 0, uint64_t b = 0, uint64_t c = 0) {
  return handleOf(opaque).remote.ask(kind, {handleOf(opaque).there, a, b, c});
}

void fillThere(SolQueue* queue, void* memory, size_t bytes, std::string_view pattern) {
  handleOf(queue).remote.tell(SOL_ORDER_FILL, {handleOf(queue).there, numberOf(memory), bytes},
                              pattern.substr(0, bytes));
}

// Plans share one queue, so it always has the remote's thread count.
SolStatus open(uint32_t number, uint32_t /*threads*/, SolQueue** queue, const SolSink* error) {
  return guarded(error, [&] {
    Remote& remote = Remote::numbered(number);
    const uint64_t there = remote.ask(SOL_ORDER_OPEN, {remote.index(), remote.threads()});
    *queue = reinterpret_cast<SolQueue*>(new Handle{remote, there});
  });
}

SolStatus load(uint32_t number, SolBytes binary, SolModule** module, const SolSink* error) {
  return guarded(error, [&] {
    Remote& remote = Remote::numbered(number);
    const uint64_t there = remote.ask(SOL_ORDER_LOAD, {remote.index()}, {binary.data, binary.size});
    *module = reinterpret_cast<SolModule*>(new Handle{remote, there});
  });
}

SolStatus find(SolModule* module, const char* symbol, const SolKernel** kernel, const SolSink* error) {
  return guarded(error, [&] {
    *kernel =
        std::bit_cast<const SolKernel*>(handleOf(module).remote.ask(SOL_ORDER_FIND, {handleOf(module).there}, symbol));
  });
}

SolStatus download(SolQueue* queue, void* host, const void* device, size_t bytes, const SolSink* error) {
  return guarded(error, [&] {
    handleOf(queue).remote.ask(SOL_ORDER_DOWNLOAD, {handleOf(queue).there, numberOf(device), bytes}, {},
                               {static_cast<char*>(host), bytes});
  });
}

SolStatus launch(SolQueue* queue, const SolLaunch* launch, const SolSink* error) {
  return guarded(error, [&] {
    std::vector<uint64_t> words(launch->buffer_count);
    std::transform(launch->buffers, launch->buffers + words.size(), words.begin(), numberOf);
    words.insert(words.end(), launch->sizes, launch->sizes + launch->size_count);
    handleOf(queue).remote.tell(SOL_ORDER_LAUNCH,
                                {handleOf(queue).there, numberOf(launch->kernel), launch->buffer_count},
                                {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(uint64_t)});
  });
}

class RemoteBackend : public timing::Backend {
 public:
  explicit RemoteBackend(Remote& remote) : Backend(remoteRuntime(), remote.number()), remote_(remote) {}

  void fill(Queue& queue, void* memory, size_t bytes, std::string_view pattern) override {
    fillThere(queue.handle(), memory, bytes, pattern);
  }

  double time(Queue& queue, const std::function<void()>& launches) override {
    launches();
    return 1e-9 * static_cast<double>(ask(queue.handle(), SOL_ORDER_FINISH));
  }

  double othersBusySeconds() override {
    return 1e-9 * static_cast<double>(static_cast<int64_t>(remote_.ask(SOL_ORDER_BUSY, {})));
  }
  double freeCores(double taken) override { return remote_.cores() - taken; }

 private:
  Remote& remote_;
};

}  // namespace

const SolRuntimePlugin& remoteRuntime() {
  static const SolRuntimePlugin table{
      .header = {sizeof(SolRuntimePlugin), SOL_ABI_VERSION, "remote", SOL_RUNNER_VERSION},
      .open = open,
      .close = dispose<SOL_ORDER_CLOSE>,
      .allocate =
          [](SolQueue* queue, size_t bytes, void** memory, const SolSink* error) {
            return guarded(error, [&] { *memory = std::bit_cast<void*>(ask(queue, SOL_ORDER_ALLOCATE, bytes)); });
          },
      .release = [](SolQueue* queue, void* memory) { tellIfAlive(handleOf(queue), SOL_ORDER_RELEASE, memory); },
      .upload =
          [](SolQueue* queue, void* device, const void* host, size_t bytes, const SolSink* error) {
            return guarded(error, [&] { fillThere(queue, device, bytes, {static_cast<const char*>(host), bytes}); });
          },
      .download = download,
      .load = load,
      .unload = dispose<SOL_ORDER_UNLOAD>,
      .find = find,
      .launch = launch,
      .finish = [](SolQueue* queue,
                   const SolSink* error) { return guarded(error, [&] { ask(queue, SOL_ORDER_FINISH); }); },
      // Having this entry tells the client that the device has memory of its own.
      .devices =
          [](SolBytes, const SolSink* error) {
            return guarded(error, [] { fail(SOL_UNSUPPORTED, "remote devices are not listed"); });
          },
      .allocate_image =
          [](SolQueue* queue, size_t width, size_t height, size_t elementBytes, void** texture, const SolSink* error) {
            return guarded(error, [&] {
              *texture = std::bit_cast<void*>(ask(queue, SOL_ORDER_ALLOCATE_TEXTURE, width, height, elementBytes));
            });
          },
  };
  return table;
}

std::string runTrial(Remote& remote, wire::Trial::Reader trial) {
  RemoteBackend backend(remote);
  if (trial.isPlans()) return timing::benchmarkPlans(*Decoded<wire::PlanBenchmark>(viewOf(trial.getPlans())), backend);
  return timing::benchmarkKernels(*Decoded<wire::MeasureRequest>(viewOf(trial.getKernels())), backend);
}

}  // namespace sol::client
