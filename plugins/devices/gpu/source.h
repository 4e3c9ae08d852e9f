// The loop IR as the statements of a language like C.
//
// Integers of every dtype are held in `uint` or `ulong`, which wrap, and are sign- or zero-extended as their dtype
// requires. 16-bit floats are held as their bits. The language supplies `int`, `long`, `float`, `double` and vectors
// such as `float4`, and the names `thread`, `group`, `turn` and `size0`, `size1`...
#pragma once

#include "plugins/devices/gpu/lowering/lowering.h"

namespace sol::gpu {

// All that a program's text depends on.
struct Request {
  const Kernel& kernel;
  const Part& part;
  const Limits& limits;
  int symbols;
  std::vector<std::string> options;  // The plugin's own.
  std::string symbol;
};

class Source {
 public:
  explicit Source(const Request& request) : request(request), program(request.part.program) {}
  virtual ~Source() = default;

  std::string statements() const;

 protected:
  // The expression, converted to a scalar or splat to a vector of that type.
  virtual std::string converted(std::string_view type, const std::string& x) const = 0;
  // Between `float` and `uint`, or `double` and `ulong`.
  virtual std::string reinterpreted(DType to, const std::string& x) const = 0;
  virtual std::string literal(DType dtype, const std::string& digits) const = 0;
  virtual std::string laneOf(const std::string& vector, int64_t lane) const = 0;
  virtual std::string declared(const Instruction& in) const { return typeOf(in.dtype, in.lanes); }
  // Whether a quotient is only defined for a divisor whose reciprocal is a normal number.
  virtual bool dividesByReciprocal() const { return false; }
  // The instructions that reach memory or other threads, and those named in `isSpecial`. One without a result has no
  // semicolon yet.
  virtual std::string special(const Instruction& in) const = 0;

  static std::string typeOf(DType dtype, int lanes = 1);
  std::string operand(const Instruction& in, size_t i) const { return nameOf(in.operands.at(i)); }
  bool isInput(const Instruction& in) const { return in.buffer >= 0 && in.buffer < program.inputs; }
  // Convert between a register's form of a value and its form in memory, an unsigned number of the dtype's width.
  std::string fromMemory(DType dtype, const std::string& x) const;
  std::string toMemory(DType dtype, const std::string& x) const;

  const Request& request;
  const Function& program;

 private:
  std::string nameOf(int id) const;
  std::string constant(const Instruction& in) const;
  std::string expression(const Instruction& in) const;
  std::string unary(const Instruction& in) const;
  std::string binary(Op op, DType dtype, const std::string& x, const std::string& y) const;
  std::string cast(DType from, DType to, const std::string& x) const;
  std::string withSign(DType dtype, const std::string& x) const;
  std::string wrapped(DType dtype, const std::string& x) const;
  void block(const std::vector<int>& ids, const std::string& indent, std::string& text) const;
};

}  // namespace sol::gpu
