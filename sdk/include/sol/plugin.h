/* The C ABI between SOL and its plugins.
 *
 * A plugin is a shared object that exports one of the three entry points at the end of this file. Each returns a
 * table that lives as long as the library. Tables only grow at their end: the host reads `struct_size` before it
 * touches a newer field. No C++ type or exception crosses this boundary; structured data crosses as the Cap'n Proto
 * messages in sdk/schemas.
 */
#ifndef SOL_PLUGIN_H
#define SOL_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SOL_ABI_VERSION 1
#define SOL_EXPORT __attribute__((visibility("default")))

typedef enum SolStatus {
  SOL_OK = 0,
  SOL_INVALID = 1,     /* The request is malformed: the caller's fault. */
  SOL_UNSUPPORTED = 2, /* The request is well formed, but SOL cannot compile it. */
  SOL_UNAVAILABLE = 3, /* A daemon, device or resource is missing. */
  SOL_INTERNAL = 4     /* SOL's or the plugin's fault. */
} SolStatus;

/* Borrowed for the length of the call. */
typedef struct SolBytes {
  const char* data;
  size_t size;
} SolBytes;

/* Takes a call's answer: its result on SOL_OK, otherwise a message for the user. The host copies the bytes. */
typedef struct SolSink {
  size_t struct_size;
  void* context;
  void (*write)(void* context, SolBytes bytes);
} SolSink;

/* Called in a worker process, from one thread at a time. */
typedef SolStatus (*SolCall)(SolBytes request, const SolSink* answer);

typedef struct SolPluginHeader {
  size_t struct_size; /* Of the whole table. */
  uint32_t abi_version;
  const char* name;
  const char* version; /* Also names any library whose upgrade changes the plugin's output. */
} SolPluginHeader;

typedef struct SolFrameworkPlugin {
  SolPluginHeader header;
  SolCall parse; /* The framework's own bytes -> Graph */
} SolFrameworkPlugin;

/* The half of a device plugin that generates code. */
typedef struct SolCompilerPlugin {
  SolPluginHeader header;
  SolCall describe;  /* Nothing -> Description */
  SolCall schedules; /* SchedulesRequest -> Schedules. Null if there is nothing to tune. */
  SolCall compile;   /* KernelRequest -> KernelObject */
  SolCall link;      /* LinkRequest -> a code object for the runtime's `load` */
} SolCompilerPlugin;

typedef struct SolQueue SolQueue;
typedef struct SolModule SolModule;
typedef struct SolKernel SolKernel;

typedef struct SolLaunch {
  size_t struct_size;
  const SolKernel* kernel;
  void* const* buffers; /* Device addresses: the kernel's inputs, then its outputs. */
  const int64_t* sizes; /* The values of the kernel's symbolic sizes. */
  void* scratch;        /* Null, or the bytes that `scratch_bytes` asks for. */
  size_t buffer_count;  /* The two counts are for runtimes that forward launches elsewhere. */
  size_t size_count;
} SolLaunch;

/* The device's peak rates with a queue's threads, for the roofline. */
typedef struct SolCeilings {
  size_t struct_size;
  double operations_per_second; /* In float32. A multiply-add counts as two. */
  double memory_bytes_per_second;
  double cache_bytes_per_second; /* The bandwidth of the largest per-core cache. */
  size_t cache_bytes;            /* The size of the last-level cache. */
} SolCeilings;

/* The half of a device plugin that runs code, inside the user's process. A queue serves one thread at a time and keeps
 * its work in order. Modules and their kernels may be shared by the queues of one device. */
typedef struct SolRuntimePlugin {
  SolPluginHeader header;
  SolStatus (*open)(uint32_t device_index, uint32_t threads, SolQueue** queue, const SolSink* error);
  void (*close)(SolQueue* queue);
  SolStatus (*allocate)(SolQueue* queue, size_t bytes, void** memory, const SolSink* error);
  void (*release)(SolQueue* queue, void* memory);
  SolStatus (*upload)(SolQueue* queue, void* device, const void* host, size_t bytes, const SolSink* error);
  /* Waits for the queue's earlier work. */
  SolStatus (*download)(SolQueue* queue, void* host, const void* device, size_t bytes, const SolSink* error);
  SolStatus (*load)(uint32_t device_index, SolBytes binary, SolModule** module, const SolSink* error);
  void (*unload)(SolModule* module);
  /* The kernel belongs to the module. */
  SolStatus (*find)(SolModule* module, const char* symbol, const SolKernel** kernel, const SolSink* error);
  SolStatus (*launch)(SolQueue* queue, const SolLaunch* launch, const SolSink* error);
  SolStatus (*finish)(SolQueue* queue, const SolSink* error);
  /* The entries from here on are optional: a table may end before them, or hold null. */
  SolStatus (*measure)(SolQueue* queue, SolCeilings* ceilings, const SolSink* error);
  /* Nothing, or "load" to measure utilization too -> a Description with only its devices, in index order. A runtime
   * with this entry has device memory, which the host reaches only through `upload` and `download`. The host may add
   * offsets to device addresses, and use them with any queue of the device. */
  SolCall devices;
  /* Allocates a texture with four float32 or float16 elements per texel. Its address is an opaque handle: it can only
   * be passed to a launch, released, or copied whole, row by row. */
  SolStatus (*allocate_image)(SolQueue* queue, size_t width, size_t height, size_t element_bytes, void** texture,
                              const SolSink* error);
  /* The next three entries are for zero-copy calls on a framework's device tensors. After `follow`, the queue's work
   * goes to that vendor stream and may use the framework's addresses. `submit` ensures that all work is enqueued there,
   * and does not wait. A SYCL queue lends only its context: its own work must be finished, and `submit` waits. */
  SolStatus (*follow)(SolQueue* queue, void* stream, const SolSink* error);
  SolStatus (*submit)(SolQueue* queue, const SolSink* error);
  SolStatus (*scratch_bytes)(const SolKernel* kernel, const int64_t* sizes, size_t* bytes, const SolSink* error);
  /* Times work by the device's own clock. A call with a null `seconds` marks the start. The next call waits for the
   * work since then, and says how long it took, or NaN if this device has no such clock. */
  SolStatus (*clock)(SolQueue* queue, double* seconds, const SolSink* error);
  /* How many launches of this queue a vendor's library has run in place of the kernel. */
  uint64_t (*library_calls)(const SolQueue* queue);
} SolRuntimePlugin;

/* Whether a runtime's table is long enough for an optional entry, and has it. */
#define SOL_HAS_ENTRY(runtime, entry) \
  ((runtime)->header.struct_size > offsetof(SolRuntimePlugin, entry) && (runtime)->entry != NULL)

SOL_EXPORT const SolFrameworkPlugin* sol_framework_plugin(void);
SOL_EXPORT const SolCompilerPlugin* sol_compiler_plugin(void);
SOL_EXPORT const SolRuntimePlugin* sol_runtime_plugin(void);

#ifdef __cplusplus
}
#endif

#endif
