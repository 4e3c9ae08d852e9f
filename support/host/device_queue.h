// Owning handles to the objects of a runtime plugin.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "support/host/plugin_library.h"

namespace sol {

// Must not outlive the queue that allocated it.
using DeviceMemory = std::unique_ptr<void, std::function<void(void*)>>;

inline bool hasOwnMemory(const SolRuntimePlugin& runtime) { return SOL_HAS_ENTRY(&runtime, devices); }

// A Description with the devices of a runtime whose plugin uses a driver.
inline std::string surveyDevices(const SolRuntimePlugin& runtime, std::string_view request = {}) {
  if (!hasOwnMemory(runtime)) fail(SOL_UNSUPPORTED, "the {} runtime does not list its devices", runtime.header.name);
  return callPlugin(runtime.devices, borrow(request));
}

class Module {
 public:
  Module(const SolRuntimePlugin& runtime, std::string_view binary, uint32_t device = 0)
      : runtime_(&runtime), module_(nullptr, runtime.unload) {
    SolModule* module = nullptr;
    callPlugin(runtime.load, device, borrow(binary), &module);
    module_.reset(module);
  }

  const SolKernel* find(const char* symbol) const {
    const SolKernel* kernel = nullptr;
    callPlugin(runtime_->find, module_.get(), symbol, &kernel);
    return kernel;
  }

 private:
  void require(bool entry, std::string_view otherwise) const {
    if (!entry) fail(SOL_UNSUPPORTED, "the {} runtime {}", runtime_->header.name, otherwise);
  }

  const SolRuntimePlugin* runtime_;
  std::unique_ptr<SolModule, void (*)(SolModule*)> module_;
};

class Queue {
 public:
  Queue(const SolRuntimePlugin& runtime, uint32_t threads, uint32_t device = 0)
      : runtime_(&runtime), queue_(nullptr, runtime.close) {
    SolQueue* queue = nullptr;
    callPlugin(runtime.open, device, threads, &queue);
    queue_.reset(queue);
  }

  DeviceMemory allocate(size_t bytes) {
    void* memory = nullptr;
    callPlugin(runtime_->allocate, queue_.get(), bytes, &memory);
    return owning(memory);
  }

  DeviceMemory allocateTexture(size_t width, size_t height, size_t elementBytes) {
    require(SOL_HAS_ENTRY(runtime_, allocate_image), "has no textures");
    void* texture = nullptr;
    callPlugin(runtime_->allocate_image, queue_.get(), width, height, elementBytes, &texture);
    return owning(texture);
  }

  void upload(void* device, const void* host, size_t bytes) {
    callPlugin(runtime_->upload, queue_.get(), device, host, bytes);
  }

  void download(void* host, const void* device, size_t bytes) {
    callPlugin(runtime_->download, queue_.get(), host, device, bytes);
  }

  void launch(const SolLaunch& launch) { callPlugin(runtime_->launch, queue_.get(), &launch); }

  void launch(const SolKernel* kernel, std::span<void* const> buffers, std::span<const int64_t> sizes) {
    launch({sizeof(SolLaunch), kernel, buffers.data(), sizes.data(), nullptr, buffers.size(), sizes.size()});
  }

  const SolRuntimePlugin& runtime() const { return *runtime_; }
  SolQueue* handle() const { return queue_.get(); }

  void finish() { callPlugin(runtime_->finish, queue_.get()); }

  void follow(void* stream) {
    require(SOL_HAS_ENTRY(runtime_, follow), "cannot use a framework's stream");
    callPlugin(runtime_->follow, queue_.get(), stream);
  }

  // Only after follow().
  void submit() { callPlugin(runtime_->submit, queue_.get()); }

  uint64_t libraryCalls() const {
    return SOL_HAS_ENTRY(runtime_, library_calls) ? runtime_->library_calls(handle()) : 0;
  }

  SolCeilings ceilings() {
    require(SOL_HAS_ENTRY(runtime_, measure), "cannot measure its device");
    SolCeilings measured{sizeof(SolCeilings)};
    callPlugin(runtime_->measure, queue_.get(), &measured);
    return measured;
  }

 private:
  void require(bool entry, std::string_view otherwise) const {
    if (!entry) fail(SOL_UNSUPPORTED, "the {} runtime {}", runtime_->header.name, otherwise);
  }

  DeviceMemory owning(void* memory) const {
    return {memory, [release = runtime_->release, queue = queue_.get()](void* owned) { release(queue, owned); }};
  }

  const SolRuntimePlugin* runtime_;
  std::unique_ptr<SolQueue, void (*)(SolQueue*)> queue_;
};

}  // namespace sol
