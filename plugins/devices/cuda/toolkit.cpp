// The CUDA Toolkit's assembler, as a library, because a worker can start no program.
#include <dlfcn.h>
#include <llvm/ADT/ScopeExit.h>
#include <nvJitLink.h>

#include <filesystem>

#include "plugins/devices/cuda/ptx.h"
#include "support/host/installation.h"

namespace sol::cuda {
namespace {

namespace fs = std::filesystem;

// Empty without a toolkit.
const fs::path& libraryPath() {
  static const fs::path found = [] {
    const std::string home = environment("CUDA_HOME");
    for (const char* folder : {"lib64", "lib"}) {
      for (const char* file : {"libnvJitLink.so.13", "libnvJitLink.so.12"}) {
        std::error_code error;
        fs::path path = fs::canonical(fs::path(home.empty() ? "/usr/local/cuda" : home) / folder / file, error);
        if (!error) return path;
      }
    }
    return fs::path();
  }();
  return found;
}

// Every release has its functions under the names of 12.0 too.
template <class Function>
Function* find(const char* name) {
  static void* const library = libraryPath().empty() ? nullptr : dlopen(libraryPath().c_str(), RTLD_NOW);
  if (library == nullptr) return nullptr;
  void* function = dlsym(library, fmt::format("nvJitLink{}", name).c_str());
  return reinterpret_cast<Function*>(
      function != nullptr ? function : dlsym(library, fmt::format("__nvJitLink{}_12_0", name).c_str()));
}
#define SOL_CALL(name, ...) (find<decltype(nvJitLink##name)>(#name)(__VA_ARGS__) == NVJITLINK_SUCCESS)

}  // namespace

// Identifies the toolkit by its library's name and size, since loading that would slow the daemon's start.
std::string toolkitVersion() {
  std::error_code error;
  const uintmax_t bytes = fs::file_size(libraryPath(), error);
  return error ? "" : fmt::format("{}, {} bytes", libraryPath().filename().string(), bytes);
}

std::string assemble(const std::string& ptx, int capability) {
  nvJitLinkHandle linker = nullptr;
  const llvm::scope_exit destroy([&] {
    if (linker != nullptr) (void)SOL_CALL(Destroy, &linker);
  });
  const std::string architecture = fmt::format("-arch=sm_{}", capability);
  const char* option = architecture.c_str();
  if (find<void()>("Create") == nullptr || !SOL_CALL(Create, &linker, 1, &option)) return "";
  size_t bytes = 0;
  if (!SOL_CALL(AddData, linker, NVJITLINK_INPUT_PTX, ptx.c_str(), ptx.size() + 1, "run") ||
      !SOL_CALL(Complete, linker) || !SOL_CALL(GetLinkedCubinSize, linker, &bytes))
    return "";
  std::string cubin(bytes, '\0');
  return SOL_CALL(GetLinkedCubin, linker, cubin.data()) ? cubin : "";
}

}  // namespace sol::cuda
