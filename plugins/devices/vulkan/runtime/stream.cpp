// Uploads, then launches, then a download go to the device as one submission.
//
// A launch's addresses, sizes and count of workgroups all lie in memory. So the commands depend only on the sequence of
// pipelines: they are recorded once, and serve again whatever the tensors and their sizes.
#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "plugins/devices/vulkan/runtime/device.h"

namespace sol::vulkan {
namespace {

constexpr size_t kLeastStagingBytes = 1U << 16U;
constexpr size_t kMostStagingBytes = 32U << 20U;
constexpr size_t kArgumentBytes = 1U << 18U;
constexpr size_t kMostRecordings = 64;
// Every device allows this many workgroups along each axis.
constexpr uint32_t kMostGroups = 65535;
// Of a VkDispatchIndirectCommand, which starts each launch's arguments.
constexpr size_t kCountBytes = 16;

constexpr size_t aligned(size_t bytes) { return (bytes + 15) / 16 * 16; }

// As in glsl.cpp.
struct Alarm {
  uint32_t two = 2;
  uint32_t raised = 0;
};

class Stream : public gpu::Stream {
 public:
  explicit Stream(Device& device) : device_(device), api_(device.api) {
    const VkCommandPoolCreateInfo pool{VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, nullptr,
                                       VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT, device.adapter.queueFamily};
    check(api_.CreateCommandPool(device.handle, &pool, nullptr, &pool_), "open a queue");
    const VkFenceCreateInfo fence{VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
    check(api_.CreateFence(device.handle, &fence, nullptr, &fence_), "open a queue");
    before_ = newCommands();
    after_ = newCommands();
  }
  ~Stream() override {
    api_.DestroyFence(device_.handle, fence_, nullptr);
    api_.DestroyCommandPool(device_.handle, pool_, nullptr);
  }

  void upload(void* device, const void* host, size_t bytes) override {
    const auto [buffer, offset] = device_.locate(device, bytes);
    if (!pending_.launches.empty()) finish();
    for (size_t done = 0; done < bytes; done += kMostStagingBytes) {
      const size_t part = std::min(bytes - done, kMostStagingBytes);
      const size_t start = stage(part);
      std::memcpy(staging_->mapped + start, static_cast<const char*>(host) + done, part);
      pending_.uploads.push_back({staging_->handle, buffer, {start, offset + done, part}});
    }
  }

  void download(void* host, const void* device, size_t bytes) override {
    const auto [buffer, offset] = device_.locate(device, bytes);
    for (size_t done = 0; done < bytes; done += kMostStagingBytes) {
      const size_t part = std::min(bytes - done, kMostStagingBytes);
      const size_t start = stage(part);
      pending_.downloads.push_back({buffer, staging_->handle, {offset + done, start, part}});
      finish();
      std::memcpy(static_cast<char*>(host) + done, staging_->mapped + start, part);
    }
  }

  void dispatch(const std::shared_ptr<gpu::Pipeline>& pipeline, std::span<void* const> buffers,
                std::span<const uint32_t> numbers) override {
    if (!arguments_) {
      alarmMemory_ = std::make_unique<Buffer>(device_, sizeof(Alarm), true);
      alarm_ = new (alarmMemory_->mapped) Alarm;
      written_ = std::make_unique<Buffer>(device_, kArgumentBytes, true);
      arguments_ = std::make_unique<Buffer>(device_, kArgumentBytes, false);
    }
    const size_t bytes = aligned(kCountBytes + buffers.size_bytes() + numbers.size_bytes());
    if (bytes > kArgumentBytes) fail(SOL_UNSUPPORTED, "a kernel has {} buffers, which are too many", buffers.size());
    if (pending_.argumentBytes + bytes > kArgumentBytes) finish();
    const uint32_t rows = (numbers[0] + kMostGroups - 1) / kMostGroups;
    const VkDispatchIndirectCommand count{(numbers[0] + rows - 1) / rows, rows, 1};
    char* const start = written_->mapped + pending_.argumentBytes;
    std::memcpy(start, &count, sizeof count);
    std::memcpy(start + kCountBytes, static_cast<const void*>(buffers.data()), buffers.size_bytes());
    std::memcpy(start + kCountBytes + buffers.size_bytes(), numbers.data(), numbers.size_bytes());
    pending_.launches.push_back({std::static_pointer_cast<Pipeline>(pipeline), pending_.argumentBytes});
    pending_.argumentBytes += bytes;
  }

  void finish() override {
    const Work work = std::exchange(pending_, {});
    std::vector<VkCommandBuffer> commands;
    if (!work.uploads.empty()) commands.push_back(recordCopies(before_, work.uploads));
    if (!work.launches.empty()) commands.push_back(recordingOf(work));
    if (!work.downloads.empty()) commands.push_back(recordCopies(after_, work.downloads));
    if (commands.empty()) return;
    check(api_.ResetFences(device_.handle, 1, &fence_), "run kernels");
    device_.submit(commands, fence_);
    check(api_.WaitForFences(device_.handle, 1, &fence_, VK_TRUE, UINT64_MAX), "run kernels");
    api_.requireValid();
    if (alarm_ != nullptr && std::exchange(alarm_->raised, 0) != 0) {
      fail(SOL_UNSUPPORTED,
           "{} has cut a kernel short, because it ends a thread's loops after 65535 turns; a newer Mesa does not",
           device_.adapter.target.model);
    }
  }

 private:
  struct Copy {
    VkBuffer from;
    VkBuffer to;
    VkBufferCopy region;
  };
  struct Launch {
    std::shared_ptr<Pipeline> pipeline;
    size_t arguments;
  };
  struct Work {
    std::vector<Copy> uploads;
    std::vector<Launch> launches;
    std::vector<Copy> downloads;
    size_t stagedBytes = 0;
    size_t argumentBytes = 0;
  };

  // Returns where the room for these bytes starts.
  size_t stage(size_t bytes) {
    const size_t wanted = pending_.stagedBytes + bytes;
    if (!staging_ || wanted > staging_->bytes) {
      if (staging_) finish();
      const size_t size = std::clamp(std::bit_ceil(wanted), kLeastStagingBytes, kMostStagingBytes);
      if (!staging_ || size > staging_->bytes) staging_ = std::make_unique<Buffer>(device_, size, true);
    }
    return std::exchange(pending_.stagedBytes, aligned(pending_.stagedBytes + bytes));
  }

  VkCommandBuffer newCommands() const {
    const VkCommandBufferAllocateInfo wanted{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr, pool_,
                                             VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
    VkCommandBuffer commands = VK_NULL_HANDLE;
    check(api_.AllocateCommandBuffers(device_.handle, &wanted, &commands), "record commands");
    return commands;
  }

  void begin(VkCommandBuffer commands) const {
    const VkCommandBufferBeginInfo how{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    check(api_.BeginCommandBuffer(commands, &how), "record commands");
  }

  // What follows sees all that came before, in any stream. The device keeps that order without the host.
  void separate(VkCommandBuffer commands) const {
    const VkMemoryBarrier all{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, VK_ACCESS_MEMORY_WRITE_BIT,
                              VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT};
    api_.CmdPipelineBarrier(commands, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT,
                            VK_PIPELINE_STAGE_ALL_COMMANDS_BIT | VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &all, 0, nullptr, 0,
                            nullptr);
  }

  VkCommandBuffer recordCopies(VkCommandBuffer commands, const std::vector<Copy>& copies) const {
    begin(commands);
    for (const Copy& copy : copies) {
      api_.CmdCopyBuffer(commands, copy.from, copy.to, 1, &copy.region);
      separate(commands);
    }
    check(api_.EndCommandBuffer(commands), "record commands");
    return commands;
  }

  VkCommandBuffer recordingOf(const Work& work) {
    std::vector<uint64_t> sequence;
    sequence.reserve(work.launches.size());
    for (const Launch& launch : work.launches) sequence.push_back(launch.pipeline->serial);
    if (const auto known = recordings_.find(sequence); known != recordings_.end()) return known->second;
    if (recordings_.size() == kMostRecordings) {
      for (const auto& [old, commands] : std::exchange(recordings_, {}))
        api_.FreeCommandBuffers(device_.handle, pool_, 1, &commands);
    }

    VkCommandBuffer commands = newCommands();
    begin(commands);
    const VkBufferCopy all{0, 0, work.argumentBytes};
    api_.CmdCopyBuffer(commands, written_->handle, arguments_->handle, 1, &all);
    separate(commands);
    const VkMemoryBarrier results{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, VK_ACCESS_SHADER_WRITE_BIT,
                                  VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT};
    for (const Launch& launch : work.launches) {
      if (launch.arguments > 0) {
        api_.CmdPipelineBarrier(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, 0,
                                1, &results, 0, nullptr, 0, nullptr);
      }
      const std::array addresses{arguments_->address + launch.arguments + kCountBytes, alarmMemory_->address};
      api_.CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, launch.pipeline->handle);
      api_.CmdPushConstants(commands, device_.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof addresses,
                            addresses.data());
      api_.CmdDispatchIndirect(commands, arguments_->handle, launch.arguments);
    }
    separate(commands);
    check(api_.EndCommandBuffer(commands), "record commands");
    return recordings_[sequence] = commands;
  }

  Device& device_;
  const Api& api_;
  VkCommandPool pool_ = VK_NULL_HANDLE;
  VkFence fence_ = VK_NULL_HANDLE;
  VkCommandBuffer before_;
  VkCommandBuffer after_;
  std::unique_ptr<Buffer> staging_;
  std::unique_ptr<Buffer> written_;    // The launches' arguments, on the host.
  std::unique_ptr<Buffer> arguments_;  // Their copy on the device.
  std::unique_ptr<Buffer> alarmMemory_;
  Alarm* alarm_ = nullptr;
  std::map<std::vector<uint64_t>, VkCommandBuffer> recordings_;
  Work pending_;
};

}  // namespace

std::unique_ptr<gpu::Stream> Device::openStream() { return std::make_unique<Stream>(*this); }

}  // namespace sol::vulkan
