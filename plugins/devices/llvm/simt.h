// One emitter for all the GPUs that LLVM compiles for.
//
// A program becomes the kernel `run`, with a parameter for each of the addresses and numbers in gpu/format/code.h. Its
// workgroups fill rows of kGroupsInRow, of which the last may have some to spare.
#pragma once

#include <array>

#include "plugins/devices/gpu/compiler.h"
#include "plugins/devices/llvm/machine.h"

namespace sol::codegen {

// Which elements of an MMA fragment a thread holds. The coordinates are (M or N, K) for A and B, and (M, N) for C.
struct FragmentLayout {
  // One coordinate of the thread's first element: lane / divisor % count * scale.
  struct Origin {
    int divisor;
    int count;
    int scale;
  };
  std::array<Origin, 2> origin;
  std::vector<std::array<int, 2>> elements;  // The coordinates of each element, relative to the origin.
};

struct Vendor {
  Processor processor;
  std::string passes;
  // LLVM IR that declares `void @model()` as a kernel should be, with its convention, attributes and metadata, and has:
  //   i32 @thread(), i32 @group_x(), i32 @group_y(), void @barrier(), i32 @shuffle(i32 value, i32 bits)
  // If the device's limits promise them, with 16-bit operands as vectors of i16:
  //   sums @multiply_f16(left, right, sums), and the same for bf16 and f32
  //   void @copy4(shared, global, i32 bytes that are not zero), @copy8, @copy16, and void @await_copies()
  //   void @commit_copies(), and @await_all_but1() to @await_all_but4() for groups of copies
  // If its Features promise them:
  //   float @exp2(float), float @reciprocal(float), and <2 x i16> @narrow_bf16(float, float)
  // It may have a quicker way to 16-bit fragments:
  //   left @left_along(shared, i32 pitch), @left_across, @right_along and @right_across
  std::string library;
  // The fragments of A and B, for 16-bit operands.
  std::array<FragmentLayout, 2> halves;
  std::array<FragmentLayout, 2> singles;  // The same for float32.
  FragmentLayout sums;                    // The fragment of C.
  bool writesText = false;                // Whether the code is assembly, which is then the source too.
};

// The compiler option for code that runs on the host, under the drivers in tests/fakes/drivers.
inline constexpr const char* kEmulated = "emulated";
bool isEmulated(const gpu::Request& request);

// The code is an object for the vendor's own last step, unless it is emulated.
gpu::Emitted emitProgram(const gpu::Request& request, const Vendor& vendor);

// Makes a shared object for the host of a module for a GPU, as emulation.h describes it.
std::string emulated(llvm::Module& module, const gpu::Limits& needs);

}  // namespace sol::codegen
