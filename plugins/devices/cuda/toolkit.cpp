// The CUDA Toolkit's assembler, as a library, because a worker can start no program.
#include <dlfcn.h>
#include <nvJitLink.h>

#include <filesystem>

#include "plugins/devices/cuda/ptx.h"
#include "sdk/installation.h"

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

class Linker {
 public:
  // Every release has its functions under the names of 12.0 too.
  template <class Function>
  static Function* find(const char* name) {
    static void* const library = libraryPath().empty() ? nullptr : dlopen(libraryPath().c_str(), RTLD_NOW);
    if (library == nullptr) return nullptr;
    void* function = dlsym(library, fmt::format("nvJitLink{}", name).c_str());
    return reinterpret_cast<Function*>(
        function != nullptr ? function : dlsym(library, fmt::format("__nvJitLink{}_12_0", name).c_str()));
  }
#define SOL_CALL(name, ...) (find<decltype(nvJitLink##name)>(#name)(__VA_ARGS__) == NVJITLINK_SUCCESS)

  Linker() = default;
  Linker(const Linker&) = delete;
  Linker& operator=(const Linker&) = delete;
  ~Linker() {
    if (handle_ != nullptr) (void)SOL_CALL(Destroy, &handle_);
  }

  std::string link(const std::string& ptx, int capability) {
    const std::string architecture = fmt::format("-arch=sm_{}", capability);
    const char* option = architecture.c_str();
    if (find<void()>("Create") == nullptr || !SOL_CALL(Create, &handle_, 1, &option)) return "";
    size_t bytes = 0;
    if (!SOL_CALL(AddData, handle_, NVJITLINK_INPUT_PTX, ptx.c_str(), ptx.size() + 1, "run") ||
        !SOL_CALL(Complete, handle_) || !SOL_CALL(GetLinkedCubinSize, handle_, &bytes))
      return "";
    std::string cubin(bytes, '\0');
    return SOL_CALL(GetLinkedCubin, handle_, cubin.data()) ? cubin : "";
  }
#undef SOL_CALL

 private:
  nvJitLinkHandle handle_ = nullptr;
};

}  // namespace

// By the file, since loading it would slow the daemon's start.
std::string toolkitVersion() {
  std::error_code error;
  const uintmax_t bytes = fs::file_size(libraryPath(), error);
  return error ? "" : fmt::format("{}, {} bytes", libraryPath().filename().string(), bytes);
}

std::string assemble(const std::string& ptx, int capability) { return Linker().link(ptx, capability); }

}  // namespace sol::cuda
