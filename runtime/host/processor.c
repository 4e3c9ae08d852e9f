#include "runtime/host/processor.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __x86_64__
#include <cpuid.h>

static const char* const ARCHITECTURES[] = {"avx512", "avx2", "sse4", NULL};

const char* sol_processor_family(void) { return "x86"; }

enum Register { EAX, EBX, ECX, EDX };

static bool has_bits(unsigned leaf, unsigned subleaf, enum Register which, unsigned bits) {
  unsigned values[4] = {0, 0, 0, 0};
  __get_cpuid_count(leaf, subleaf, &values[EAX], &values[EBX], &values[ECX], &values[EDX]);
  return (values[which] & bits) == bits;
}

static bool system_saves(unsigned registers) {
  unsigned saved = 0;
  __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  return (saved & registers) == registers;
}

// The architectures are the levels x86-64-v2, v3 and v4.
bool sol_processor_has(const char* feature) {
  if (!has_bits(1, 0, ECX, bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT)) return false;
  if (strcmp(feature, "sse4") == 0) return true;
  if (!has_bits(1, 0, ECX, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE | bit_OSXSAVE) || !system_saves(0x6) ||
      !has_bits(7, 0, EBX, bit_AVX2 | bit_BMI | bit_BMI2))
    return false;
  if (strcmp(feature, "avx2") == 0) return true;
  if (strcmp(feature, "avx2-vnni") == 0) return has_bits(7, 1, EAX, bit_AVXVNNI);
  if (!has_bits(7, 0, EBX, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL) ||
      !system_saves(0xe6))
    return false;
  if (strcmp(feature, "avx512-vnni") == 0) return has_bits(7, 0, ECX, bit_AVX512VNNI);
  return strcmp(feature, "avx512") == 0 || (strcmp(feature, "bf16") == 0 && has_bits(7, 1, EAX, bit_AVX512BF16));
}
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#include <sys/prctl.h>

// 128-bit SVE is no wider than NEON, but is preferred for its predication.
static const char* const ARCHITECTURES[] = {"sve512", "sve", "sve128", "neon", NULL};

const char* sol_processor_family(void) { return "arm64"; }

bool sol_processor_has(const char* feature) {
  if (strcmp(feature, "neon") == 0) return true;
  if (strcmp(feature, "bf16") == 0) return (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
  if (strcmp(feature, "dotprod") == 0) return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  if (strcmp(feature, "i8mm") == 0) return sol_processor_has("dotprod") && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
  const int length = (getauxval(AT_HWCAP) & HWCAP_SVE) == 0 ? -1 : prctl(PR_SVE_GET_VL, 0, 0, 0, 0);
  const int bits = length < 0 ? 0 : 8 * (length & PR_SVE_VL_LEN_MASK);
  for (int i = 0; i < 3; ++i) {
    if (strcmp(feature, ARCHITECTURES[i]) == 0) return bits >= 512 >> i;
  }
  return false;
}
#else
#error "SOL runs on x86-64 and AArch64"
#endif

const char* sol_processor_architecture(void) {
#ifdef __ANDROID__
  return "android";  // The other architectures use a register that Android reserves.
#endif
  const char* const* name = ARCHITECTURES;
  while (*name && !sol_processor_has(*name)) ++name;
  return *name;
}

// Virtual machines give one name to several CPU generations, so the model numbers are included.
void sol_processor_model(char* text, size_t room) {
  static const char* const NUMBERS[] = {"cpu family", "model", "CPU implementer", "CPU part"};
  char name[128] = "CPU";
  char numbers[64] = "";
  char line[4096];
  FILE* info = fopen("/proc/cpuinfo", "re");
  while (info && fgets(line, sizeof line, info) && line[0] != '\n') {
    char* value = strstr(line, ": ");
    if (!value) continue;
    value[strcspn(value, "\n")] = '\0';
    line[strcspn(line, "\t")] = '\0';
    if (strcmp(line, "model name") == 0) snprintf(name, sizeof name, "%s", value + 2);
    for (size_t i = 0; i < sizeof NUMBERS / sizeof *NUMBERS; ++i) {
      const size_t used = strlen(numbers);
      if (strcmp(line, NUMBERS[i]) == 0)
        snprintf(numbers + used, sizeof numbers - used, "%s%s", used ? "/" : "", value + 2);
    }
  }
  if (info) fclose(info);
  snprintf(text, room, "%s (%s)", name, numbers);
}

int sol_processor_cores(void) {
  uint64_t mask[64] = {0};
  syscall(SYS_sched_getaffinity, 0, sizeof mask, mask);
  int cores = 0;
  for (size_t bit = 0; bit < 8 * sizeof mask; ++bit) cores += (int)(mask[bit / 64] >> bit % 64 & 1U);
  char line[64];
  FILE* limit = fopen("/sys/fs/cgroup/cpu.max", "re");
  if (limit && fgets(line, sizeof line, limit)) {
    char* rest = NULL;
    const long quota = strtol(line, &rest, 10);
    const long period = strtol(rest, NULL, 10);
    if (quota > 0 && period > 0 && quota < cores * period) cores = (int)((quota + period - 1) / period);
  }
  if (limit) fclose(limit);
  return cores > 0 ? cores : 1;
}
