// The loop IR as GLSL. Tensors are reached by buffer device addresses and not by descriptors, so none is too large for
// a binding. The push constants are the addresses of the arguments, and of the flag that kAlarm raises.
#include <algorithm>

#include "plugins/devices/vulkan/shader.h"

namespace sol::vulkan {
namespace {

using gpu::Code;
using gpu::Instruction;
using ir::loop::Fragment;

constexpr const char* kPreamble = R"(#extension GL_EXT_buffer_reference : require
#extension GL_EXT_shader_explicit_arithmetic_types : require
#extension GL_EXT_spirv_intrinsics : require
#define ulong uint64_t
#define long int64_t
#define float2 vec2
#define float4 vec4
#define uint2 uvec2
#define uint4 uvec4
// Signed zeros, infinities and NaN count.
spirv_execution_mode(extensions = ["SPV_KHR_float_controls"], capabilities = [4466], 4461, 32);
)";

// In SPIR-V's own terms, since Debian 12's glslang is older than GL_KHR_cooperative_matrix. toSpirv() completes them.
constexpr const char* kFragments = R"(#pragma use_vulkan_memory_model
#extension GL_KHR_memory_scope_semantics : require
#define MATRIX(bits, rows, columns, use) \
  spirv_type(extensions = ["SPV_KHR_cooperative_matrix"], capabilities = [6022], id = 4456, bits, 3, rows, columns, use)
#define Left MATRIX(16, {0}, {2}, 0)
#define Right MATRIX(16, {2}, {1}, 1)
#define Sums MATRIX(32, {0}, {1}, 2)
spirv_instruction(id = 4457) Left loadLeft(spirv_by_reference float16_t at, int order, int pitch, spirv_literal int how);
spirv_instruction(id = 4457) Right loadRight(spirv_by_reference float16_t at, int order, int pitch, spirv_literal int how);
spirv_instruction(id = 4458) void storeSums(spirv_by_reference float at, Sums sums, int order, int pitch, spirv_literal int how);
spirv_instruction(id = 4459) Sums multiply(Left a, Right b, Sums c);
spirv_instruction(id = 80) Sums sumsOf(float x);
#define BY_ROWS 0
#define BY_COLUMNS 1
#define NON_PRIVATE 32
)";

// Older versions of lavapipe end each loop after one turn, silently, once a thread's loops have taken 65535 together.
// This last loop detects that, and raises a flag for the runtime.
constexpr const char* kAlarm = R"(  uint turns = 0u;
  while (turns < alarm.two) ++turns;
  if (turns != 2u) alarm.raised = 1u;
)";

class Glsl : public gpu::Source {
 public:
  using Source::Source;

  std::string text() const {
    const gpu::Limits& needs = request.part.needs;
    std::string text = fmt::format("#version 460\n{}", kPreamble);
    if (needs.subgroup != 0) text += "#extension GL_KHR_shader_subgroup_shuffle : require\n";
    if (needs.mmaM != 0) text += fmt::format(kFragments, needs.mmaM, needs.mmaN, needs.mmaK);
    text += fmt::format("layout(local_size_x = {}) in;\n", needs.threads);
    std::set<std::string> views;
    std::set<std::string> buffers;
    for (const Instruction& in : program.instructions) {
      if ((in.code != Code::Load && in.code != Code::Store) || in.buffer <= ir::loop::kShared) continue;
      views.insert(
          fmt::format("layout(buffer_reference, std430, buffer_reference_align = {}) {}buffer {} {{ {} at[]; }};\n",
                      bytesOf(in.dtype) * in.lanes, isInput(in) ? "readonly " : "", viewOf(in), storedType(in)));
      buffers.insert(fmt::format("  {0} {1} = {0}(launch.address{2});\n", viewOf(in), arrayOf(in),
                                 in.buffer == ir::loop::kScratch ? program.buffers() : in.buffer));
    }
    text += fmt::format("{}", fmt::join(views, ""));
    // With no arrays, whose types and strides glslang would give to shared arrays of the same length.
    text += "layout(buffer_reference, std430) readonly buffer Launch {";
    for (int i = 0; i <= program.buffers(); ++i) text += fmt::format(" ulong address{};", i);
    text += " uint groups; uint turn;";
    for (int i = 0; i < request.symbols; ++i) text += fmt::format(" uint size{};", i);
    text +=
        " };\n"
        "layout(buffer_reference, std430) buffer Alarm { uint two; uint raised; };\n"
        "layout(push_constant) uniform Constants { Launch launch; Alarm alarm; };\n";
    for (size_t i = 0; const auto& [dtype, length] : program.shared)
      text += fmt::format("shared {} shared{}[{}];\n", sharedType(dtype), i++, length);
    text +=
        "void main() {\n"
        "  uint group = gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x;\n"
        "  if (group >= launch.groups) return;\n"
        "  uint turn = launch.turn;\n";
    text += needs.subgroup == 0
                ? "  uint thread = gl_LocalInvocationID.x;\n"
                : fmt::format("  uint thread = gl_SubgroupID * {}u + gl_SubgroupInvocationID;\n", needs.subgroup);
    for (int i = 0; i < request.symbols; ++i) text += fmt::format("  uint size{0} = launch.size{0};\n", i);
    const bool watches =
        request.limits.processor != 0 && std::ranges::count(program.instructions, Code::Loop, &Instruction::code) > 0;
    return fmt::format("{}{}{}{}}}\n", text, fmt::join(buffers, ""), statements(), watches ? kAlarm : "");
  }

 private:
  std::string converted(std::string_view type, const std::string& x) const override {
    return fmt::format("{}({})", type, x);
  }

