// The runtime half's entry points. Launches wait in their queue, and go to the card together.
#include <bit>
#include <deque>
#include <utility>

#include "plugins/devices/gpu/format/survey.h"
#include "plugins/devices/ve/runtime/card.h"
#include "plugins/devices/ve/runtime/linking.h"
#include "runtime/host/batch.h"
#include "sdk/export.h"

using namespace sol;
using ve::Card;

struct SolKernel {
  uint64_t task;
  uint64_t grid;
  uint64_t launcher;
};

struct SolModule {
  Card& card;
  uint64_t library = 0;
  std::mutex mutex;
  std::deque<SolKernel> kernels;
};

struct SolQueue {
  void finish() {
    if (!launches.empty() && card.call(launcher, std::exchange(launches, {})) != 0)
      fail(SOL_UNAVAILABLE, "the Vector Engine has too little memory");
  }

  Card& card;
  std::vector<uint64_t> launches;
  uint64_t launcher = 0;
};

namespace {

uint64_t numberOf(const void* address) { return std::bit_cast<uint64_t>(address); }

template <class Body>
void regardless(Body&& body) {
  const SolSink ignored{sizeof(SolSink), nullptr, [](void*, SolBytes) {}};
  guarded(&ignored, std::forward<Body>(body));
}

std::string devices(std::string_view /*request*/) {
  std::vector<gpu::Target> targets;
  try {
    targets.assign(ve::findNodes().size(), {"NEC Vector Engine", "aurora-card"});
  } catch (const Error& error) {
    targets.push_back({.unavailable = error.what()});
  }
  return surveyOf("ve", targets);
}

SolStatus load(uint32_t index, SolBytes binary, SolModule** module, const SolSink* error) {
  return guarded(error, [&] {
    std::unique_ptr<SolModule> loaded(new SolModule{Card::of(index)});
    ve::withLibrary({binary.data, binary.size},
                    [&](const std::filesystem::path& file) { loaded->library = loaded->card.load(file); });
    *module = loaded.release();
  });
}

SolStatus find(SolModule* module, const char* symbol, const SolKernel** kernel, const SolSink* error) {
  return guarded(error, [&] {
    const auto entry = [&](const std::string& name) { return module->card.find(module->library, name); };
    const SolKernel found{entry(symbol), entry(std::string(symbol) + SOL_GRID_SUFFIX), entry(ve::kLauncher)};
    const std::scoped_lock lock(module->mutex);
    *kernel = &module->kernels.emplace_back(found);
  });
}

SolStatus launch(SolQueue* queue, const SolLaunch* launch, const SolSink* error) {
  return guarded(error, [&] {
    std::vector<uint64_t>& words = queue->launches;
    words.insert(words.end(), {launch->kernel->task, launch->kernel->grid, launch->buffer_count, launch->size_count});
    for (size_t i = 0; i < launch->buffer_count; ++i) words.push_back(numberOf(launch->buffers[i]));
    words.insert(words.end(), launch->sizes, launch->sizes + launch->size_count);
    queue->launcher = launch->kernel->launcher;
  });
}

}  // namespace

const SolRuntimePlugin* sol_runtime_plugin() {
  static const SolRuntimePlugin table{
      .header = {sizeof(SolRuntimePlugin), SOL_ABI_VERSION, "ve", SOL_VERSION},
      .open = [](uint32_t index, uint32_t, SolQueue** queue,
                 const SolSink* error) { return guarded(error, [&] { *queue = new SolQueue{Card::of(index)}; }); },
      .close = [](SolQueue* queue) { delete queue; },
      .allocate =
          [](SolQueue* queue, size_t bytes, void** memory, const SolSink* error) {
            return guarded(error, [&] { *memory = std::bit_cast<void*>(queue->card.allocate(bytes)); });
          },
      .release =
          [](SolQueue* queue, void* memory) {
            regardless([&] { queue->finish(); });
            regardless([&] { queue->card.release(numberOf(memory)); });
          },
      .upload =
          [](SolQueue* queue, void* device, const void* host, size_t bytes, const SolSink* error) {
            return guarded(error, [&] {
              queue->finish();
              queue->card.write(numberOf(device), host, bytes);
            });
          },
      .download =
          [](SolQueue* queue, void* host, const void* device, size_t bytes, const SolSink* error) {
            return guarded(error, [&] {
              queue->finish();
              queue->card.read(host, numberOf(device), bytes);
            });
          },
      .load = load,
      .unload =
          [](SolModule* module) {
            regardless([&] { module->card.unload(module->library); });
            delete module;
          },
      .find = find,
      .launch = launch,
      .finish = [](SolQueue* queue, const SolSink* error) { return guarded(error, [&] { queue->finish(); }); },
      .devices = exported<devices>,
  };
  return &table;
}
