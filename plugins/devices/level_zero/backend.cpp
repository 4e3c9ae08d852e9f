// The codegen::Vendor for Intel. The code is SPIR-V 1.2, which is the newest that its older drivers read.
#include <cstring>
#include <spirv-tools/libspirv.hpp>

#include "plugins/devices/llvm/simt.h"

namespace sol::gpu {
namespace {

// The driver optimises it again, and instcombine makes integers of widths that SPIR-V lacks.
constexpr const char* kPasses = "function(sroa,early-cse,adce)";

constexpr const char* kThreads = R"(
declare spir_func i64 @_Z12get_local_idj(i32) memory(none)
declare spir_func i64 @_Z12get_group_idj(i32) memory(none)
declare spir_func void @_Z7barrierj(i32) convergent
declare spir_func i32 @_Z27intel_sub_group_shuffle_xorjj(i32, i32) convergent
define i32 @thread() {
  %wide = call spir_func i64 @_Z12get_local_idj(i32 0)
  %x = trunc i64 %wide to i32
  ret i32 %x
}
define i32 @group_x() {
  %wide = call spir_func i64 @_Z12get_group_idj(i32 0)
  %x = trunc i64 %wide to i32
  ret i32 %x
}
define i32 @group_y() {
  %wide = call spir_func i64 @_Z12get_group_idj(i32 1)
  %x = trunc i64 %wide to i32
  ret i32 %x
}
define void @barrier() convergent {
  call spir_func void @_Z7barrierj(i32 1)
  ret void
}
define i32 @shuffle(i32 %value, i32 %bits) convergent {
  %x = call spir_func i32 @_Z27intel_sub_group_shuffle_xorjj(i32 %value, i32 %bits)
  ret i32 %x
}
)";

void startLlvm() {
  SOL_REGISTER_TARGET(SPIRV);
  codegen::setOption("-spirv-ext=+SPV_INTEL_subgroups");
}

// Drivers do not validate SPIR-V themselves.
void requireValid(const std::string& code) {
  std::vector<uint32_t> words(code.size() / sizeof(uint32_t));
  std::memcpy(words.data(), code.data(), words.size() * sizeof(uint32_t));
  std::string fault;
  spvtools::SpirvTools tools(SPV_ENV_UNIVERSAL_1_2);
  tools.SetMessageConsumer(
      [&](spv_message_level_t, const char*, const spv_position_t&, const char* text) { fault = text; });
  if (!tools.Validate(words)) fail(SOL_INTERNAL, "LLVM has made bad SPIR-V: {:.1000}", fault);
}

Emitted emit(const Request& request) {
  [[maybe_unused]] static const bool started = (startLlvm(), true);
  const Limits& needs = request.part.needs;
  const std::string model = fmt::format(
      "declare !reqd_work_group_size !0 {} spir_kernel void @model()\n!0 = !{{i32 {}, i32 1, i32 1}}\n!1 = !{{i32 {}}}",
      needs.subgroup == 0 ? "" : "!intel_reqd_sub_group_size !1", needs.threads, needs.subgroup);
  const codegen::Vendor vendor{{"spirv64v1.2-unknown-unknown"}, kPasses, model + kThreads};
  Emitted emitted = codegen::emitProgram(request, vendor);
  if (!codegen::isEmulated(request)) requireValid(emitted.code);
  return emitted;
}

std::vector<Target> namedTargets() {
  return {{"Intel Iris Xe", "tgllp", {512, 65536, 16, 4}},
          {"Intel Arc A-series", "dg2", {1024, 65536, 16, 4}},
          {"Intel Data Center GPU Max", "pvc", {1024, 131072, 16, 4, 1}}};
}

}  // namespace

const Backend& backend() {
  static const std::string version = fmt::format("{} (LLVM {})", SOL_VERSION, codegen::llvmVersion());
  static const Backend own{"intel", version, namedTargets(), {codegen::kEmulated}, emit};
  return own;
}

}  // namespace sol::gpu
