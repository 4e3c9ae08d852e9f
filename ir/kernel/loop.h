// The loop IR: what a device turns a kernel into before it emits code. Values are scalars or explicit vectors in SSA
// form, control flow is structured, and variables carry state across it.
//
// On a SIMT device a program is what one thread does, and a task is a workgroup. The codes that name threads, texels
// and fragments are for those devices alone.
#pragma once

#include <string>
#include <vector>

#include "ir/scalar.h"

namespace sol::ir::loop {

enum class Code : uint8_t {
  Constant,
  Symbol,       // The kernel's size number `immediate`.
  Task,         // Which of the launch's independent parts this is.
  Thread,       // Its number in the workgroup. Those of a subgroup are consecutive.
  Round,        // For a program that one launch runs several times over.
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
  Zip,      // A lane of each of two vectors in turn: from their first halves, or with an `immediate` of 1 their second.
  Lane,     // Number `immediate` of a vector.
  Join,     // A vector of the operands.
  Shuffle,  // The operand of the thread whose number differs from this one's in the bits of `immediate`.
  FragmentProduct,  // a * b + c.

  // `buffer` is the operand. Offsets count elements, and a last operand, if there is one more, masks the lanes.
  Load,           // (offset): lanes lie `immediate` elements apart, which is 1 or 2. Masked lanes are zero.
  Gather,         // (offset, further offset of each lane)
  Texel,          // (x, y): four float32 lanes from an image. Coordinates are clamped.
  LoadFragment,   // (offset) in shared memory, with steps of the sum `immediate` elements apart, or else positions.
  StoreFragment,  // (sums, offset), with rows `immediate` elements apart.
  StoreTexel,     // (value, x, y)
  Store,          // (value, offset)
  Scatter,        // (value, offset, further offset of each lane)
  Prefetch,
  // (offset, offset in the shared array whose buffer is `immediate`, condition): the lanes arrive there by the next
  // AwaitCopies, or zeros do if the condition is false.
  CopyToShared,
  AwaitCopies,
  Barrier,  // All threads of the workgroup meet, and then see what the others have put in shared memory.

  Variable,
  Read,    // (variable)
  Assign,  // (variable, value)
  Loop,    // (begin, end), in steps of `immediate`. Inside its body, it is the counter.
  If,      // (condition)
};

// Memory that a task has to itself. On a SIMT device it is the whole launch's.
inline constexpr int kScratch = -1;
// The first of a workgroup's shared arrays. The others count down from it.
inline constexpr int kShared = -2;

// A small matrix that the threads of a subgroup hold together. Its shape is the device's.
enum class Fragment : uint8_t { None, Left, Right, Sums };

struct Instruction {
  Code code;
  DType dtype = DType::I64;
  int lanes = 1;
  std::vector<int> operands;
  Op op = Op::Input;
  int64_t immediate = 0;
  int buffer = 0;
  Fragment fragment = Fragment::None;
  bool alongDepth = false;  // Of a LoadFragment: the steps are neighbours.
  Scalar value;
  std::vector<int> body;
  std::vector<int> otherwise;

  friend std::strong_ordering operator<=>(const Instruction&, const Instruction&) = default;
};

struct Program {
  std::vector<Instruction> instructions;
  std::vector<int> body;
  int inputs = 0;                                 // The buffers below this number are never written.
  std::vector<std::pair<DType, int64_t>> shared;  // The arrays, with their lengths.
};

std::string toText(const Program& program);

}  // namespace sol::ir::loop
