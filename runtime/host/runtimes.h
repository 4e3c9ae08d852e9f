// The runtimes that deployed libraries and the runner use: the built-in CPU one, and plugins' runtime halves.
#pragma once

#include <sol/plugin.h>
#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SOL_HOST_RUNTIME "cpu"

const SolRuntimePlugin* sol_host_runtime(void);
// Like the CPU runtime's `load`, without the copy. The code object must be executable and outlive the module.
SolStatus sol_host_adopt(SolBytes object, SolModule** module, const SolSink* error);
// Reserves scratch memory, so that this launch allocates nothing.
SolStatus sol_host_reserve(SolQueue* queue, const SolKernel* kernel, const int64_t* sizes, const SolSink* error);

// A file without a folder is looked for beside this code, and then wherever the system looks for libraries.
SolStatus sol_runtime_open(const char* file, const SolRuntimePlugin** runtime, const SolSink* error);

#ifdef __cplusplus
}
#endif
