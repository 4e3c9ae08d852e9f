// What the compiler half of a GPU plugin hands to its runtime half. A code object is kernels, one after another.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "sdk/dtype.h"

namespace sol::gpu {

// One row of a table of symbolic sizes, as in graph.capnp.
struct SizeStep {
  enum class Kind : uint8_t { Constant, Symbol, Add, Mul, FloorDiv, Min, Max };

  Kind kind;
  int64_t a;
  int64_t b;
};

// The value of each row, found without the IR.
std::vector<int64_t> evaluateSizes(const std::vector<SizeStep>& steps, const int64_t* symbols);

// One compiled kernel. Its extents, strides and counts of bytes or workgroups are row numbers in the table `sizes`.
struct KernelCode {
  // A call of the vendor's BLAS: batches of [M, K] x [K, N], to a result in row-major order.
  struct Gemm {
    struct Operand {
      uint32_t buffer;
      // In elements: its offset, and then its strides along the batch, along M or N, and along K.
      std::vector<uint32_t> strides;
    };

    DType dtype;
    bool rounds;                    // Whether it may round float32 operands to TF32.
    std::vector<uint32_t> extents;  // The batches, M, N and K.
    std::array<Operand, 2> operands;
    uint32_t spare;  // The library may use the scratch memory from this byte on.
    uint32_t sums;   // The buffer that gets the result: the output, or the scratch memory.
    DType result;    // Either float32 or `dtype`.
    int32_t bias;    // -1, or the buffer that has a number of the result's dtype for each column.
  };

  // One program. Its arguments are the kernel's buffers and the scratch memory, and then as 32-bit numbers the count of
  // its workgroups, the round, and the values of the kernel's symbols.
  struct Dispatch {
    std::string code;
    std::string needs;             // Limits, as text. Its `threads` are those of one workgroup.
    std::vector<uint32_t> groups;  // The workgroups of each round. A round may have none.
    std::optional<Gemm> gemm;      // If it is there, the vendor's library may do the program's work instead.
  };

  std::string symbol;
  std::vector<SizeStep> sizes;
  uint32_t symbols = 0;
  std::vector<uint8_t> textures;  // Whether each buffer is a texture.
  uint32_t scratchBytes = 0;
  std::vector<Dispatch> programs;  // A launch runs them one after another.
};

std::string toBytes(KernelCode kernel);
std::vector<KernelCode> kernelsIn(std::string_view binary);

}  // namespace sol::gpu
