// The runtimes of deployed libraries and of the runner: the processor's, which is built in, and plugins' halves.
#pragma once

#include <sol/plugin.h>
#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SOL_HOST_RUNTIME "cpu"

const SolRuntimePlugin* sol_host_runtime(void);
// As its `load`, for an image that is executable where it lies, and stays there.
SolStatus sol_host_adopt(SolBytes image, SolModule** module, const SolSink* error);
// So that such a launch allocates nothing.
SolStatus sol_host_reserve(SolQueue* queue, const SolKernel* kernel, const int64_t* sizes, const SolSink* error);

// A file without a folder is looked for beside this code, and then wherever the system looks for libraries.
SolStatus sol_runtime_open(const char* file, const SolRuntimePlugin** runtime, const SolSink* error);

#define SOL_HAS_ENTRY(runtime, entry) \
  ((runtime)->header.struct_size > offsetof(SolRuntimePlugin, entry) && (runtime)->entry != NULL)

#ifdef __cplusplus
}
#endif
