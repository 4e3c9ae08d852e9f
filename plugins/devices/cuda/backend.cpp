#include "plugins/devices/cuda/limits.h"
#include "plugins/devices/cuda/ptx.h"

namespace sol::gpu {
namespace {

void startLlvm() {
  SOL_REGISTER_TARGET(NVPTX);
  codegen::setOption("-nvptx-short-ptr");  // Addresses in shared memory then take one register.
}

// The code is PTX and a null, and then perhaps a cubin, which spares the driver its own compile.
Emitted emit(const Request& request) {
  [[maybe_unused]] static const bool started = (startLlvm(), true);
  Emitted emitted = codegen::emitProgram(request, cuda::vendorFor(request));
  if (codegen::isEmulated(request)) return {emitted.source, '\0' + emitted.code};
  const bool assembles = std::ranges::count(request.options, "no-cubin") == 0;
  emitted.code += '\0' + (assembles ? cuda::assemble(emitted.code, request.limits.isa) : "");
  return emitted;
}

std::vector<Target> namedTargets() {
  std::vector<Target> targets;
  for (const int capability : {75, 80, 86, 89, 90, 100, 120})
    targets.push_back(
        {fmt::format("NVIDIA sm_{}", capability), fmt::format("sm_{}", capability), cuda::limitsOf(capability)});
  return targets;
}

std::string version() {
  const std::string toolkit = cuda::toolkitVersion();
  return fmt::format("{} (LLVM {}; {})", SOL_VERSION, codegen::llvmVersion(),
                     toolkit.empty() ? "no CUDA Toolkit" : toolkit);
}

}  // namespace

const Backend& backend() {
  static const Backend own{"nvidia", version(), namedTargets(), {codegen::kEmulated, "no-cubin"}, emit};
  return own;
}

}  // namespace sol::gpu
