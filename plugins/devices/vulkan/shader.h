// The last step for Vulkan: a program as GLSL, and that as SPIR-V.
#pragma once

#include "plugins/devices/gpu/source.h"

namespace sol::vulkan {

std::string toGlsl(const gpu::Request& request);

// The words, as bytes.
std::string toSpirv(const std::string& glsl, const std::vector<std::string>& options);

std::string glslangVersion();

}  // namespace sol::vulkan
