// OpenCL gives the host no device addresses, so these are made up: an allocation's number, with an offset in the low
// bits.
#include <bit>
#include <map>
#include <mutex>
#include <utility>

#include "plugins/devices/gpu/runtime/driver_cache.h"
#include "plugins/devices/opencl/runtime/api.h"
#include "support/text/quantity.h"
#include "support/text/text.h"

namespace sol::opencl {
namespace {

constexpr unsigned kOffsetBits = 40;
constexpr std::array<size_t, 3> kOrigin{};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cl_int (*)(Handle)>;

struct Place {
  cl_mem memory = nullptr;
  cl_ulong offset = 0;
  std::array<size_t, 3> texels{};  // Of a texture.
  size_t bytes = 0;
};

struct Pipeline : gpu::Pipeline {
  Pipeline(Owned<cl_kernel> kernel, const gpu::ProgramCode& program)
      : kernel(std::move(kernel)), threads(program.needs.threads), textures(program.textures) {}

  Owned<cl_kernel> kernel;
  size_t threads;
  std::vector<uint8_t> textures;
  std::mutex mutex;  // The kernel holds its arguments until it is enqueued.
};

class Device : public gpu::Device {
 public:
  Device(const Api& api, cl_device_id id, const gpu::Target& target) : api(api), id_(id), target_(target) {
    cl_int status = CL_SUCCESS;
    context_ = api.CreateContext(nullptr, 1, &id, nullptr, nullptr, &status);
    check(status, "open " + target.model);
  }

  std::unique_ptr<gpu::Stream> openStream() override;

  Owned<cl_command_queue> newQueue() const {
    cl_int status = CL_SUCCESS;
    Owned<cl_command_queue> queue(api.CreateCommandQueue(context_, id_, 0, &status), api.ReleaseCommandQueue);
    check(status, "open a queue");
    return queue;
  }

  void* allocate(size_t bytes) override {
    if (const auto most = api.info<cl_ulong>(id_, CL_DEVICE_MAX_MEM_ALLOC_SIZE); bytes > most) {
      fail(SOL_UNAVAILABLE, "OpenCL cannot allocate {}: {} allows no more than {} in one piece", bytesText(bytes),
           target_.model, bytesText(most));
    }
    cl_int status = CL_SUCCESS;
    cl_mem memory = api.CreateBuffer(context_, CL_MEM_READ_WRITE, bytes, nullptr, &status);
    check(status, "allocate " + bytesText(bytes));
    return enter({.memory = memory, .bytes = bytes});
  }

  void* allocateTexture(size_t width, size_t height, size_t elementBytes) override {
    if (std::cmp_greater(width, target_.textureWidth) || std::cmp_greater(height, target_.textureHeight)) {
      fail(SOL_UNSUPPORTED,
           "a batch needs a texture of {} x {} texels, past the device's {} x {}; Conv_NoTextureMemory has no such "
           "limit",
           width, height, target_.textureWidth, target_.textureHeight);
    }
    const cl_image_format format{CL_RGBA, static_cast<cl_channel_type>(elementBytes == 2 ? CL_HALF_FLOAT : CL_FLOAT)};
    cl_image_desc shape{};
    shape.image_type = CL_MEM_OBJECT_IMAGE2D;
    shape.image_width = width;
    shape.image_height = height;
    cl_int status = CL_SUCCESS;
    cl_mem texture = api.CreateImage(context_, CL_MEM_READ_WRITE, &format, &shape, nullptr, &status);
    check(status, fmt::format("allocate a texture of {} x {} texels", width, height));
    return enter({texture, 0, {width, height, 1}, width * height * 4 * elementBytes});
  }

  void release(void* memory) override {
    const std::scoped_lock lock(mutex_);
    api.ReleaseMemObject(allocations_.extract(std::bit_cast<uint64_t>(memory) >> kOffsetBits).mapped().memory);
  }

