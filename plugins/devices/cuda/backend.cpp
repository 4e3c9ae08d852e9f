#include "plugins/devices/cuda/limits.h"
#include "plugins/devices/cuda/ptx.h"

namespace sol::gpu {
namespace {

void startLlvm() {
  SOL_REGISTER_TARGET(NVPTX);
  codegen::setOption("-nvptx-short-ptr");  // Addresses in shared memory then take one register.
}

// When ptxas, from 12.8 to 13.4 at least, merges mul.hi with a 64-bit subtraction, it loses the borrow of a subtrahend
// that is 0. It leaves mad.hi alone.
std::string withoutHighProducts(std::string ptx) {
  const std::string_view product = "mul.hi.u32";
  for (size_t at = ptx.find(product); at != std::string::npos; at = ptx.find(product, at)) {
    ptx.replace(at, product.size(), "mad.hi.u32");
    ptx.insert(ptx.find(';', at), ", 0");
  }
  return ptx;
}

// The code is PTX and a null, and then perhaps a cubin, which spares the driver its own compile.
Emitted emit(const Request& request) {
  [[maybe_unused]] static const bool started = (startLlvm(), true);
  Emitted emitted = codegen::emitProgram(request, cuda::vendorFor(request));
  if (codegen::isEmulated(request)) return {emitted.source, '\0' + emitted.code};
  if (emitted.code.find("sub.s64") != std::string::npos || emitted.code.find("neg.s64") != std::string::npos)
    emitted.source = emitted.code = withoutHighProducts(emitted.code);
  // A profiler then shows the name that sol.explain does.
  const std::string_view entry = ".entry run(";
  std::string name = "sol_" + request.symbol.substr(0, 9);
  std::erase_if(name, [](unsigned char letter) { return letter != '_' && std::isalnum(letter) == 0; });
  emitted.code.replace(emitted.code.find(entry), entry.size(), fmt::format(".entry {}(", name));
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

// The shared memory is from the table of compute capabilities in NVIDIA's programming guide.
Features featuresOf(const Limits& limits) {
  const bool isLarge = limits.isa == 90 || limits.isa / 10 == 10;
  const int kibibytes = limits.isa < 80 ? 64 : isLarge ? 227 : limits.isa == 80 || limits.isa == 87 ? 163 : 99;
  return {.wideVectors = true,
          .narrowsFloat16 = true,
          .narrowsBFloat = limits.isa >= 80,
          .approximates = true,
          .mostSharedBytes = kibibytes << 10,
          .libraryFinishes = true};
}

std::string version() {
  const std::string toolkit = cuda::toolkitVersion();
  return fmt::format("{} (LLVM {}; {})", SOL_VERSION, codegen::llvmVersion(),
                     toolkit.empty() ? "no CUDA Toolkit" : toolkit);
}

}  // namespace

const Backend& backend() {
  static const Backend own{"nvidia", version(), namedTargets(), {codegen::kEmulated, "no-cubin", kWideOffsets},
                           emit,     featuresOf};
  return own;
}

}  // namespace sol::gpu
