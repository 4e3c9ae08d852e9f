// The host's side of the plugin ABI.
#pragma once

#include <sol/plugin.h>

#include <filesystem>
#include <string>
#include <string_view>

#include "sdk/error.h"

namespace sol {

// Each loads a plugin for the life of the process, and fails if its ABI is not this one.
const SolFrameworkPlugin& loadFramework(const std::filesystem::path& path);
const SolCompilerPlugin& loadCompiler(const std::filesystem::path& path);
const SolRuntimePlugin& loadRuntime(const std::filesystem::path& path);

// Calls `function(args..., sink)`. Returns what it wrote to the sink, or throws that with its status.
template <class Function, class... Args>
std::string callPlugin(Function function, Args... args) {
  std::string answer;
  const SolSink sink{sizeof(SolSink), &answer, [](void* context, SolBytes bytes) {
                       static_cast<std::string*>(context)->append(bytes.data, bytes.size);
                     }};
  const SolStatus status = function(args..., &sink);
  if (status != SOL_OK) throw Error(status, answer);
  return answer;
}

inline SolBytes borrow(std::string_view bytes) { return {bytes.data(), bytes.size()}; }

}  // namespace sol
