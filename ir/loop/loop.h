// The loop IR: what a device turns a kernel into before it emits code. Values are scalars or explicit vectors in SSA
// form, control flow is structured, and variables carry state across it.
//
// On a SIMT device a function is what one thread does, and a task is a workgroup. The codes that name threads, texels
// and fragments are for those devices alone.
#pragma once

#include <string>
#include <vector>

#include "ir/core/scalar.h"

namespace sol::ir::loop {

enum class Code : uint8_t {
  Constant,
  Symbol,       // The value of the kernel's symbol number `immediate`.
  Task,         // Which of the launch's independent parts this is.
  Thread,       // The thread's number in its workgroup. The threads of a subgroup (warp) are consecutive.
  Round,        // Which run this is, of a function that one launch runs several times.
  LaneNumbers,  // 0, 1, 2...
  Splat,
  // `op`: an elementwise primitive that math.h does not expand. Integer divisors and shift counts must be valid, and
  // 16-bit floats are only selected.
  Compute,
  Approximate,  // To two units in the last place, with subnormals as zeros: 2^x if `op` is Exp, and 1 / x if it is Div.
  Fma,          // a * b + c, rounded once where the hardware can, or on a CPU always if `immediate` is 1.
  Dot,          // As Fma, where each lane of a and b holds several numbers. `immediate` is a Factors.
  Quotient,     // Rounds down, by a positive divisor. `immediate` is 1 if the numerator is not negative.
  Bitcast,
  Horizontal,  // Combines the lanes with `op`.
  Zip,         // Interleaves the low halves of two vectors, or with an `immediate` of 1 their high halves.
  Lane,        // Extracts lane `immediate` of a vector.
  Join,        // A vector of the operands.
  Shuffle,     // A butterfly shuffle: the operand of the thread whose number is this one's XOR `immediate`.
  Mma,         // a * b + c of fragments, on tensor cores.

  // The next codes access `buffer`. Offsets count elements, and a last operand, if there is one more, masks the lanes.
  Load,           // (offset): lanes lie `immediate` elements apart, which is 1 or 2. Masked lanes are zero.
  Gather,         // (offset, further offset of each lane)
  Texel,          // (x, y): four float32 lanes from a texture. Coordinates are clamped.
  LoadFragment,   // (offset) in shared memory, with a pitch of `immediate` elements. See Instruction::alongK.
  StoreFragment,  // (accumulators, offset), with rows `immediate` elements apart.
  StoreTexel,     // (value, x, y)
  Store,          // (value, offset)
  Scatter,        // (value, offset, further offset of each lane)
  Prefetch,
  Pointer,  // (offset): the address itself, as an operand of a Call.
  // (offset, offset in the shared array whose buffer is `immediate`, condition): an asynchronous copy, which is
  // complete after the next AwaitCopies. It writes zeros if the condition is false.
  CopyToShared,
  CommitCopies,  // Makes a group of the thread's copies since the last group.
  AwaitCopies,   // Waits for all its copies, or with an `immediate` for all but that many of its latest groups.
  Barrier,       // All threads of the workgroup meet, and then see what the others have put in shared memory.

  // (task, a Pointer to scratch memory, one for each buffer..., symbols...): runs callee number `immediate`. Only for a
  // CPU.
  Call,

  Variable,
  Read,    // (variable)
  Assign,  // (variable, value)
  Loop,    // (begin, end), in steps of `immediate`. Inside its body, it is the counter.
  If,      // (condition)
};

// What the 32-bit lanes of a dot product's operands hold. The products of one lane are all added to its sum.
enum class Factors : uint8_t {
  BFloats,      // Two bfloat16 each.
  Shorts,       // Two i16 each.
  MixedBytes,   // Four u8 by four i8.
  SignedBytes,  // Four i8 each.
  Nibbles,      // Four u8 below 16 by four i8. Here the sum has two i16, and each takes two of the products.
};

// The buffer number of scratch memory, which is private to a task. On a SIMT device the whole launch shares it.
inline constexpr int kScratch = -1;
// The buffer number of a workgroup's first shared array. The others count down from it.
inline constexpr int kShared = -2;

// An operand of an MMA instruction: a small matrix spread over the threads of a subgroup. The device fixes its shape.
enum class Fragment : uint8_t { None, A, B, C };

struct Instruction {
  Code code;
  DType dtype = DType::I64;
  int lanes = 1;
  std::vector<int> operands;
  Op op = Op::Input;
  int64_t immediate = 0;
  int buffer = 0;
  Fragment fragment = Fragment::None;
  bool alongK = false;  // For a LoadFragment: whether the matrix is contiguous along K, rather than along M or N.
  Scalar value;
  std::vector<int> body;
  std::vector<int> otherwise;

  friend std::strong_ordering operator<=>(const Instruction&, const Instruction&) = default;
};

struct Function {
  std::vector<Instruction> instructions;
  std::vector<int> body;
  int inputs = 0;                                 // The buffers below this number are never written.
  std::vector<std::pair<DType, int64_t>> shared;  // The arrays in shared memory, with their lengths.
  int outputs = 1;                                // Their buffers follow the inputs'.
  std::vector<Function> callees;

  int buffers() const { return inputs + outputs; }
};

std::string toText(const Function& program);

}  // namespace sol::ir::loop
