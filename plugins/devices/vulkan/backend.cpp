#include "plugins/devices/gpu/compiler.h"
#include "plugins/devices/vulkan/shader.h"

namespace sol::gpu {
namespace {

Emitted emit(const Request& request) {
  std::string source = vulkan::toGlsl(request);
  std::string code = vulkan::toSpirv(source, request.options);
  return {std::move(source), std::move(code)};
}

// Each has no more than the GPU offers with any of its usual drivers.
std::vector<Target> namedTargets() {
  return {{"AMD Radeon RX 7900", "rdna3-7900-linux", {1024, 65536, 64, 4, 1, 16, 16, 16}},
          {"NVIDIA GeForce RTX 3080", "ampere-rtx3080-linux", {1024, 49152, 32, 4, 1, 16, 16, 16}},
          {"Intel Arc A770", "arc-770-linux", {1024, 32768, 32, 4}},
          {"Qualcomm Adreno 740", "adreno-740-android", {256, 32768, 0, 4}}};
}

}  // namespace

const Backend& backend() {
  static const std::string version = fmt::format("{} (glslang {})", SOL_VERSION, vulkan::glslangVersion());
  static const Backend own{"vulkan", version, namedTargets(), {"-g", "-O", "-Os"}, emit};
  return own;
}

}  // namespace sol::gpu
