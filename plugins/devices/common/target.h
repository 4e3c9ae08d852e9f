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
  int subgroup = 0;  // The threads that can shuffle values. 0 if their number cannot be fixed.
  int vector = 0;    // The most floats in one value.
  int float64 = 0;   // Without it, integers stand in.
  // Of fragments: float16 operands of rows x depth and depth x columns, and float32 sums. 0 if there are none.
  int matrixRows = 0;
  int matrixColumns = 0;
  int matrixDepth = 0;
  int processor = 0;          // It is a program on the CPU, whose shared memory is ordinary memory.
  int matrixBFloat = 0;       // Fragments may be of bfloat16 too,
  int matrixSingleDepth = 0;  // and of float32, with this depth,
  int matrixRounds = 0;       // which it rounds to TF32.
  int copies = 0;             // It copies to shared memory while its threads go on.
  int library = 0;            // The vendor has one that multiplies matrices.
  int isa = 0;                // In the vendor's own numbers.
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
  int imageWidth = 0;
  int imageHeight = 0;
  std::string unavailable;
  std::string uuid;  // The same in every process, and empty if the driver has none.
};

// The model's name and a hash of its limits, so that only cards that are alike share their code. Those of images are
// left out, because a driver may derive them from the memory that its process may use.
std::string architectureOf(const Target& target);

std::string uuidText(const std::array<uint8_t, 16>& bytes);

}  // namespace sol::gpu
