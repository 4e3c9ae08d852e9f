#include "support/os/cores.h"

#include <dlfcn.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <thread>

namespace sol {
namespace {

unsigned lower(unsigned a, unsigned b) { return a == 0 || b == 0 ? a + b : std::min(a, b); }

// Version 2 has both numbers in one file. "max" and -1 mean no limit.
unsigned quotaIn(const std::filesystem::path& folder) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? static_cast<unsigned>((quota + period - 1) / period) : 0;
}

unsigned coresInMask() {
  // With OMP_PROC_BIND, OpenMP has bound this thread to one core, and only it knows the mask from before.
  if (void* count = openMpSymbol("omp_get_num_procs")) return reinterpret_cast<int (*)()>(count)();
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : std::thread::hardware_concurrency();
}

}  // namespace

void* openMpSymbol(const char* name) {
  // GCC's interface, which LLVM's and Intel's runtimes have too.
  const auto isRuntime = [](void* library) { return dlsym(library, "GOMP_parallel") != nullptr; };
  if (isRuntime(RTLD_DEFAULT)) return dlsym(RTLD_DEFAULT, name);
  for (const char* file : {"libgomp.so.1", "libomp.so", "libiomp5.so"}) {
    void* library = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
    if (library != nullptr && isRuntime(library)) return dlsym(library, name);
  }
  return nullptr;
}

unsigned cgroupQuota(const std::filesystem::path& membership, const std::filesystem::path& root) {
  unsigned lowest = 0;
  std::ifstream file(membership);
  for (std::string line; std::getline(file, line);) {  // "number:controllers:path"
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    // A container may see its own group as the root, whatever the path says.
    std::filesystem::path folder = root / controllers;
    lowest = lower(lowest, quotaIn(folder));
    for (const auto& part : std::filesystem::path(line.substr(second + 1)).relative_path()) {
      lowest = lower(lowest, quotaIn(folder /= part));
    }
  }
  return lowest;
}

double machineBusySeconds() {
  std::ifstream stat("/proc/stat");
  std::string label;
  std::array<double, 8> ticks{};  // User, nice, system, idle, I/O, two of interrupts, and stolen.
  stat >> label;
  for (double& each : ticks) stat >> each;
  return (ticks[0] + ticks[1] + ticks[2] + ticks[7]) / static_cast<double>(sysconf(_SC_CLK_TCK));
}

unsigned usableCores() {
  return std::max(lower(coresInMask(), cgroupQuota("/proc/self/cgroup", "/sys/fs/cgroup")), 1U);
}

}  // namespace sol
