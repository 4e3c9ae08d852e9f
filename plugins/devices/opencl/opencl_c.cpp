// The last step for OpenCL: a program as OpenCL C 1.2, which the driver builds. The first line has its options, and
// the runtime may define MULTIPLY_ADD.
//
// A buffer comes as an allocation and an offset, since OpenCL has no addresses on the host.
#include <algorithm>

#include "plugins/devices/gpu/compiler.h"

namespace sol::gpu {
namespace {

class OpenClC : public Source {
 public:
  using Source::Source;

  std::string text() const {
    std::string text = fmt::format("// {}\n#pragma OPENCL FP_CONTRACT OFF\n", fmt::join(request.options, " "));
    if (request.part.needs.float64 != 0) text += "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n";
    if (std::ranges::count(program.instructions, Code::Texel, &Instruction::code) > 0)
      text +=
          "constant sampler_t nearest = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP_TO_EDGE | "
          "CLK_FILTER_NEAREST;\n";
    text += "#ifndef MULTIPLY_ADD\n#define MULTIPLY_ADD fma\n#endif\n";
    text += "float widen(ushort bits) { return vload_half(0, (const half*)&bits); }\n";
    text +=
        fmt::format("kernel __attribute__((reqd_work_group_size({}, 1, 1))) void run(\n", request.part.needs.threads);
    for (int i = 0; i < program.buffers(); ++i) {
      const bool input = i < program.inputs;
      const bool texture =
          (input ? request.kernel.inputs()[i] : request.kernel.outputs()[i - program.inputs]).texture > 0;
      text += texture
                  ? fmt::format("    {}_only image2d_t buffer{},\n", input ? "read" : "write", i)
                  : fmt::format("    global {0}char* buffer{1}, ulong buffer{1}_start,\n", input ? "const " : "", i);
    }
    text += "    global char* scratch, ulong scratch_start, uint groups, uint turn";
    for (int i = 0; i < request.symbols; ++i) text += fmt::format(", uint size{}", i);
    text += ") {\n";
    for (size_t i = 0; const auto& [dtype, length] : program.shared)
      text += fmt::format("  local {} shared{}[{}] __attribute__((aligned(64)));\n", typeOf(dtype), i++, length);
    text += "  uint group = get_group_id(0);\n  uint thread = get_local_id(0);\n";
    std::set<std::string> pointers;
    for (const Instruction& in : program.instructions) {
      if ((in.code != Code::Load && in.code != Code::Store) || in.buffer <= ir::loop::kShared) continue;
      pointers.insert(fmt::format("  {0} restrict {1} = ({0})({2} + {2}_start);\n", pointerType(in, 1), arrayOf(in),
                                  argumentOf(in)));
    }
    return fmt::format("{}{}{}}}\n", text, fmt::join(pointers, ""), statements());
  }

 private:
  std::string converted(std::string_view type, const std::string& x) const override {
    return fmt::format("({})({})", type, x);
  }
  std::string reinterpreted(DType to, const std::string& x) const override {
    return fmt::format("as_{}({})", typeOf(to), x);
  }
  std::string laneOf(const std::string& vector, int64_t lane) const override {
    return fmt::format("{}.s{:x}", vector, lane);
  }
  std::string literal(DType dtype, const std::string& digits) const override {
    return digits + (dtype == DType::F32 ? "f" : dtype == DType::F64 ? "" : dtype == DType::U64 ? "ul" : "u");
  }

  static std::string storedType(const Instruction& in, int lanes) {
    if (bytesOf(in.dtype) >= 4 || in.buffer <= ir::loop::kShared) return typeOf(in.dtype, lanes);
    return fmt::format("{}{}", bytesOf(in.dtype) == 1 ? "uchar" : "ushort", lanes == 1 ? "" : std::to_string(lanes));
  }
  std::string pointerType(const Instruction& in, int lanes) const {
    return fmt::format("{} {}{}*", in.buffer <= ir::loop::kShared ? "local" : "global", isInput(in) ? "const " : "",
                       storedType(in, lanes));
  }
  static std::string argumentOf(const Instruction& in) {
    return in.buffer == ir::loop::kScratch ? "scratch" : fmt::format("buffer{}", in.buffer);
  }
  static std::string arrayOf(const Instruction& in) {
    if (in.buffer <= ir::loop::kShared) return fmt::format("shared{}", ir::loop::kShared - in.buffer);
    return fmt::format("{}_{}", argumentOf(in), storedType(in, 1));
  }

  std::string element(const Instruction& in, const std::string& offset) const {
    if (in.lanes == 1) return fmt::format("{}[{}]", arrayOf(in), offset);
    return fmt::format("*({})({} + {})", pointerType(in, in.lanes), arrayOf(in), offset);
  }

  std::string special(const Instruction& in) const override {
    const auto x = [&](size_t i) { return operand(in, i); };
    const bool plain = in.buffer <= ir::loop::kShared || bytesOf(in.dtype) >= 4;
    switch (in.code) {
      case Code::Compute: return fmt::format("{}({})", in.op == Op::Abs ? "fabs" : "widen", x(0));
      case Code::Fma:
        return fmt::format("{}({}, {}, {})", in.dtype == DType::F32 ? "MULTIPLY_ADD" : "fma", x(0), x(1), x(2));
      case Code::Barrier: return "barrier(CLK_LOCAL_MEM_FENCE)";
      case Code::Load:
        if (plain) return element(in, x(0));
        return in.lanes == 1 ? fromMemory(in.dtype, element(in, x(0)))
                             : fmt::format("convert_uint{}({})", in.lanes, element(in, x(0)));
      case Code::Store: return fmt::format("{} = {}", element(in, x(1)), plain ? x(0) : toMemory(in.dtype, x(0)));
      case Code::Texel:
        return fmt::format("read_imagef({}, nearest, (int2)((int){}, (int){}))", argumentOf(in), x(0), x(1));
      case Code::StoreTexel:
        return fmt::format("write_imagef({}, (int2)((int){}, (int){}), {})", argumentOf(in), x(1), x(2), x(0));
      default: fail(SOL_INTERNAL, "a program has an instruction that the OpenCL plugin lacks");
    }
  }
};

Emitted emit(const Request& request) {
  const std::string text = OpenClC(request).text();
  return {text, text};
}

}  // namespace

const Backend& backend() {
  // As with Vulkan's targets, it has no more than the device offers with any of its usual drivers.
  static const Target adreno{"Qualcomm Adreno 600 or 700", "adreno", {256, 32768, 0, 4}, 16384, 16384};
  static const Backend own{
      "opencl", SOL_VERSION, {adreno}, {"-cl-denorms-are-zero", "-cl-mad-enable", "-cl-opt-disable"}, emit};
  return own;
}

}  // namespace sol::gpu
