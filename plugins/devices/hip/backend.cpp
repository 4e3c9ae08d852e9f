// The codegen::Vendor for AMD. The fragments are those of MFMA's 16 x 16 x 16 and 16 x 16 x 4, or of RDNA 3's WMMA.
#include "plugins/devices/hip/limits.h"
#include "plugins/devices/llvm/simt.h"

namespace sol::gpu {
namespace {

using codegen::FragmentLayout;

// The last pass finds that the kernel needs none of the hidden arguments, some of which need PCIe's atomics.
constexpr const char* kPasses =
    "function(sroa,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,loop-mssa(licm),adce),amdgpu-attributor";

// Every ROCm from 4 on reads version 4 of the code object.
constexpr const char* kThreads = R"(
!llvm.module.flags = !{!0}
!0 = !{i32 1, !"amdhsa_code_object_version", i32 400}
define i32 @thread() {
  %x = call i32 @llvm.amdgcn.workitem.id.x()
  ret i32 %x
}
define i32 @group_x() {
  %x = call i32 @llvm.amdgcn.workgroup.id.x()
  ret i32 %x
}
define i32 @group_y() {
  %x = call i32 @llvm.amdgcn.workgroup.id.y()
  ret i32 %x
}
define void @barrier() convergent {
  fence syncscope("workgroup") release
  call void @llvm.amdgcn.s.barrier()
  fence syncscope("workgroup") acquire
  ret void
}
define i32 @shuffle(i32 %value, i32 %bits) convergent {
  %own = call i32 @thread()
  %other = xor i32 %own, %bits
  %lane = and i32 %other, LAST_LANE
  %address = shl i32 %lane, 2
  %x = call i32 @llvm.amdgcn.ds.bpermute(i32 %address, i32 %value)
  ret i32 %x
}
)";

// The operands come as `given` and the instruction takes them as `taken`.
std::string multiply(const char* dtype, const char* instruction, const char* given, const char* taken, bool mfma) {
  return fmt::format(R"(
define {4} @multiply_{0}({2} %left, {2} %right, {4} %c) convergent {{
  %a = bitcast {2} %left to {3}
  %b = bitcast {2} %right to {3}
  %d = call {4} @llvm.amdgcn.{1}({3} %a, {3} %b, {4} %c{5})
  ret {4} %d
}})",
                     dtype, instruction, given, taken, mfma ? "<4 x float>" : "<8 x float>",
                     mfma ? ", i32 0, i32 0, i32 0" : "");
}

// `count` elements that lie `step` apart along one axis.
std::vector<std::array<int, 2>> line(size_t axis, int count, int step = 1) {
  std::vector<std::array<int, 2>> elements(count);
  for (int i = 0; i < count; ++i) elements[i].at(axis) = i * step;
  return elements;
}

codegen::Vendor vendorFor(const Request& request) {
  const int generation = request.limits.isa;
  std::string threads = kThreads;
  threads.replace(threads.find("LAST_LANE"), 9, std::to_string(hip::limitsOf(generation).subgroup - 1));
  codegen::Vendor vendor{{"amdgcn-amd-amdhsa", fmt::format("gfx{:x}", generation)},
                         kPasses,
                         fmt::format("declare amdgpu_kernel void @model() \"amdgpu-flat-work-group-size\"=\"{0},{0}\" "
                                     "\"uniform-work-group-size\"=\"true\"{1}",
                                     request.part.needs.threads, threads)};
  constexpr FragmentLayout::Origin kSixteenth{1, 16, 1};
  if (hip::hasMfma(generation)) {
    vendor.library += multiply("f16", "mfma.f32.16x16x16f16", "<4 x i16>", "<4 x half>", true) +
                      multiply("bf16", "mfma.f32.16x16x16bf16.1k", "<4 x i16>", "<4 x i16>", true) +
                      multiply("f32", "mfma.f32.16x16x4f32", "<1 x float>", "float", true);
    vendor.halves.fill({{kSixteenth, {16, 4, 4}}, line(1, 4)});
    vendor.singles.fill({{kSixteenth, {16, 4, 1}}, line(1, 1)});
    vendor.sums = {{FragmentLayout::Origin{16, 4, 4}, kSixteenth}, line(0, 4)};
  } else if (hip::hasWmma(generation)) {
    vendor.library += multiply("f16", "wmma.f32.16x16x16.f16.v8f32.v16f16", "<16 x i16>", "<16 x half>", false) +
                      multiply("bf16", "wmma.f32.16x16x16.bf16.v8f32.v16i16", "<16 x i16>", "<16 x i16>", false);
    vendor.halves.fill({{kSixteenth, {1, 1, 0}}, line(1, 16)});
    vendor.sums = {{FragmentLayout::Origin{16, 2, 1}, kSixteenth}, line(0, 8, 2)};
  }
  return vendor;
}

Emitted emit(const Request& request) {
  [[maybe_unused]] static const bool started = (SOL_REGISTER_TARGET(AMDGPU), true);
  Emitted emitted = codegen::emitProgram(request, vendorFor(request));
  if (!codegen::isEmulated(request)) emitted.code = codegen::linkCode(emitted.code);
  return emitted;
}

Features featuresOf(const Limits& /*limits*/) { return {.wideVectors = true, .narrowsFloat16 = true}; }

std::vector<Target> namedTargets() {
  std::vector<Target> targets;
  for (const int generation : {0x90a, 0x942, 0x1030, 0x1100})
    targets.push_back(
        {fmt::format("AMD gfx{:x}", generation), fmt::format("gfx{:x}", generation), hip::limitsOf(generation)});
  return targets;
}

}  // namespace

const Backend& backend() {
  static const std::string version = fmt::format("{} (LLVM {})", SOL_VERSION, codegen::llvmVersion());
  static const Backend own{"amd", version, namedTargets(), {codegen::kEmulated, kWideOffsets}, emit, featuresOf};
  return own;
}

}  // namespace sol::gpu
