// Tensors lie in the device's unified memory. Copies and launches go into one command list, which `finish` runs.
#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <utility>

#include "plugins/devices/gpu/runtime/driver_cache.h"
#include "plugins/devices/level_zero/runtime/api.h"
#include "support/text/quantity.h"

namespace sol::level_zero {
namespace {

constexpr size_t kStagingBytes = 8U << 20U;
constexpr size_t kAlignment = 64;
// Scratch memory and arenas may be that large.
constexpr const char* kBuildFlags = "-ze-opt-greater-than-4GB-buffer-required";

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, ze_result_t (*)(Handle)>;

struct Pipeline : gpu::Pipeline {
  Pipeline(Owned<ze_module_handle_t> module, Owned<ze_kernel_handle_t> kernel)
      : module(std::move(module)), kernel(std::move(kernel)) {}

  Owned<ze_module_handle_t> module;
  Owned<ze_kernel_handle_t> kernel;
  std::mutex mutex;  // The kernel holds its arguments until they are appended.
};

class Stream : public gpu::Stream {
 public:
  Stream(const Api& api, const Adapter& adapter, ze_context_handle_t context)
      : api_(api), queue_(nullptr, api.zeCommandQueueDestroy), list_(nullptr, api.zeCommandListDestroy) {
    const ze_command_queue_desc_t queueWanted{.stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
                                              .ordinal = adapter.queueGroup,
                                              .mode = ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS};
    ze_command_queue_handle_t queue = nullptr;
    check(api.zeCommandQueueCreate(context, adapter.handle, &queueWanted, &queue), "open a queue");
    queue_.reset(queue);
    const ze_command_list_desc_t listWanted{ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC, nullptr, adapter.queueGroup};
    ze_command_list_handle_t list = nullptr;
    check(api.zeCommandListCreate(context, adapter.handle, &listWanted, &list), "open a queue");
    list_.reset(list);
    const ze_host_mem_alloc_desc_t plain{ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC};
    void* staging = nullptr;
    check(api.zeMemAllocHost(context, &plain, kStagingBytes, kAlignment, &staging), "open a queue");
    staging_.reset(static_cast<char*>(staging), std::bind_front(api.zeMemFree, context));
  }

  void upload(void* device, const void* host, size_t bytes) override {
    for (size_t done = 0; done < bytes; done += kStagingBytes) {
      const size_t part = std::min(bytes - done, kStagingBytes);
      char* const room = stage(part);
      std::memcpy(room, static_cast<const char*>(host) + done, part);
      copy(static_cast<char*>(device) + done, room, part);
    }
  }

  void download(void* host, const void* device, size_t bytes) override {
    for (size_t done = 0; done < bytes; done += kStagingBytes) {
      const size_t part = std::min(bytes - done, kStagingBytes);
      char* const room = stage(part);
      copy(room, static_cast<const char*>(device) + done, part);
      finish();
      std::memcpy(static_cast<char*>(host) + done, room, part);
    }
  }

  void dispatch(const std::shared_ptr<gpu::Pipeline>& program, std::span<void* const> buffers,
                std::span<const uint32_t> numbers) override {
    auto& pipeline = static_cast<Pipeline&>(*held_.emplace_back(program));
    const std::scoped_lock lock(pipeline.mutex);
    uint32_t position = 0;
    const auto pass = [&](const auto& value) {
      check(api_.zeKernelSetArgumentValue(pipeline.kernel.get(), position++, sizeof value,
                                          static_cast<const void*>(&value)),
            "run a kernel");
    };
    std::ranges::for_each(buffers, pass);
    std::ranges::for_each(numbers, pass);
    const auto [width, height] = gpu::gridOf(numbers[0]);
    const ze_group_count_t grid{width, height, 1};
    append(api_.zeCommandListAppendLaunchKernel(list_.get(), pipeline.kernel.get(), &grid, nullptr, 0, nullptr));
  }

  // Only SYCL can add to its queues, so the caller waits for the framework's work, and `submit` for this stream's.
  void follow(void* /*stream*/) override {}

  void finish() override {
    if (!std::exchange(hasWork_, false)) return;
    const auto held = std::exchange(held_, {});
    staged_ = 0;
    ze_command_list_handle_t list = list_.get();
    ze_result_t status = api_.zeCommandListClose(list);
    if (status == ZE_RESULT_SUCCESS) status = api_.zeCommandQueueExecuteCommandLists(queue_.get(), 1, &list, nullptr);
    if (status == ZE_RESULT_SUCCESS) status = api_.zeCommandQueueSynchronize(queue_.get(), UINT64_MAX);
    api_.zeCommandListReset(list);
    check(status, "run kernels");
  }

 private:
  char* stage(size_t bytes) {
    if (staged_ + bytes > kStagingBytes) finish();
    return staging_.get() + std::exchange(staged_, staged_ + (bytes + kAlignment - 1) / kAlignment * kAlignment);
  }

  void copy(void* to, const void* from, size_t bytes) {
    append(api_.zeCommandListAppendMemoryCopy(list_.get(), to, from, bytes, nullptr, 0, nullptr));
  }

