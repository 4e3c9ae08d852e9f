// Prints the loop IR as C. exp, tanh and the like are already expanded into arithmetic, so few instructions are left.
#include <map>

#include "sdk/error.h"
#include "toy.h"

namespace toy {
namespace {

using namespace sol;
using ir::Op;
using ir::loop::Code;
using ir::loop::Instruction;

// 16-bit floats are only moved, as their bits.
std::string typeOf(DType dtype) {
  if (dtype == DType::Bool) return "_Bool";
  if (dtype == DType::F32 || dtype == DType::F64) return dtype == DType::F32 ? "float" : "double";
  return fmt::format("{}int{}_t", isSigned(dtype) && !isHalf(dtype) ? "" : "u", 8 * bytesOf(dtype));
}

std::string expressionOf(const Instruction& in, DType from, const std::vector<std::string>& x) {
  static const std::map<Op, const char*> kForms{{Op::Neg, "-{0}"},
                                                {Op::Add, "{0} + {1}"},
                                                {Op::Sub, "{0} - {1}"},
                                                {Op::Mul, "{0} * {1}"},
                                                {Op::Div, "{0} / {1}"},
                                                {Op::Rem, "{0} % {1}"},
                                                {Op::And, "{0} & {1}"},
                                                {Op::Or, "{0} | {1}"},
                                                {Op::Xor, "{0} ^ {1}"},
                                                {Op::ShiftLeft, "{0} << {1}"},
                                                {Op::ShiftRight, "{0} >> {1}"},
                                                {Op::Equal, "{0} == {1}"},
                                                {Op::Less, "{0} < {1}"},
                                                {Op::LessEqual, "{0} <= {1}"},
                                                {Op::Select, "{0} ? {1} : {2}"},
                                                {Op::Floor, "floor({0})"},
                                                {Op::Sqrt, "sqrt({0})"},
                                                {Op::Max, "{0} < {1} || {1} != {1} ? {1} : {0}"},
                                                {Op::Min, "{1} < {0} || {1} != {1} ? {1} : {0}"}};
  if (in.op == Op::Not) return (from == DType::Bool ? "!" : "~") + x[0];
  if (in.op == Op::Abs) return isFloat(from) ? "fabs(" + x[0] + ")" : fmt::format("{0} < 0 ? -{0} : {0}", x[0]);
  if (in.op == Op::Cast) {
    const bool truncates = isFloat(from) && !isFloat(in.dtype) && in.dtype != DType::Bool && in.dtype != DType::U64;
    return (truncates ? "(int64_t)" : "") + x[0];
  }
  return fmt::format(fmt::runtime(kForms.at(in.op)), x[0], x[1], x[2]);
}

class Writer {
 public:
  explicit Writer(const ir::loop::Function& program) : program_(program) {}

  // A value is defined in a block that encloses all its uses, so blocks map directly to C's scopes.
  std::string block(const std::vector<int>& ids, const std::string& indent) const {
    std::string text = "{\n";
    for (const int id : ids) text += indent + "  " + statement(id, indent + "  ") + "\n";
    return text + indent + "}";
  }

 private:
  std::string statement(int id, const std::string& indent) const {
    const Instruction& in = program_.instructions[id];
    std::vector<std::string> x(3);
    for (size_t i = 0; i < in.operands.size(); ++i) x.at(i) = fmt::format("v{}", in.operands[i]);
    const std::string type = typeOf(in.dtype);
    const std::string declaration = fmt::format("{} v{}", type, id);
    const auto is = [&](const std::string& value) { return fmt::format("{} = {};", declaration, value); };
    const auto withBits = [&](const std::string& address) {
      return fmt::format("{0}; memcpy(&v{1}, {2}, sizeof v{1});", declaration, id, address);
    };
    const auto element = [&](const std::string& offset) {
      return fmt::format("(({}*)buffers[{}])[{}]", type, in.buffer, offset);
    };
    switch (in.code) {
      case Code::Constant: return withBits(fmt::format("&(uint64_t){{{:#x}}}", in.value.bits(in.dtype)));
      case Code::Bitcast: return withBits("&" + x[0]);
      case Code::Symbol: return is(fmt::format("sizes[{}]", in.immediate));
      case Code::Compute: return is(expressionOf(in, program_.instructions[in.operands.back()].dtype, x));
      case Code::Fma:
        return is(fmt::format("{}({}, {}, {})", in.dtype == DType::F32 ? "fmaf" : "fma", x[0], x[1], x[2]));
      case Code::Quotient: return is(fmt::format("{0} / {1} - ({0} % {1} < 0)", x[0], x[1]));
      case Code::Load: return is(x[1].empty() ? element(x[0]) : fmt::format("{} ? {} : 0", x[1], element(x[0])));
      case Code::Store: return fmt::format("if ({}) {} = {};", x[2].empty() ? "1" : x[2], element(x[1]), x[0]);
      case Code::Variable: return declaration + ";";
      case Code::Read: return is(x[0]);
      case Code::Assign: return fmt::format("{} = {};", x[0], x[1]);
      case Code::Loop:
        return fmt::format("for ({0} = {1}; v{2} < {3}; v{2} += {4}) {5}", declaration, x[0], id, x[1], in.immediate,
                           block(in.body, indent));
      case Code::If:
        return fmt::format("if ({}) {} else {}", x[0], block(in.body, indent), block(in.otherwise, indent));
      default: fail(SOL_INTERNAL, "a program has an instruction for vectors or threads");
    }
  }

  const ir::loop::Function& program_;
};

}  // namespace

std::string functionOf(const std::string& symbol, const ir::loop::Function& program) {
  return fmt::format("void {}(void* const* buffers, const int64_t* sizes) {}\n", symbol,
                     Writer(program).block(program.body, ""));
}

}  // namespace toy
