// What the compiler half of a GPU plugin hands to its runtime half. An image is kernels, one after another.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "sdk/dtype.h"
#include "sdk/size_steps.h"

namespace sol::gpu {

// A size is a row of `sizes`.
struct KernelCode {
  // Batches of [rows, depth] x [depth, columns], to float32 in row-major order.
  struct Product {
    struct Operand {
      uint32_t buffer;
      // In elements: its start, and then from batch to batch, position to position and step to step.
      std::vector<uint32_t> strides;
    };

    DType dtype;
    bool rounds;                    // To TF32.
    std::vector<uint32_t> extents;  // The batches, rows, columns and depth.
    std::array<Operand, 2> operands;
    uint32_t spare;  // The library may use the scratch memory from this byte on.
    uint32_t sums;   // The buffer that gets them: the output, or the scratch memory.
  };

  // It takes the kernel's buffers and then the scratch memory, and as 32-bit numbers the count of its workgroups, the
  // round, and the kernel's sizes.
  struct Program {
    std::string code;
    std::string needs;               // Limits. Its `threads` are those of one workgroup.
    std::vector<uint32_t> groups;    // The workgroups of each round. A round may have none.
    std::optional<Product> product;  // If it is there, the vendor's library may do the program's work instead.
  };

  std::string symbol;
  std::vector<SizeStep> sizes;
  uint32_t symbols = 0;
  std::vector<uint8_t> images;  // Whether each buffer is one.
  uint32_t scratchBytes = 0;
  std::vector<Program> programs;  // A launch runs them one after another.
};

std::string toBytes(KernelCode kernel);
std::vector<KernelCode> kernelsIn(std::string_view image);

}  // namespace sol::gpu
