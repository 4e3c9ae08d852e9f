#include <algorithm>
#include <bit>

#include "plugins/devices/opencl/runtime/api.h"

namespace sol::opencl {
namespace {

bool isProcessor(const Api& api, cl_device_id id) {
  return (api.info<cl_device_type>(id, CL_DEVICE_TYPE) & (CL_DEVICE_TYPE_GPU | CL_DEVICE_TYPE_ACCELERATOR)) == 0;
}

std::string obstacleIn(const Api& api, cl_device_id id) {
  const std::string version = api.text(id, CL_DEVICE_VERSION);
  if (version.starts_with("OpenCL 1.0") || version.starts_with("OpenCL 1.1"))
    return "its driver is older than OpenCL 1.2";
  if (api.info<cl_bool>(id, CL_DEVICE_AVAILABLE) == CL_FALSE) return "its driver says that it is not available";
  if (api.info<cl_bool>(id, CL_DEVICE_COMPILER_AVAILABLE) == CL_FALSE) return "its driver has no compiler";
  if (api.info<size_t>(id, CL_DEVICE_MAX_WORK_GROUP_SIZE) < 128) return "its workgroups have fewer than 128 threads";
  const bool embedded = api.text(id, CL_DEVICE_PROFILE) != "FULL_PROFILE";
  if (embedded && api.text(id, CL_DEVICE_EXTENSIONS).find("cles_khr_int64") == std::string::npos)
    return "it lacks 64-bit integers";
  return "";
}

gpu::Target targetOf(const Api& api, cl_device_id id) {
  gpu::Target target{.model = api.text(id, CL_DEVICE_NAME), .unavailable = obstacleIn(api, id)};
  const bool processor = isProcessor(api, id);
  const cl_uint lanes = api.info<cl_uint>(id, CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT);
  // A kernel with many registers may get far fewer threads than the device's most, and OpenCL says so only afterwards.
  target.limits = {
      .threads = static_cast<int>(std::min<size_t>(api.info<size_t>(id, CL_DEVICE_MAX_WORK_GROUP_SIZE), 256)),
      .sharedBytes = static_cast<int>(std::min<cl_ulong>(api.info<cl_ulong>(id, CL_DEVICE_LOCAL_MEM_SIZE), 1U << 18U)),
      .vector = processor ? static_cast<int>(std::clamp(std::bit_floor(lanes), 4U, 16U)) : 4,
      .float64 = api.info<cl_device_fp_config>(id, CL_DEVICE_DOUBLE_FP_CONFIG) != 0 ? 1 : 0,
      .processor = processor ? 1 : 0};
  if (api.info<cl_bool>(id, CL_DEVICE_IMAGE_SUPPORT) == CL_TRUE) {
    target.textureWidth = static_cast<int>(std::min<size_t>(api.info<size_t>(id, CL_DEVICE_IMAGE2D_MAX_WIDTH), 32768));
    target.textureHeight =
        static_cast<int>(std::min<size_t>(api.info<size_t>(id, CL_DEVICE_IMAGE2D_MAX_HEIGHT), 32768));
  }
  target.architecture = architectureOf(target);
  return target;
}

class Driver : public gpu::Driver {
 public:
  Driver() {
    cl_uint count = 0;
    check(api_.GetPlatformIDs(0, nullptr, &count), "start");
    std::vector<cl_platform_id> platforms(count);
    if (count > 0) check(api_.GetPlatformIDs(count, platforms.data(), nullptr), "start");
    for (cl_platform_id platform : platforms) {
      if (api_.GetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 0, nullptr, &count) != CL_SUCCESS) continue;
      std::vector<cl_device_id> own(count);
      if (api_.GetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, count, own.data(), nullptr) == CL_SUCCESS)
        ids_.insert(ids_.end(), own.begin(), own.end());
    }
    std::ranges::stable_partition(ids_, [&](cl_device_id id) { return !isProcessor(api_, id); });
    for (cl_device_id id : ids_) targets.push_back(targetOf(api_, id));
  }

  std::unique_ptr<gpu::Device> open(size_t index) override { return openDevice(api_, ids_[index], targets[index]); }

 private:
  Api api_;
  std::vector<cl_device_id> ids_;
};

}  // namespace
}  // namespace sol::opencl

const char* const sol::gpu::kRuntimeName = "opencl";

std::unique_ptr<sol::gpu::Driver> sol::gpu::startDriver() { return std::make_unique<opencl::Driver>(); }
