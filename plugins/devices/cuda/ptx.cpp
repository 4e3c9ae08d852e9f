// The codegen::Vendor for NVIDIA, which compiles to PTX. The fragments are those of mma.m16n8k16, and for TF32 of
// mma.m16n8k8.
#include "plugins/devices/cuda/ptx.h"

namespace sol::cuda {
namespace {

using codegen::FragmentLayout;

// Without a minimum of blocks per SM, ptxas spills registers to raise the occupancy.
constexpr const char* kModel = R"(declare ptx_kernel void @model() "nvvm.minctasm"="1" )";

constexpr const char* kThreads = R"(
define i32 @thread() {
  %x = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  ret i32 %x
}
define i32 @group_x() {
  %x = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  ret i32 %x
}
define i32 @group_y() {
  %x = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.y()
  ret i32 %x
}
define void @barrier() convergent {
  call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)
  ret void
}
define i32 @shuffle(i32 %value, i32 %bits) convergent {
  %x = call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 -1, i32 %value, i32 %bits, i32 31)
  ret i32 %x
}
define void @await_copies() {
  call void @llvm.nvvm.cp.async.wait.all()
  ret void
}
define void @commit_copies() {
  call void @llvm.nvvm.cp.async.commit.group()
  ret void
}
define float @exp2(float %x) {
  %y = call float @llvm.nvvm.ex2.approx.ftz.f32(float %x)
  ret float %y
}
define float @reciprocal(float %x) {
  %y = call float @llvm.nvvm.rcp.approx.ftz.f(float %x)
  ret float %y
}
define <2 x i16> @narrow_bf16(float %low, float %high) {
  %pair = call <2 x bfloat> @llvm.nvvm.ff2bf16x2.rn(float %high, float %low)
  %bits = bitcast <2 x bfloat> %pair to <2 x i16>
  ret <2 x i16> %bits
}
)";

std::string waits() {
  std::string text;
  for (int groups = 1; groups <= 4; ++groups) {
    text += fmt::format(
        "\ndefine void @await_all_but{0}() {{\n  call void @llvm.nvvm.cp.async.wait.group(i32 {0})\n"
        "  ret void\n}}",
        groups);
  }
  return text;
}

// cp.async. Only copies of 16 bytes can bypass the L1 cache.
std::string copy(int bytes) {
  return fmt::format(R"(
define void @copy{0}(ptr addrspace(3) %to, ptr addrspace(1) %from, i32 %filled) {{
  call void @llvm.nvvm.cp.async.{1}.shared.global.{0}.s(ptr addrspace(3) %to, ptr addrspace(1) %from, i32 %filled)
  ret void
}})",
                     bytes, bytes == 16 ? "cg" : "ca");
}

// Packs the `count` members of the struct %name into the vector %name<count>.
std::string packed(const char* name, int count, const char* type) {
  const std::string whole = fmt::format("{{{}}}", fmt::join(std::vector<std::string>(count, type), ", "));
  std::string text;
  for (int i = 0; i < count; ++i) {
    text += fmt::format(
        "  %{0}.{1} = extractvalue {2} %{0}, {1}\n  %{0}{3} = insertelement <{4} x {5}> {6}, {5} %{0}.{1}, i32 {1}\n",
        name, i, whole, i + 1, count, type, i == 0 ? "poison" : fmt::format("%{}{}", name, i));
  }
  return text;
}

// Each lane gives ldmatrix the address of one row of eight: lane % rows, in the half that the lane's bit `half` says.
std::string load(const char* name, int blocks, bool across, int rows, int half) {
  return fmt::format(R"(
define <{1} x i16> @{0}(ptr addrspace(3) %start, i32 %pitch) convergent {{
  %lane = call i32 @thread()
  %low = and i32 %lane, {5}
  %bit = and i32 %lane, {7}
  %high = lshr i32 %bit, 1
  %row = or i32 %low, %high
  %first = mul i32 %row, %pitch
  %side = and i32 %lane, {6}
  %near = icmp eq i32 %side, 0
  %column = select i1 %near, i32 0, i32 8
  %offset = add i32 %first, %column
  %at = getelementptr i16, ptr addrspace(3) %start, i32 %offset
  %r = call {{{3}}} @llvm.nvvm.ldmatrix.sync.aligned.m8n8.x{2}{4}.b16.p3(ptr addrspace(3) %at)
{8}  %all = bitcast <{2} x i32> %r{2} to <{1} x i16>
  ret <{1} x i16> %all
}})",
                     name, 2 * blocks, blocks, fmt::join(std::vector<std::string>(blocks, "i32"), ", "),
                     across ? ".trans" : "", rows - 1, half, blocks == 4 && across ? 16 : 0,
                     packed("r", blocks, "i32"));
}