  // A list keeps no order without barriers.
  void append(ze_result_t status) {
    hasWork_ = true;
    check(status, "record commands");
    check(api_.zeCommandListAppendBarrier(list_.get(), nullptr, 0, nullptr), "record commands");
  }

  const Api& api_;
  std::vector<std::shared_ptr<gpu::Pipeline>> held_;
  std::shared_ptr<char> staging_;
  Owned<ze_command_queue_handle_t> queue_;
  Owned<ze_command_list_handle_t> list_;
  size_t staged_ = 0;
  bool hasWork_ = false;
};

class Device : public gpu::Device {
 public:
  Device(const Api& api, const Adapter& adapter, ze_context_handle_t context)
      : api_(api), adapter_(adapter), context_(context) {}

  gpu::Device& beside(void* stream) override {
    ze_context_handle_t context = contextOf(stream);
    if (context == context_) return *this;
    const std::scoped_lock lock(mutex_);
    std::unique_ptr<Device>& other = others_[context];
    if (!other) other = std::make_unique<Device>(api_, adapter_, context);
    return *other;
  }

  std::unique_ptr<gpu::Stream> openStream() override { return std::make_unique<Stream>(api_, adapter_, context_); }

  void* allocate(size_t bytes) override {
    const ze_device_mem_alloc_desc_t plain{ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC};
    void* memory = nullptr;
    check(api_.zeMemAllocDevice(context_, &plain, bytes, kAlignment, adapter_.handle, &memory),
          "allocate " + bytesText(bytes));
    return memory;
  }

  void release(void* memory) override { api_.zeMemFree(context_, memory); }

  std::shared_ptr<gpu::Pipeline> build(const gpu::ProgramCode& program) override {
    const std::string key = adapter_.builds + program.code;
    std::string complaint;
    const std::string kept = gpu::recall(key);
    Owned<ze_module_handle_t> module(kept.empty() ? nullptr : create(ZE_MODULE_FORMAT_NATIVE, kept, complaint),
                                     api_.zeModuleDestroy);
    if (!module) {
      module.reset(create(ZE_MODULE_FORMAT_IL_SPIRV, program.code, complaint));
      if (!module) fail(SOL_UNAVAILABLE, "Level Zero cannot build a kernel: {:.2000}", complaint);
      if (const std::string binary = binaryOf(module.get()); !binary.empty()) gpu::remember(key, binary);
    }
    const ze_kernel_desc_t wanted{ZE_STRUCTURE_TYPE_KERNEL_DESC, nullptr, 0, "run"};
    ze_kernel_handle_t kernel = nullptr;
    check(api_.zeKernelCreate(module.get(), &wanted, &kernel), "load a kernel");
    auto pipeline =
        std::make_shared<Pipeline>(std::move(module), Owned<ze_kernel_handle_t>(kernel, api_.zeKernelDestroy));
    check(api_.zeKernelSetGroupSize(kernel, program.needs.threads, 1, 1), "load a kernel");
    return pipeline;
  }

 private:
  // Null if the driver cannot build it.
  ze_module_handle_t create(ze_module_format_t format, const std::string& code, std::string& complaint) const {
    const auto* start = reinterpret_cast<const uint8_t*>(code.data());
    const ze_module_desc_t wanted{ZE_STRUCTURE_TYPE_MODULE_DESC, nullptr, format, code.size(), start, kBuildFlags};
    ze_module_handle_t module = nullptr;
    ze_module_build_log_handle_t log = nullptr;
    const ze_result_t status = api_.zeModuleCreate(context_, adapter_.handle, &wanted, &module, &log);
    if (size_t bytes = 0; log != nullptr) {
      api_.zeModuleBuildLogGetString(log, &bytes, nullptr);
      std::string text(bytes, '\0');
      api_.zeModuleBuildLogGetString(log, &bytes, text.data());
      api_.zeModuleBuildLogDestroy(log);
      complaint = text.substr(0, text.find('\0'));
    }
    if (format != ZE_MODULE_FORMAT_NATIVE && status != ZE_RESULT_ERROR_MODULE_BUILD_FAILURE)
      check(status, "build a kernel");
    return status == ZE_RESULT_SUCCESS ? module : nullptr;
  }

  std::string binaryOf(ze_module_handle_t module) const {
    size_t bytes = 0;
    if (api_.zeModuleGetNativeBinary(module, &bytes, nullptr) != ZE_RESULT_SUCCESS) return "";
    std::string binary(bytes, '\0');
    auto* start = reinterpret_cast<uint8_t*>(binary.data());
    return api_.zeModuleGetNativeBinary(module, &bytes, start) == ZE_RESULT_SUCCESS ? binary : "";
  }

  const Api& api_;
  const Adapter& adapter_;
  ze_context_handle_t context_;
  std::mutex mutex_;
  std::map<ze_context_handle_t, std::unique_ptr<Device>> others_;
};

}  // namespace

std::unique_ptr<gpu::Device> openDevice(const Api& api, const Adapter& adapter) {
  const ze_context_desc_t wanted{ZE_STRUCTURE_TYPE_CONTEXT_DESC};
  ze_context_handle_t context = nullptr;
  check(api.zeContextCreate(adapter.driver, &wanted, &context), "open the device");
  return std::make_unique<Device>(api, adapter, context);
}

}  // namespace sol::level_zero
