// Owning handles to the objects of a runtime plugin.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "sdk/library.h"

namespace sol {

// Must not outlive the queue that allocated it.
using DeviceMemory = std::unique_ptr<void, std::function<void(void*)>>;

class Module {
 public:
  Module(const SolRuntimePlugin& runtime, std::string_view image)
      : runtime_(&runtime), module_(nullptr, runtime.unload) {
    SolModule* module = nullptr;
    callPlugin(runtime.load, 0U, borrow(image), &module);
    module_.reset(module);
  }

  const SolKernel* find(const char* symbol) const {
    const SolKernel* kernel = nullptr;
    callPlugin(runtime_->find, module_.get(), symbol, &kernel);
    return kernel;
  }

 private:
  const SolRuntimePlugin* runtime_;
  std::unique_ptr<SolModule, void (*)(SolModule*)> module_;
};

class Queue {
 public:
  Queue(const SolRuntimePlugin& runtime, uint32_t threads) : runtime_(&runtime), queue_(nullptr, runtime.close) {
    SolQueue* queue = nullptr;
    callPlugin(runtime.open, 0U, threads, &queue);
    queue_.reset(queue);
  }

  DeviceMemory allocate(size_t bytes) {
    void* memory = nullptr;
    callPlugin(runtime_->allocate, queue_.get(), bytes, &memory);
    return {memory, [release = runtime_->release, queue = queue_.get()](void* owned) { release(queue, owned); }};
  }

  void upload(void* device, const void* host, size_t bytes) {
    callPlugin(runtime_->upload, queue_.get(), device, host, bytes);
  }

  void download(void* host, const void* device, size_t bytes) {
    callPlugin(runtime_->download, queue_.get(), host, device, bytes);
  }

  void launch(const SolKernel* kernel, void* const* buffers, const int64_t* sizes) {
    const SolLaunch launch{sizeof(SolLaunch), kernel, buffers, sizes};
    callPlugin(runtime_->launch, queue_.get(), &launch);
  }

  void finish() { callPlugin(runtime_->finish, queue_.get()); }

  SolCeilings ceilings() {
    if (runtime_->header.struct_size <= offsetof(SolRuntimePlugin, measure) || runtime_->measure == nullptr) {
      fail(SOL_UNSUPPORTED, "the {} runtime cannot measure its device", runtime_->header.name);
    }
    SolCeilings measured{sizeof(SolCeilings)};
    callPlugin(runtime_->measure, queue_.get(), &measured);
    return measured;
  }

 private:
  const SolRuntimePlugin* runtime_;
  std::unique_ptr<SolQueue, void (*)(SolQueue*)> queue_;
};

}  // namespace sol
