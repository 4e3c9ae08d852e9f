// Runs a GPU's program that has been compiled for the host.
//
// A warp runs as far as it can before the next one starts, shared memory starts out spoilt, and an asynchronous copy
// arrives as late as it may. So a missing barrier or wait gives a wrong result.
#pragma once

#include <cstring>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "plugins/devices/llvm/emulation.h"
#include "support/os/descriptor.h"

namespace sol::testing {

struct Copy {
  char* to;
  const char* from;
  size_t bytes;
  size_t filled;
};

// A thread, at one instruction.
struct Lane {
  template <class T>
  T operand(size_t position, size_t element = 0) const {
    T value;
    std::memcpy(static_cast<void*>(&value), &operands[position].bytes.at(element * sizeof(T)), sizeof(T));
    return value;
  }
  template <class T>
  void give(T value, size_t element = 0) const {
    std::memcpy(&result->bytes.at(element * sizeof(T)), &value, sizeof(T));
  }

  uint32_t thread;
  std::array<uint32_t, 2> group;
  emulation::Register* result;
  const emulation::Register* operands;
  std::vector<Copy> copies;  // Under way.
};

struct Meaning {
  enum class Scope : uint8_t { Thread, Warp, Workgroup };

  std::string_view name;  // Without the types that an intrinsic's ends with.
  Scope scope;            // Those that must all be at it.
  size_t lanes;           // That a warp must have for it, or 0.
  void (*run)(std::span<Lane> lanes);
};

const Meaning& meaningOf(std::string_view name);

class EmulatedKernel {
 public:
  // Null if the bytes are no such program.
  static std::unique_ptr<EmulatedKernel> load(const void* image);
  EmulatedKernel(const EmulatedKernel&) = delete;
  EmulatedKernel& operator=(const EmulatedKernel&) = delete;
  ~EmulatedKernel();

  const emulation::EmulatedKernel& program() const { return *program_; }
  // Throws if a program does what its vendor's manual forbids.
  void run(std::array<uint32_t, 2> grid, size_t warp, void* const* parameters) const;

 private:
  explicit EmulatedKernel(std::string_view image);

  Descriptor file_;
  void* library_;
  const emulation::EmulatedKernel* program_;
  std::vector<const Meaning*> meanings_;
};

}  // namespace sol::testing
