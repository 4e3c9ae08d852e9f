#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace sol::cpu {

struct Isa {
  std::string_view name;
  std::string_view device;
  std::string_view model;  // Of the target that has its name. Empty if there is none.
  std::string_view triple;
  std::string_view processor;
  std::string_view features;
  std::string_view needs;  // As kit/processor.h has it.
  int lanes;               // Of float32.
  int registers;
  std::string_view withBFloat;  // The features with the extension that multiplies pairs of bfloat16, if there is one.
};

inline constexpr const char* kBFloat = "bf16";

std::span<const Isa> allIsas();

// Fails for an unknown name.
const Isa& isaNamed(std::string_view name);

// Those that this machine can run, its own first.
std::vector<const Isa*> hostIsas();

// Whether this machine has that extension.
bool hostHasBFloat();

std::string hostModel();

}  // namespace sol::cpu
