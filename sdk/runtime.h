// Owning handles to the objects of a runtime plugin.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "sdk/library.h"

namespace sol {

// Must not outlive the queue that allocated it.
using DeviceMemory = std::unique_ptr<void, std::function<void(void*)>>;

// Null if the table ends before that entry.
template <class Entry>
Entry optionalEntry(const SolRuntimePlugin& runtime, Entry SolRuntimePlugin::* entry) {
  const auto end = reinterpret_cast<const char*>(&(runtime.*entry) + 1) - reinterpret_cast<const char*>(&runtime);
  return static_cast<size_t>(end) <= runtime.header.struct_size ? runtime.*entry : nullptr;
}

inline bool hasOwnMemory(const SolRuntimePlugin& runtime) {
  return optionalEntry(runtime, &SolRuntimePlugin::devices) != nullptr;
}

// A Description with the devices of a runtime whose plugin uses a driver.
inline std::string surveyDevices(const SolRuntimePlugin& runtime, std::string_view request = {}) {
  if (!hasOwnMemory(runtime)) fail(SOL_UNSUPPORTED, "the {} runtime does not list its devices", runtime.header.name);
  return callPlugin(runtime.devices, borrow(request));
}

class Module {
 public:
  Module(const SolRuntimePlugin& runtime, std::string_view image, uint32_t device = 0)
      : runtime_(&runtime), module_(nullptr, runtime.unload) {
    SolModule* module = nullptr;
    callPlugin(runtime.load, device, borrow(image), &module);
    module_.reset(module);
  }

  const SolKernel* find(const char* symbol) const {
    const SolKernel* kernel = nullptr;
    callPlugin(runtime_->find, module_.get(), symbol, &kernel);
    return kernel;
  }

  size_t scratchBytes(const SolKernel* kernel, const int64_t* sizes) const {
    size_t bytes = 0;
    if (const auto entry = optionalEntry(*runtime_, &SolRuntimePlugin::scratch_bytes))
      callPlugin(entry, kernel, sizes, &bytes);
    return bytes;
  }

 private:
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

  DeviceMemory allocateImage(size_t width, size_t height, size_t elementBytes) {
    const auto entry = optionalEntry(*runtime_, &SolRuntimePlugin::allocate_image);
    if (entry == nullptr) fail(SOL_UNSUPPORTED, "the {} runtime has no images", runtime_->header.name);
    void* image = nullptr;
    callPlugin(entry, queue_.get(), width, height, elementBytes, &image);
    return owning(image);
  }

  void upload(void* device, const void* host, size_t bytes) {
    callPlugin(runtime_->upload, queue_.get(), device, host, bytes);
  }

  void download(void* host, const void* device, size_t bytes) {
    callPlugin(runtime_->download, queue_.get(), host, device, bytes);
  }

  void launch(const SolKernel* kernel, void* const* buffers, const int64_t* sizes, void* scratch = nullptr) {
    const SolLaunch launch{sizeof(SolLaunch), kernel, buffers, sizes, scratch};
    callPlugin(runtime_->launch, queue_.get(), &launch);
  }

  void launch(const SolKernel* kernel, std::span<void* const> buffers, std::span<const int64_t> sizes,
              void* scratch = nullptr) {
    const SolLaunch launch{sizeof(SolLaunch), kernel,         buffers.data(), sizes.data(),
                           scratch,           buffers.size(), sizes.size()};
    callPlugin(runtime_->launch, queue_.get(), &launch);
  }

  SolQueue* handle() const { return queue_.get(); }

  void finish() { callPlugin(runtime_->finish, queue_.get()); }

  void follow(void* stream) {
    const auto entry = optionalEntry(*runtime_, &SolRuntimePlugin::follow);
    if (entry == nullptr)
      fail(SOL_UNSUPPORTED, "the {} runtime cannot use a framework's stream", runtime_->header.name);
    callPlugin(entry, queue_.get(), stream);
  }

  // Only after follow().
  void submit() { callPlugin(runtime_->submit, queue_.get()); }

  SolCeilings ceilings() {
    if (optionalEntry(*runtime_, &SolRuntimePlugin::measure) == nullptr) {
      fail(SOL_UNSUPPORTED, "the {} runtime cannot measure its device", runtime_->header.name);
    }
    SolCeilings measured{sizeof(SolCeilings)};
    callPlugin(runtime_->measure, queue_.get(), &measured);
    return measured;
  }

 private:
  DeviceMemory owning(void* memory) const {
    return {memory, [release = runtime_->release, queue = queue_.get()](void* owned) { release(queue, owned); }};
  }

  const SolRuntimePlugin* runtime_;
  std::unique_ptr<SolQueue, void (*)(SolQueue*)> queue_;
};

}  // namespace sol