  std::string reinterpreted(DType to, const std::string& x) const override {
    if (bytesOf(to) == 8) return converted(isFloat(to) ? "uint64BitsToDouble" : "doubleBitsToUint64", x);
    return converted(isFloat(to) ? "uintBitsToFloat" : "floatBitsToUint", x);
  }

  bool dividesByReciprocal() const override { return true; }

  std::string literal(DType dtype, const std::string& digits) const override {
    return digits + (dtype == DType::F32 ? "" : dtype == DType::F64 ? "lf" : dtype == DType::U64 ? "ul" : "u");
  }

  std::string laneOf(const std::string& vector, int64_t lane) const override {
    return fmt::format("{}.{}", vector, "xyzw"[lane]);
  }

  // Drivers reorder arithmetic that is not `precise`, and the expanded functions depend on its order.
  std::string declared(const Instruction& in) const override {
    if (in.fragment != Fragment::None)
      return in.fragment == Fragment::A ? "Left" : in.fragment == Fragment::B ? "Right" : "Sums";
    const bool rounds = (in.code == Code::Compute || in.code == Code::Fma) && isFloat(in.dtype) && !isHalf(in.dtype);
    return (rounds ? "precise " : "") + typeOf(in.dtype, in.lanes);
  }

  static std::string storedType(const Instruction& in) {
    if (bytesOf(in.dtype) >= 4) return typeOf(in.dtype, in.lanes);
    return in.lanes > 1 ? fmt::format("u16vec{}", in.lanes) : fmt::format("uint{}_t", 8 * bytesOf(in.dtype));
  }
  static std::string sharedType(DType dtype) { return dtype == DType::F16 ? "float16_t" : typeOf(dtype); }
  std::string viewOf(const Instruction& in) const {
    return fmt::format("{}_{}", isInput(in) ? "Input" : "Memory", storedType(in));
  }

  static std::string arrayOf(const Instruction& in) {
    if (in.buffer <= ir::loop::kShared) return fmt::format("shared{}", ir::loop::kShared - in.buffer);
    return fmt::format("{}_{}", in.buffer == ir::loop::kScratch ? "scratch" : fmt::format("buffer{}", in.buffer),
                       storedType(in));
  }

  static std::string element(const Instruction& in, const std::string& offset) {
    return fmt::format("{}.at[{}{}]", arrayOf(in), offset, in.lanes == 1 ? "" : fmt::format(" / {}u", in.lanes));
  }

  // Shared arrays are of scalars, whose neighbours the driver loads and stores together.
  std::string accessShared(const Instruction& in) const {
    const bool loads = in.code == Code::Load;
    std::vector<std::string> lanes;
    for (int i = 0; i < in.lanes; ++i) {
      lanes.push_back(
          fmt::format("{}[{}{}]", arrayOf(in), operand(in, loads ? 0 : 1), i == 0 ? "" : fmt::format(" + {}u", i)));
      if (loads) continue;
      const std::string value = in.lanes == 1 ? operand(in, 0) : laneOf(operand(in, 0), i);
      lanes.back() += " = " + (in.dtype == DType::F16 ? converted("float16_t", value) : value);
    }
    const std::string all = fmt::format("{}", fmt::join(lanes, loads ? ", " : "; "));
    return loads && in.lanes > 1 ? converted(typeOf(in.dtype, in.lanes), all) : all;
  }

  std::string access(const Instruction& in) const {
    if (in.buffer <= ir::loop::kShared) return accessShared(in);
    if (in.code == Code::Store) {
      const std::string value = toMemory(in.dtype, operand(in, 0));
      return fmt::format("{} = {}", element(in, operand(in, 1)),
                         bytesOf(in.dtype) < 4 ? converted(storedType(in), value) : value);
    }
    const std::string loaded = element(in, operand(in, 0));
    if (in.lanes == 1) return fromMemory(in.dtype, loaded);
    return isHalf(in.dtype) ? converted(typeOf(in.dtype, in.lanes), loaded) : loaded;
  }

  std::string special(const Instruction& in) const override {
    const auto x = [&](size_t i) { return operand(in, i); };
    switch (in.code) {
      case Code::Compute:
        return in.op == ir::Op::Abs ? converted("abs", x(0)) : converted("unpackHalf2x16", x(0)) + ".x";
      case Code::Fma:
        // A driver that has none for float64 may reorder the parts of an fma() that it has split.
        if (in.dtype == DType::F64) return fmt::format("{} * {} + {}", x(0), x(1), x(2));
        return fmt::format("fma({}, {}, {})", x(0), x(1), x(2));
      case Code::Shuffle: return fmt::format("subgroupShuffleXor({}, {}u)", x(0), in.immediate);
      case Code::Barrier: return "barrier()";
      case Code::Load:
      case Code::Store: return access(in);
      case Code::Splat: return converted("sumsOf", x(0));
      case Code::Mma: return fmt::format("multiply({}, {}, {})", x(0), x(1), x(2));
      case Code::LoadFragment:
        return fmt::format("load{}({}[{}], {}, {}, NON_PRIVATE)", declared(in), arrayOf(in), x(0),
                           (in.fragment == Fragment::A) != in.alongK ? "BY_COLUMNS" : "BY_ROWS", in.immediate);
      case Code::StoreFragment:
        return fmt::format("storeSums({}[{}], {}, BY_ROWS, {}, NON_PRIVATE)", arrayOf(in), x(1), x(0), in.immediate);
      default: fail(SOL_INTERNAL, "a program has an instruction that the Vulkan plugin lacks");
    }
  }
};

}  // namespace

std::string toGlsl(const gpu::Request& request) { return Glsl(request).text(); }

}  // namespace sol::vulkan