  Place locate(const void* address, size_t bytes) {
    if (address == nullptr && bytes == 0) return {};
    const auto bits = std::bit_cast<uint64_t>(address);
    const std::scoped_lock lock(mutex_);
    const auto found = allocations_.find(bits >> kOffsetBits);
    Place place = found == allocations_.end() ? Place() : found->second;
    place.offset = bits & ((uint64_t{1} << kOffsetBits) - 1);
    const bool whole = place.texels[0] == 0 || bytes == 0 || bytes == place.bytes;
    if (place.memory == nullptr || place.offset + bytes > place.bytes || !whole)
      fail(SOL_INVALID, "{} bytes at {} are not the device's memory", bytes, address);
    return place;
  }

  std::shared_ptr<gpu::Pipeline> build(const gpu::ProgramCode& program) override {
    std::string options = "-cl-std=CL1.2 -w" + program.code.substr(2, program.code.find('\n') - 2);
    const auto abilities = api.info<cl_device_fp_config>(id_, CL_DEVICE_SINGLE_FP_CONFIG);
    // A device that cannot fuse them, as Adreno cannot, imitates fma() slowly.
    if ((abilities & CL_FP_FMA) == 0) options += " -DMULTIPLY_ADD=mad";
    if ((abilities & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0) options += " -cl-fp32-correctly-rounded-divide-sqrt";
    const std::string key = fmt::format("opencl {} {} {} {}", target_.model, api.text(id_, CL_DEVICE_VERSION),
                                        api.text(id_, CL_DRIVER_VERSION), program.code);
    Owned<cl_program> built = fromBinary(gpu::recall(key), options);
    if (!built) {
      built = fromSource(program.code, options);
      // A CPU's driver has its own cache, and would compile the program a second time to hand out a binary.
      const std::string binary = target_.limits.processor != 0 ? "" : binaryOf(built.get());
      if (!binary.empty()) gpu::remember(key, binary);
    }
    cl_int status = CL_SUCCESS;
    Owned<cl_kernel> kernel(api.CreateKernel(built.get(), "run", &status), api.ReleaseKernel);
    check(status, "build a kernel");
    return std::make_shared<Pipeline>(std::move(kernel), program);
  }

  const Api& api;

 private:
  void* enter(const Place& place) {
    const std::scoped_lock lock(mutex_);
    uint64_t number = allocations_.empty() ? 1 : allocations_.rbegin()->first + 1;
    if (number >> (63 - kOffsetBits) != 0) {
      for (number = 1; allocations_.contains(number);) ++number;
    }
    allocations_[number] = place;
    return std::bit_cast<void*>(number << kOffsetBits);
  }

  // Null if the driver does not take it.
  Owned<cl_program> fromBinary(const std::string& binary, const std::string& options) const {
    const auto* bytes = reinterpret_cast<const unsigned char*>(binary.data());
    const size_t size = binary.size();
    Owned<cl_program> program(
        size == 0 ? nullptr : api.CreateProgramWithBinary(context_, 1, &id_, &size, &bytes, nullptr, nullptr),
        api.ReleaseProgram);
    if (program && api.BuildProgram(program.get(), 1, &id_, options.c_str(), nullptr, nullptr) != CL_SUCCESS)
      program.reset();
    return program;
  }

  Owned<cl_program> fromSource(const std::string& source, const std::string& options) const {
    const char* text = source.c_str();
    cl_int status = CL_SUCCESS;
    Owned<cl_program> program(api.CreateProgramWithSource(context_, 1, &text, nullptr, &status), api.ReleaseProgram);
    check(status, "build a kernel");
    status = api.BuildProgram(program.get(), 1, &id_, options.c_str(), nullptr, nullptr);
    if (size_t bytes = 0; status == CL_BUILD_PROGRAM_FAILURE) {
      api.GetProgramBuildInfo(program.get(), id_, CL_PROGRAM_BUILD_LOG, 0, nullptr, &bytes);
      std::string log(bytes, '\0');
      api.GetProgramBuildInfo(program.get(), id_, CL_PROGRAM_BUILD_LOG, bytes, log.data(), nullptr);
      fail(SOL_INTERNAL, "the OpenCL driver refuses a kernel: {}", clipped(log.substr(0, log.find('\0')), 1000));
    }
    check(status, "build a kernel");
    return program;
  }

  std::string binaryOf(cl_program program) const {
    size_t bytes = 0;
    api.GetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof bytes, &bytes, nullptr);
    std::string binary(bytes, '\0');
    char* start = binary.data();
    const bool got = bytes > 0 && api.GetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof start,
                                                     static_cast<void*>(&start), nullptr) == CL_SUCCESS;
    return got ? binary : "";
  }

