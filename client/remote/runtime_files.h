// This installation's files for other machines. A system is "x86_64-linux", "aarch64-linux" or "android".
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace sol::client {

std::filesystem::path runtimeFolder();

// Both return nothing if the file has not been built for that system.
std::optional<std::filesystem::path> runtimeFileFor(const std::string& system, const std::string& name);
std::optional<std::filesystem::path> runtimeHalf(const std::string& system, const std::string& runtime);

std::string contentsOf(const std::filesystem::path& file);

// "cpu", or a family of processors, with or without an architecture.
bool isProcessor(std::string_view device);

}  // namespace sol::client