// One mma for each entry of `steps`, which names the registers of %a and %b that it takes.
std::string multiply(const char* dtype, const char* instruction, const char* registerType,
                     const std::vector<std::vector<const char*>>& steps) {
  const bool single = std::string_view(dtype) == "f32";
  const auto vector = [&](int registers) {
    return single ? fmt::format("<{} x float>", registers) : fmt::format("<{} x i16>", 2 * registers);
  };
  std::string text = fmt::format("\ndefine <4 x float> @multiply_{}({} %a, {} %b, <4 x float> %c) convergent {{\n",
                                 dtype, vector(4), vector(2));
  for (const auto& [name, count] : {std::pair('a', 4), std::pair('b', 2)}) {
    const char* word = single ? "float" : "i32";
    text += fmt::format("  %{0}.all = bitcast {1} %{0} to <{2} x {3}>\n", name, vector(count), count, word);
    for (int i = 0; i < count; ++i) {
      text +=
          fmt::format("  %{0}.{1} = extractelement <{2} x {3}> %{0}.all, i32 {1}\n  %{0}{1} = ", name, i, count, word);
      text += single ? fmt::format("call i32 @llvm.nvvm.f2tf32.rna(float %{}.{})\n", name, i)
                     : fmt::format("bitcast i32 %{}.{} to {}\n", name, i, registerType);
    }
  }
  std::string sums = "c";
  for (const std::vector<const char*>& registers : steps) {
    std::vector<std::string> operands;
    operands.reserve(registers.size() + 4);
    for (const char* name : registers) operands.push_back(fmt::format("{} %{}", registerType, name));
    for (int i = 0; i < 4; ++i) {
      text += fmt::format("  %{0}.in{1} = extractelement <4 x float> %{0}, i32 {1}\n", sums, i);
      operands.push_back(fmt::format("float %{}.in{}", sums, i));
    }
    sums += "d";
    text += fmt::format("  %{} = call {{float, float, float, float}} @llvm.nvvm.mma.{}({})\n", sums, instruction,
                        fmt::join(operands, ", "));
    text += packed(sums.c_str(), 4, "float");
    sums += "4";
  }
  return text + fmt::format("  ret <4 x float> %{}\n}}\n", sums);
}

std::string matrices(int capability) {
  const std::string loads = load("left_along", 4, false, 16, 16) + load("left_across", 4, true, 8, 8) +
                            load("right_along", 2, false, 8, 8) + load("right_across", 2, true, 16, 0);
  // Turing's instruction has half the K.
  if (capability < 80)
    return loads + multiply("f16", "m16n8k8.row.col.f32.f32", "<2 x half>", {{"a0", "a1", "b0"}, {"a2", "a3", "b1"}});
  const std::vector all{"a0", "a1", "a2", "a3", "b0", "b1"};
  return loads + multiply("f16", "m16n8k16.row.col.f32.f32", "<2 x half>", {all}) +
         multiply("bf16", "m16n8k16.row.col.bf16", "i32", {all}) +
         multiply("f32", "m16n8k8.row.col.tf32", "i32", {all});
}

}  // namespace

codegen::Vendor vendorFor(const gpu::Request& request) {
  const int capability = request.limits.isa;
  const gpu::Limits& needs = request.part.needs;
  constexpr FragmentLayout::Origin kGroup{4, 8, 1};
  // The oldest PTX that has all that is used, so that the most drivers can read it. It serves every later GPU.
  return {.processor = {"nvptx64-nvidia-cuda", capability >= 80 ? "sm_80" : "sm_75", "+ptx70"},
          .passes = codegen::kUsualPasses,
          .library = fmt::format("{}\"nvvm.reqntid\"=\"{}\"{}{}{}{}{}{}", kModel, needs.threads, kThreads, waits(),
                                 copy(4), copy(8), copy(16), needs.mmaM == 0 ? "" : matrices(capability)),
          .singles = {FragmentLayout{{kGroup, {1, 4, 1}}, {{0, 0}, {8, 0}, {0, 4}, {8, 4}}},
                      FragmentLayout{{kGroup, {1, 4, 1}}, {{0, 0}, {0, 4}}}},
          .sums = {{kGroup, {1, 4, 2}}, {{0, 0}, {0, 1}, {8, 0}, {8, 1}}},
          .writesText = true};
}

}  // namespace sol::cuda
