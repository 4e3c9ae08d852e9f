#include "plugins/devices/ve/runtime/linking.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <memory>
#include <vector>

#include "plugins/devices/gpu/runtime/driver_cache.h"
#include "sdk/error.h"
#include "support/crypto/checksum.h"
#include "support/os/descriptor.h"
#include "support/os/environment.h"
#include "support/os/process.h"
#include "support/text/text.h"

namespace sol::ve {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLauncherSource = R"(#include <stdint.h>
#include <stdlib.h>

typedef void (*Entry)(void* const* buffers, const int64_t* sizes, int64_t task, void* scratch);

long sol_run(const uint64_t* launch, long words) {
  for (const uint64_t* end = launch + words; launch < end; launch += 4 + launch[2] + launch[3]) {
    const int64_t* sizes = (const int64_t*)launch + 4 + launch[2];
    int64_t grid[2] = {0, 0};
    void* answer = grid;
    ((Entry)launch[1])(&answer, sizes, 0, 0);
    int failures = 0;
#pragma omp parallel reduction(+ : failures)
    {
      void* scratch = malloc(grid[1] + 8);
      failures += !scratch;
#pragma omp for schedule(dynamic)
      for (int64_t task = 0; task < grid[0]; ++task) {
        if (scratch) ((Entry)launch[0])((void* const*)launch + 4, sizes, task, scratch);
      }
      free(scratch);
    }
    if (failures) return 1;
  }
  return 0;
}
)";

void write(const fs::path& path, std::string_view bytes) {
  const Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0700));
  if (!file || !writeWhole(file, bytes)) failSystem("cannot write " + path.string());
}

std::string read(const fs::path& path) { return readWhole(Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC))); }

void link(const fs::path& folder, std::string_view archive) {
  write(folder / "launcher.c", kLauncherSource);
  write(folder / "kernels.a", archive);
  const std::vector<std::string> words{findCompiler(),
                                       "-shared",
                                       "-fpic",
                                       "-fopenmp",
                                       "-o",
                                       folder / "kernels.so",
                                       folder / "launcher.c",
                                       "-Wl,--whole-archive," + (folder / "kernels.a").string() + ",--no-whole-archive",
                                       "-lm"};
  const Descriptor log(memfd_create("log", MFD_CLOEXEC));
  if (!log) failSystem("cannot start " + words[0]);
  const Command command{.words = words,
                        .inherited = {{log.get(), STDOUT_FILENO}, {log.get(), STDERR_FILENO}},
                        .distance = Distance::None};
  if (reap(spawn(command)) != 0)
    fail(SOL_UNAVAILABLE, "{} cannot link the kernels: {}", words[0], clipped(readWhole(log), 1000));
}

}  // namespace

std::string findCompiler() {
  std::string path = environment("SOL_NCC");
  if (path.empty()) path = "/opt/nec/ve/bin/ncc";
  if (access(path.c_str(), X_OK) != 0)
    fail(SOL_UNAVAILABLE, "{} is missing, and only NEC's compiler can link the kernels; SOL_NCC may name it", path);
  return path;
}

void withLibrary(std::string_view archive, const std::function<void(const fs::path&)>& use) {
  std::string folder = fs::temp_directory_path() / "sol-ve-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) failSystem("cannot make " + folder);
  const auto remove = [](const std::string* path) {
    std::error_code ignored;
    fs::remove_all(*path, ignored);
  };
  const std::unique_ptr<const std::string, decltype(remove)> atExit(&folder, remove);
  const fs::path library = fs::path(folder) / "kernels.so";
  const std::string key = fmt::format("ve {} {} {}", findCompiler(), checksum(kLauncherSource), checksum(archive));
  if (const std::string known = gpu::recall(key); !known.empty()) {
    write(library, known);
  } else {
    link(folder, archive);
    gpu::remember(key, read(library));
  }
  use(library);
}

}  // namespace sol::ve
