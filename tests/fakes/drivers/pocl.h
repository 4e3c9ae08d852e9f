// Runs SPIR-V on PoCL 7, whose memory is the host's.
#pragma once

#include <filesystem>
#include <functional>
#include <span>

namespace sol::testing {

// Each argument is the bytes of an address or of a number.
using SpirvKernel =
    std::function<void(std::span<const std::string> arguments, std::array<size_t, 2> grid, size_t threads)>;

// `loader` is an OpenCL loader that finds that PoCL.
SpirvKernel buildWithPocl(const std::filesystem::path& loader, std::string_view spirv);

}  // namespace sol::testing
