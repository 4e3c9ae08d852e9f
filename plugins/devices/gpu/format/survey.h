#pragma once

#include <span>

#include "plugins/devices/gpu/format/target.h"

namespace sol::gpu {

// A Description message with only its devices. `loads` is empty, or has one for each.
std::string surveyOf(std::string_view name, std::span<const Target> targets, std::span<const float> loads = {});

}  // namespace sol::gpu
