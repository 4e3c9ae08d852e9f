// The CPU plugin's images. Each is an ELF shared object with one segment and no relocations, so its bytes run as they
// are, from the start of any executable page.
#pragma once

#include <sol/plugin.h>

#ifdef __cplusplus
extern "C" {
#endif

// A symbol for each feature of the processor that its code needs.
#define SOL_NEEDS_PREFIX "sol_needs_"

// Fails with what this processor lacks, if it cannot run the image.
SolStatus sol_image_check(SolBytes image, const SolSink* error);
// The offset of the symbol with that name and suffix, or 0.
size_t sol_image_find(SolBytes image, const char* name, const char* suffix);

#ifdef __cplusplus
}
#endif
