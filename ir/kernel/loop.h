// The loop IR: what a device turns a kernel into before it emits code. Values are scalars or explicit vectors in SSA
// form, control flow is structured, and variables carry state across it.
#pragma once

#include <string>
#include <vector>

#include "ir/scalar.h"

namespace sol::ir::loop {

enum class Code : uint8_t {
  Constant,
  Symbol,       // The kernel's size number `immediate`.
  Task,         // Which of the launch's independent parts this is.
  LaneNumbers,  // 0, 1, 2...
  Splat,
  // `op`: an elementwise primitive that math.h does not expand. Integer divisors and shift counts must be valid, and
  // 16-bit floats are only selected.
  Compute,
  Fma,       // a * b + c, rounded once where the hardware can.
  Dot,       // As Fma, where each lane of a and b has the bits of two bfloat16 numbers, and both products are added.
  Quotient,  // Rounds down, by a positive divisor. `immediate` is 1 if the numerator is not negative.
  Bitcast,
  Horizontal,  // Combines the lanes with `op`.
  Zip,  // A lane of each of two vectors in turn: from their first halves, or with an `immediate` of 1 their second.

  // `buffer` is the operand. Offsets count elements, and a last operand, if there is one more, masks the lanes.
  Load,     // (offset): lanes lie `immediate` elements apart, which is 1 or 2. Masked lanes are zero.
  Gather,   // (offset, further offset of each lane)
  Store,    // (value, offset)
  Scatter,  // (value, offset, further offset of each lane)
  Prefetch,

  Variable,
  Read,    // (variable)
  Assign,  // (variable, value)
  Loop,    // (begin, end), in steps of `immediate`. Inside its body, it is the counter.
  If,      // (condition)
};

// Memory that a task has to itself.
inline constexpr int kScratch = -1;

struct Instruction {
  Code code;
  DType dtype = DType::I64;
  int lanes = 1;
  std::vector<int> operands;
  Op op = Op::Input;
  int64_t immediate = 0;
  int buffer = 0;
  Scalar value;
  std::vector<int> body;
  std::vector<int> otherwise;

  friend std::strong_ordering operator<=>(const Instruction&, const Instruction&) = default;
};

struct Program {
  std::vector<Instruction> instructions;
  std::vector<int> body;
  int inputs = 0;  // The buffers below this number are never written.
};

std::string toText(const Program& program);

}  // namespace sol::ir::loop
