#include <nvml.h>

#include <bit>
#include <map>
#include <mutex>

#include "plugins/devices/cuda/limits.h"
#include "plugins/devices/cuda/runtime/api.h"
#include "support/text/quantity.h"

namespace sol::cuda {
namespace {

class Device : public gpu::Device {
 public:
  Device(const Api& api, CUdevice device, const std::string& model) : api_(api), context_{api, nullptr} {
    api.check(api.cuDevicePrimaryCtxRetain(&context_.handle, device), "open " + model);
  }

  std::unique_ptr<gpu::Stream> openStream() override { return cuda::openStream(context_); }

  void* allocate(size_t bytes) override {
    const Current current(context_);
    CUdeviceptr memory = 0;
    api_.check(api_.cuMemAlloc(&memory, bytes), "allocate " + bytesText(bytes));
    return std::bit_cast<void*>(memory);
  }

  void release(void* memory) override {
    const Current current(context_);
    api_.cuCtxSynchronize();
    api_.cuMemFree(std::bit_cast<CUdeviceptr>(memory));
  }

  std::shared_ptr<gpu::Pipeline> build(const gpu::ProgramCode& program) override {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<Pipeline>& pipeline = pipelines_[program.code];
    if (!pipeline) pipeline = std::make_shared<Pipeline>(context_, program);
    return pipeline;
  }

 private:
  const Api& api_;
  Context context_;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Pipeline>> pipelines_;  // By their code.
};

// The management library, which sees a GPU's load without opening it.
struct Nvml {
  Nvml() {
    if (nvmlInit() != NVML_SUCCESS) fail(SOL_UNAVAILABLE, "NVML cannot start");
  }

  const gpu::VendorLibrary library{{"libnvidia-ml.so.1"}, "SOL_NVML_LIBRARY", ""};
  SOL_VENDOR_FUNCTION(nvmlDeviceGetComputeMode)
  SOL_VENDOR_FUNCTION(nvmlDeviceGetHandleByUUID)
  SOL_VENDOR_FUNCTION(nvmlDeviceGetMemoryInfo)
  SOL_VENDOR_FUNCTION(nvmlDeviceGetUtilizationRates)
  SOL_VENDOR_FUNCTION(nvmlInit)
};

class Driver : public gpu::Driver {
 public:
  Driver() {
    int count = 0;
    api_.check(api_.cuDeviceGetCount(&count), "list its devices");
    devices_.resize(count);
    for (int i = 0; i < count; ++i) {
      api_.check(api_.cuDeviceGet(&devices_[i], i), "list its devices");
      targets.push_back(targetOf(devices_[i]));
    }
  }

  std::unique_ptr<gpu::Device> open(size_t index) override {
    return std::make_unique<Device>(api_, devices_[index], targets[index].model);
  }

  // A GPU counts as busy if a context there would lock its user out, or leave them no memory. NVML reports no load for
  // a MIG instance.
  float loadOf(size_t index) const override try {
    constexpr uint64_t kLeastFreeBytes = uint64_t{2} << 30U;
    static const Nvml nvml;
    const std::string& uuid = targets[index].uuid;
    nvmlDevice_t handle = nullptr;
    const auto finds = [&](const std::string& name) {
      return nvml.nvmlDeviceGetHandleByUUID(name.c_str(), &handle) == NVML_SUCCESS;
    };
    if (!finds(uuid) && !finds("MIG" + uuid.substr(uuid.find('-')))) return NAN;
    nvmlComputeMode_t mode = NVML_COMPUTEMODE_DEFAULT;
    if (nvml.nvmlDeviceGetComputeMode(handle, &mode) == NVML_SUCCESS && mode != NVML_COMPUTEMODE_DEFAULT) return 1;
    nvmlMemory_t memory{};
    const bool isMeasured = nvml.nvmlDeviceGetMemoryInfo(handle, &memory) == NVML_SUCCESS;
    if (isMeasured && memory.free < std::min<uint64_t>(kLeastFreeBytes, memory.total / 4)) return 1;
    nvmlUtilization_t use{};
    return nvml.nvmlDeviceGetUtilizationRates(handle, &use) == NVML_SUCCESS ? static_cast<float>(use.gpu) / 100 : NAN;
  } catch (const Error&) {
    return NAN;
  }

 private:
  gpu::Target targetOf(CUdevice device) const {
    const auto attribute = [&](CUdevice_attribute which) {
      int value = 0;
      api_.check(api_.cuDeviceGetAttribute(&value, which, device), "list its devices");
      return value;
    };
    std::array<char, 256> name{};
    CUuuid uuid{};
    api_.check(api_.cuDeviceGetName(name.data(), name.size() - 1, device), "list its devices");
    api_.check(api_.cuDeviceGetUuid_v2(&uuid, device), "list its devices");
    const int capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                           attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    gpu::Target target{.model = name.data(),
                       .limits = limitsOf(capability),
                       .uuid = "GPU-" + gpu::uuidText(std::bit_cast<std::array<uint8_t, 16>>(uuid))};
    target.architecture = architectureOf(target);
    if (capability < kOldestCapability) {
      target.unavailable = fmt::format("it is sm_{}, and SOL needs sm_{} or later", capability, kOldestCapability);
    } else if (attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE) == CU_COMPUTEMODE_PROHIBITED) {
      target.unavailable = "its compute mode prohibits all use";
    }
    return target;
  }

  Api api_;
  std::vector<CUdevice> devices_;
};

}  // namespace
}  // namespace sol::cuda

const char* const sol::gpu::kRuntimeName = "nvidia";

std::unique_ptr<sol::gpu::Driver> sol::gpu::startDriver() { return std::make_unique<cuda::Driver>(); }
