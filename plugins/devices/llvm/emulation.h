// What a GPU's program exports when it has been compiled for the host. Whoever loads it supplies the threads, and the
// meaning of each of the vendor's own instructions.
#pragma once

#include <array>
#include <cstdint>

namespace sol::emulation {

// Holds an operand or a result, from its start.
struct alignas(64) Register {
  std::array<char, 64> bytes;
};

struct Instruction {
  const char* name;  // Of the intrinsic or the built-in function.
  void (*run)(const Instruction* self, Register* result, const Register* operands);
};

struct SharedArray {
  char* start;
  int64_t bytes;
};

// The symbol `program`. Both lists end with a null.
struct EmulatedKernel {
  void (*thread)(void* const* parameters);  // Each points to an address or a number.
  Instruction* instructions;
  const SharedArray* shared;
  int64_t addresses;
  int64_t numbers;
  int64_t threads;
};

}  // namespace sol::emulation