  cl_device_id id_;
  const gpu::Target& target_;
  cl_context context_;
  std::mutex mutex_;
  std::map<uint64_t, Place> allocations_;
};

class Stream : public gpu::Stream {
 public:
  explicit Stream(Device& device) : device_(device), api_(device.api), queue_(device.newQueue()) {}

  void upload(void* device, const void* host, size_t bytes) override {
    const Place to = device_.locate(device, bytes);
    check(to.texels[0] == 0
              ? api_.EnqueueWriteBuffer(queue_.get(), to.memory, CL_TRUE, to.offset, bytes, host, 0, nullptr, nullptr)
              : api_.EnqueueWriteImage(queue_.get(), to.memory, CL_TRUE, kOrigin.data(), to.texels.data(), 0, 0, host,
                                       0, nullptr, nullptr),
          "copy to the device");
  }

  void download(void* host, const void* device, size_t bytes) override {
    const Place from = device_.locate(device, bytes);
    check(from.texels[0] == 0 ? api_.EnqueueReadBuffer(queue_.get(), from.memory, CL_TRUE, from.offset, bytes, host, 0,
                                                       nullptr, nullptr)
                              : api_.EnqueueReadImage(queue_.get(), from.memory, CL_TRUE, kOrigin.data(),
                                                      from.texels.data(), 0, 0, host, 0, nullptr, nullptr),
          "copy from the device");
  }

  // The queue holds on to the kernel.
  void dispatch(const std::shared_ptr<gpu::Pipeline>& built, std::span<void* const> buffers,
                std::span<const uint32_t> numbers) override {
    auto& pipeline = static_cast<Pipeline&>(*built);
    const std::scoped_lock lock(pipeline.mutex);
    cl_uint position = 0;
    const auto pass = [&](size_t bytes, const void* value) {
      check(api_.SetKernelArg(pipeline.kernel.get(), position++, bytes, value), "run kernels");
    };
    for (size_t i = 0; i < buffers.size(); ++i) {
      const Place place = device_.locate(buffers[i], 0);
      pass(sizeof(cl_mem), static_cast<const void*>(&place.memory));
      if (i >= pipeline.textures.size() || pipeline.textures[i] == 0) pass(sizeof place.offset, &place.offset);
    }
    for (const uint32_t& number : numbers) pass(sizeof number, &number);
    const size_t threads = numbers[0] * pipeline.threads;
    check(api_.EnqueueNDRangeKernel(queue_.get(), pipeline.kernel.get(), 1, nullptr, &threads, &pipeline.threads, 0,
                                    nullptr, nullptr),
          "run kernels");
  }

  void finish() override { check(api_.Finish(queue_.get()), "run kernels"); }

 private:
  Device& device_;
  const Api& api_;
  Owned<cl_command_queue> queue_;
};

std::unique_ptr<gpu::Stream> Device::openStream() { return std::make_unique<Stream>(*this); }

}  // namespace

std::unique_ptr<gpu::Device> openDevice(const Api& api, cl_device_id id, const gpu::Target& target) {
  return std::make_unique<Device>(api, id, target);
}

}  // namespace sol::opencl
