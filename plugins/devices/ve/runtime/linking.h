// Links a code object, which is an archive, into a library for the Vector Engine, with NEC's compiler.
#pragma once

#include <filesystem>
#include <functional>

namespace sol::ve {

// Every library has it: long(const uint64_t* launches, long words). A launch is its task and grid functions, the counts
// of its buffers and sizes, and those. It returns 0 unless memory has run out.
inline constexpr const char* kLauncher = "sol_run";

// Fails if there is none.
std::string findCompiler();

// The file lasts as long as the call of `use`.
void withLibrary(std::string_view archive, const std::function<void(const std::filesystem::path&)>& use);

}  // namespace sol::ve
