// The CPU plugin's code objects. Each is an ELF shared object with one segment and no relocations, so it runs
// unmodified from the start of any executable page.
#pragma once

#include <sol/plugin.h>

#ifdef __cplusplus
extern "C" {
#endif

// A code object has a symbol with this prefix for each processor feature that it needs.
#define SOL_NEEDS_PREFIX "sol_needs_"

// Fails with what this processor lacks, if it cannot run the code object.
SolStatus sol_code_check(SolBytes object, const SolSink* error);
// The offset of the symbol with that name and suffix, or 0.
size_t sol_code_find(SolBytes object, const char* name, const char* suffix);

#ifdef __cplusplus
}
#endif
