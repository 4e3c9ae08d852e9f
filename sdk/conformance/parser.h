// The suite for a framework plugin.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace sol::conformance {

// What is wrong with how the plugin parses that model, or with no model how it refuses nonsense. Empty if nothing.
std::string checkParser(const std::filesystem::path& plugin, const std::string& model);

}  // namespace sol::conformance
