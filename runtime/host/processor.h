// Detects this machine's processor: its family, features and cores.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifdef __ANDROID__
#define SOL_SYSTEM "android"
#elif defined(__aarch64__)
#define SOL_SYSTEM "aarch64-linux"
#else
#define SOL_SYSTEM "x86_64-linux"
#endif

// "x86" or "arm64".
const char* sol_processor_family(void);
// `feature` is one of the CPU plugin's architecture names, or "bf16".
bool sol_processor_has(const char* feature);
// The supported architecture with the widest vectors. Null if there is none.
const char* sol_processor_architecture(void);
void sol_processor_model(char* text, size_t room);
// The number of cores in the affinity mask, or the cgroup's quota if that is less.
int sol_processor_cores(void);

#ifdef __cplusplus
}
#endif
