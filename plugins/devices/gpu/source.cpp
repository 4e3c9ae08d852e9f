#include "plugins/devices/gpu/source.h"

#include <cmath>

namespace sol::gpu {
namespace {

bool isReal(DType dtype) { return isFloat(dtype) && !isHalf(dtype); }
bool isSignedInteger(DType dtype) { return isSigned(dtype) && !isFloat(dtype); }

bool yields(const Instruction& in) { return in.code <= Code::LoadFragment || in.code == Code::Read; }

// The few computations that each language spells in its own way.
bool isSpecial(const Instruction& in, DType from) {
  const bool real = in.code == Code::Compute && in.op == Op::Abs && isFloat(from);
  const bool widens = in.code == Code::Compute && in.op == Op::Cast && from == DType::F16;
  return real || widens || in.code == Code::Fma || in.fragment != ir::loop::Fragment::None ||
         (in.code >= Code::Shuffle && in.code <= Code::Barrier);
}

const char* symbolOf(Op op) {
  switch (op) {
    case Op::Add: return "+";
    case Op::Sub: return "-";
    case Op::Mul: return "*";
    case Op::Div: return "/";
    case Op::And: return "&";
    case Op::Or: return "|";
    case Op::Xor: return "^";
    case Op::ShiftLeft: return "<<";
    case Op::ShiftRight: return ">>";
    case Op::Equal: return "==";
    case Op::Less: return "<";
    case Op::LessEqual: return "<=";
    default: fail(SOL_INTERNAL, "{}: no GPU has an instruction for it", infoOf(op).name);
  }
}

std::string logical(Op op, const std::string& x, const std::string& y) {
  switch (op) {
    case Op::And:
    case Op::Min: return fmt::format("{} && {}", x, y);
    case Op::Or:
    case Op::Max: return fmt::format("{} || {}", x, y);
    case Op::Xor: return fmt::format("{} != {}", x, y);
    case Op::Less: return fmt::format("!{} && {}", x, y);
    case Op::LessEqual: return fmt::format("!{} || {}", x, y);
    default: return fmt::format("{} {} {}", x, symbolOf(op), y);
  }
}

}  // namespace

std::string Source::typeOf(DType dtype, int lanes) {
  const bool wide = bytesOf(dtype) == 8;
  const char* scalar = dtype == DType::Bool ? "bool"
                       : isReal(dtype)      ? (wide ? "double" : "float")
                                            : (wide ? "ulong" : "uint");
  return lanes == 1 ? scalar : fmt::format("{}{}", scalar, lanes);
}

std::string Source::withSign(DType dtype, const std::string& x) const {
  return isSignedInteger(dtype) ? converted(bytesOf(dtype) == 8 ? "long" : "int", x) : x;
}

std::string Source::wrapped(DType dtype, const std::string& x) const {
  const int spare = 32 - 8 * bytesOf(dtype);
  if (spare <= 0) return x;
  if (!isSignedInteger(dtype)) return fmt::format("({}) & {}u", x, UINT32_MAX >> spare);
  return converted("uint", fmt::format("{} >> {}", converted("int", fmt::format("({}) << {}", x, spare)), spare));
}

std::string Source::fromMemory(DType dtype, const std::string& x) const {
  if (bytesOf(dtype) >= 4) return x;
  const std::string word = converted("uint", x);
  return dtype == DType::Bool ? word + " != 0u" : isSignedInteger(dtype) ? wrapped(dtype, word) : word;
}

std::string Source::toMemory(DType dtype, const std::string& x) const {
  return dtype == DType::Bool ? converted("uint", x) : x;
}

std::string Source::constant(const Instruction& in) const {
  const DType dtype = in.dtype;
  if (dtype == DType::Bool) return in.value.integer != 0 ? "true" : "false";
  const DType word = bytesOf(dtype) == 8 ? DType::U64 : DType::U32;
  const uint64_t bits = in.value.bits(dtype);
  if (isHalf(dtype)) return literal(word, std::to_string(bits));
  if (!isFloat(dtype)) {
    const int64_t value = in.value.integer;
    const bool negative = isSigned(dtype) && value < 0;
    const std::string digits = literal(word, std::to_string(negative ? -static_cast<uint64_t>(value) : bits));
    return negative ? fmt::format("(-{})", digits) : digits;
  }
  const double value = in.value.real;
  // Not every compiler reads the others' digits back to the same number.
  if (bits != 0 && (std::isnan(value) || std::fabs(value) <= 1e-30 || std::fabs(value) >= 1e30))
    return reinterpreted(dtype, literal(word, fmt::format("{:#x}", bits)));
  std::string digits = dtype == DType::F32 ? fmt::format("{:.9g}", value) : fmt::format("{:.17g}", value);
  if (digits.find_first_of(".e") == std::string::npos) digits += ".0";
  return value < 0 ? fmt::format("({})", literal(dtype, digits)) : literal(dtype, digits);
}

std::string Source::nameOf(int id) const {
  const Instruction& in = program.instructions[id];
  switch (in.code) {
    case Code::Constant: return constant(in);
    case Code::Symbol: return fmt::format("size{}", in.immediate);
    case Code::Task: return "group";
    case Code::Thread: return "thread";
    case Code::Round: return "turn";
    default: return fmt::format("v{}", id);
  }
}

std::string Source::cast(DType from, DType to, const std::string& x) const {
  if (to == DType::Bool) return fmt::format("{} != {}", x, constant({Code::Constant, from}));
  if (isFloat(to)) return converted(typeOf(to), from == DType::Bool ? converted("uint", x) : withSign(from, x));
  std::string whole = withSign(from, x);
  if (isFloat(from)) {
    whole = converted(to == DType::U64 ? "ulong" : to == DType::U32 ? "uint" : to == DType::I64 ? "long" : "int", x);
  } else if (isSigned(from) && bytesOf(to) == 8) {
    whole = converted("long", whole);
  }
  return wrapped(to, converted(typeOf(to), whole));
}

std::string Source::unary(const Instruction& in) const {
  const DType from = program.instructions[in.operands.back()].dtype;
  const std::string x = operand(in, 0);
  switch (in.op) {
    case Op::Cast: return cast(from, in.dtype, x);
    case Op::Neg: return wrapped(from, "-" + x);
    case Op::Abs: return isSigned(from) ? wrapped(from, fmt::format("{} < 0 ? -{} : {}", withSign(from, x), x, x)) : x;
    case Op::Not: return from == DType::Bool ? "!" + x : wrapped(from, "~" + x);
    default: return fmt::format("{}({})", infoOf(in.op).name, x);
  }
}

std::string Source::binary(Op op, DType dtype, const std::string& x, const std::string& y) const {
  if (dtype == DType::Bool) return logical(op, x, y);
  const std::string a = withSign(dtype, x);
  const std::string b = withSign(dtype, y);
  const auto unsignedAgain = [&](const std::string& z) {
    return isSignedInteger(dtype) ? converted(typeOf(dtype), z) : z;
  };
  if (op == Op::Div && dtype == DType::F32 && dividesByReciprocal())
    return fmt::format("abs({1}) > 8e37 ? {0} / ({1} * 0.25) * 0.25 : {0} / {1}", x, y);
  switch (op) {
    case Op::Max:
    case Op::Min:
      // A NaN in x survives the comparison.
      return fmt::format("{} {} {}{} ? {} : {}", a, op == Op::Max ? '<' : '>', b,
                         isFloat(dtype) ? fmt::format(" || isnan({})", y) : "", y, x);
    case Op::Rem: return fmt::format("{} - {} * {}", x, unsignedAgain(fmt::format("({} / {})", a, b)), y);
    case Op::Div:
    case Op::ShiftRight: return unsignedAgain(fmt::format("{} {} {}", a, symbolOf(op), b));
    case Op::Less:
    case Op::LessEqual: return fmt::format("{} {} {}", a, symbolOf(op), b);
    case Op::Equal: return fmt::format("{} == {}", x, y);
    default: return wrapped(dtype, fmt::format("{} {} {}", x, symbolOf(op), y));
  }
}

std::string Source::expression(const Instruction& in) const {
  const DType from = in.operands.empty() ? in.dtype : program.instructions[in.operands.back()].dtype;
  if (in.code == Code::Read) return operand(in, 0);
  if (isSpecial(in, from)) return special(in);
  const std::string x = operand(in, 0);
  switch (in.code) {
    case Code::Splat: return converted(typeOf(in.dtype, in.lanes), x);
    case Code::Lane: return laneOf(x, in.immediate);
    case Code::Join: {
      std::vector<std::string> lanes;
      while (lanes.size() < in.operands.size()) lanes.push_back(operand(in, lanes.size()));
      return converted(typeOf(in.dtype, in.lanes), fmt::format("{}", fmt::join(lanes, ", ")));
    }
    case Code::Quotient: {
      if (in.immediate != 0) return fmt::format("{} / {}", x, operand(in, 1));
      // For a negative x, floor(x / y) is ~(~x / y).
      const std::string sign = converted("uint", withSign(in.dtype, x) + " >> 31");
      return fmt::format("(({0} ^ {1}) / {2}) ^ {1}", x, sign, operand(in, 1));
    }
    case Code::Bitcast: return isReal(in.dtype) != isReal(from) ? reinterpreted(in.dtype, x) : wrapped(in.dtype, x);
    case Code::Compute:
      if (in.op == Op::Select) return fmt::format("{} ? {} : {}", x, operand(in, 1), operand(in, 2));
      return in.operands.size() == 1 ? unary(in) : binary(in.op, from, x, operand(in, 1));
    default: fail(SOL_INTERNAL, "a GPU program has an instruction for the CPU");
  }
}

void Source::block(const std::vector<int>& ids, const std::string& indent, std::string& text) const {
  const auto line = [&](const std::string& words) { text += indent + words + "\n"; };
  for (const int id : ids) {
    const Instruction& in = program.instructions[id];
    const std::string name = nameOf(id);
    if (in.code <= Code::Round) continue;
    if (in.code == Code::Loop) {
      line(fmt::format("for (uint {0} = {1}; {2} < {3}; {0} += {4}u) {{", name, operand(in, 0),
                       withSign(in.dtype, name), withSign(in.dtype, operand(in, 1)), in.immediate));
    } else if (in.code == Code::If) {
      line(fmt::format("if ({}) {{", operand(in, 0)));
    } else if (in.code == Code::Variable) {
      line(fmt::format("{} {};", declared(in), name));
    } else if (in.code == Code::Assign) {
      line(fmt::format("{} = {};", operand(in, 0), operand(in, 1)));
    } else {
      line(yields(in) ? fmt::format("{} {} = {};", declared(in), name, expression(in)) : expression(in) + ";");
    }
    if (in.code != Code::Loop && in.code != Code::If) continue;
    block(in.body, indent + "  ", text);
    if (!in.otherwise.empty()) line("} else {");
    block(in.otherwise, indent + "  ", text);
    line("}");
  }
}

std::string Source::statements() const {
  std::string text;
  block(program.body, "  ", text);
  return text;
}

}  // namespace sol::gpu
