// All that the schedules know about a GPU.
#pragma once

#include <string>
#include <string_view>

#include "sdk/schemas/device.capnp.h"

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
  int processor = 0;  // It is a program on the CPU, whose shared memory is ordinary memory.
};

std::string toText(const Limits& limits);
Limits parseLimits(std::string_view text);

// What `device` lacks of `needs`, for people. Empty if nothing.
std::string shortfall(const Limits& device, const Limits& needs);

struct Target {
  std::string model;
  std::string architecture;
  Limits limits;
  int imageWidth = 0;
  int imageHeight = 0;
  std::string unavailable;
};

// The model's name and a hash of its limits, so that only cards that are alike share their code. Those of images are
// left out, because a driver may derive them from the memory that its process may use.
std::string architectureOf(const Target& target);

void writeDevice(wire::Device::Builder out, std::string_view name, const Target& target);

}  // namespace sol::gpu
