// All that the schedules know about a GPU.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace sol::gpu {

// What a device offers, or what a program needs of one.
struct Limits {
  int threads = 0;  // In a workgroup.
  int sharedBytes = 0;
  int subgroup = 0;  // The size of a subgroup (warp), within which threads shuffle. 0 if it cannot be fixed.
  int vector = 0;    // The most floats in one value.
  int float64 = 0;   // Without it, float64 is emulated with integers.
  // The shape of the MMA instruction (tensor cores), for float16 operands and float32 accumulators. 0 if there is none.
  int mmaM = 0;
  int mmaN = 0;
  int mmaK = 0;
  int processor = 0;   // Whether the device is a CPU, whose shared memory is ordinary memory.
  int mmaBFloat = 0;   // Whether MMA takes bfloat16 too.
  int mmaSingleK = 0;  // MMA's K for float32 operands, or 0 if it takes none.
  int mmaRounds = 0;   // Whether MMA rounds float32 operands to TF32.
  int copies = 0;      // Whether it has asynchronous copies to shared memory.
  int library = 0;     // Whether the vendor has a BLAS library.
  int isa = 0;         // The architecture, in the vendor's own numbering.
  // Only for a program: the shared memory that it has to ask the driver for, in place of `sharedBytes`.
  int dynamicBytes = 0;
};

std::string toText(const Limits& limits);
Limits parseLimits(std::string_view text);

// What `device` lacks of `needs`, for people. Empty if nothing.
std::string shortfall(const Limits& device, const Limits& needs);

// Launches with more workgroups than this take several rows of a grid.
inline constexpr uint32_t kGroupsInRow = 1U << 21U;

struct Target {
  std::string model;
  std::string architecture;
  Limits limits;
  int textureWidth = 0;
  int textureHeight = 0;
  std::string unavailable;
  std::string uuid;  // The same in every process, and empty if the driver has none.
};

// The model's name and a hash of its limits, so that only GPUs that are alike share their code. Those of textures are
// left out, because a driver may derive them from the memory that its process may use.
std::string architectureOf(const Target& target);

std::string uuidText(const std::array<uint8_t, 16>& bytes);

}  // namespace sol::gpu
