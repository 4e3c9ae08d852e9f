// What the CPU plugin's two halves agree on.
#pragma once

#include <cstdint>

namespace sol::cpu {

// An image is a shared object with three such functions for each kernel. The one under the kernel's symbol runs a task.
// The one with kGridSuffix writes the number of tasks and each one's scratch bytes, as two int64_t, to its only buffer.
// The one with kArgumentsSuffix, which older images lack, writes how many buffers and sizes the kernel takes.
using Entry = void (*)(void* const* buffers, const int64_t* sizes, int64_t task, void* scratch);

inline constexpr const char* kGridSuffix = "_grid";
inline constexpr const char* kArgumentsSuffix = "_arguments";

}  // namespace sol::cpu
