#include "plugins/devices/cpu/isa.h"

#include <sys/auxv.h>

#include <array>
#include <fstream>

#include "sdk/error.h"

namespace sol::cpu {
namespace {

constexpr std::string_view kX86 = "x86_64-unknown-linux-gnu";

// Without fast-gather, LLVM turns a masked gather into a branch for each lane.
constexpr auto kIsas = std::to_array<Isa>({
    {"avx512", "x86", kX86, "x86-64-v4", "+fast-gather", 16, 32, "+fast-gather,+avx512bf16"},
    {"avx2", "x86", kX86, "x86-64-v3", "+fast-gather", 8, 16},
    {"sse4", "x86", kX86, "x86-64-v2", "", 4, 16},
    {"neon", "arm64", "aarch64-unknown-linux-gnu", "generic", "+neon", 4, 32, "+neon,+bf16"},
    // Never chosen. They run the loops of AVX-512 and NEON on x86 machines that lack those, for tests.
    {"avx512-shaped", "x86", kX86, "x86-64-v3", "+fast-gather", 16, 32},
    {"neon-shaped", "x86", kX86, "x86-64-v2", "", 4, 32},
});

bool hostRuns(const Isa& isa) {
#ifdef __x86_64__
  if (isa.processor == "x86-64-v4") return __builtin_cpu_supports("x86-64-v4") != 0;
  if (isa.processor == "x86-64-v3") return __builtin_cpu_supports("x86-64-v3") != 0;
  return isa.processor == "x86-64-v2" && __builtin_cpu_supports("x86-64-v2") != 0;
#elif defined(__aarch64__)
  return isa.device == "arm64";
#else
  return false;
#endif
}

}  // namespace

const Isa& isaNamed(std::string_view name) {
  for (const Isa& isa : kIsas) {
    if (isa.name == name) return isa;
  }
  fail(SOL_INVALID, "the CPU plugin knows no architecture \"{}\"", name);
}

std::vector<const Isa*> hostIsas() {
  std::vector<const Isa*> found;
  for (const Isa& isa : kIsas) {
    if (hostRuns(isa)) found.push_back(&isa);
  }
  return found;
}

bool hostHasBFloat() {
#ifdef __x86_64__
  return __builtin_cpu_supports("x86-64-v4") != 0 && __builtin_cpu_supports("avx512bf16") != 0;
#elif defined(__aarch64__)
  return (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
#else
  return false;
#endif
}

std::string hostModel() {
  // Virtual machines give one name to several generations, so the numbers count too.
  std::string name = "CPU";
  std::vector<std::string> numbers;
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line) && !line.empty();) {
    const size_t colon = line.find(": ");
    if (colon == std::string::npos) continue;
    const std::string key = line.substr(0, line.find('\t'));
    if (key == "model name") name = line.substr(colon + 2);
    if (key == "cpu family" || key == "model" || key == "CPU implementer" || key == "CPU part") {
      numbers.push_back(line.substr(colon + 2));
    }
  }
  return fmt::format("{} ({})", name, fmt::join(numbers, "/"));
}

}  // namespace sol::cpu
