// The CPU runtime. Launches are batched in their queue, and run when something needs their results.
#include <errno.h>

#include "runtime/executor/failure.h"
#include "runtime/host/batch.h"
#include "runtime/host/code_object.h"
#include "runtime/host/memory.h"
#include "runtime/host/processor.h"
#include "runtime/host/runtimes.h"

struct SolKernel {
  SolHostKernel entries;
  SolKernel* next;
};

// Only one thread at a time may call `find` on a module.
struct SolModule {
  SolBytes object;
  bool mapped;
  SolKernel* kernels;
};

static SolBatch* batch_of(SolQueue* queue) { return (SolBatch*)queue; }

static SolStatus open_queue(uint32_t device, uint32_t threads, SolQueue** queue, const SolSink* error) {
  if (device != 0) return sol_fail(error, SOL_UNAVAILABLE, "there is no %s device %u", sol_processor_family(), device);
  const uint32_t cores = sol_processor_cores();
  *queue = (SolQueue*)sol_batch_open((int)(threads == 0 || threads > cores ? cores : threads), sol_pool_run);
  return *queue ? SOL_OK : sol_out_of_memory(error);
}

static void close_queue(SolQueue* queue) { sol_batch_close(batch_of(queue)); }

static SolStatus allocate(SolQueue* queue, size_t bytes, void** memory, const SolSink* error) {
  (void)queue;
  *memory = sol_allocate_aligned(bytes);
  return *memory ? SOL_OK : sol_fail(error, SOL_UNAVAILABLE, "out of memory: cannot allocate %zu bytes", bytes);
}

static void release(SolQueue* queue, void* memory) {
  sol_batch_run(batch_of(queue));
  free(memory);
}

static SolStatus finish(SolQueue* queue, const SolSink* error) {
  (void)error;
  sol_batch_run(batch_of(queue));
  return SOL_OK;
}

static SolStatus copy(SolQueue* queue, void* to, const void* from, size_t bytes, const SolSink* error) {
  finish(queue, error);
  if (bytes > 0) memmove(to, from, bytes);
  return SOL_OK;
}

SolStatus sol_host_adopt(SolBytes object, SolModule** module, const SolSink* error) {
  SOL_TRY(sol_code_check(object, error));
  *module = calloc(1, sizeof **module);
  if (!*module) return sol_out_of_memory(error);
  (*module)->object = object;
  return SOL_OK;
}

static SolStatus load(uint32_t device, SolBytes object, SolModule** module, const SolSink* error) {
  (void)device;
  if (object.size == 0) return sol_host_adopt(object, module, error);
  char* code = mmap(NULL, object.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (code == MAP_FAILED) return sol_out_of_memory(error);
  memcpy(code, object.data, object.size);
  // Linux brings the instruction cache up to date as a page becomes executable.
  const SolStatus status = mprotect(code, object.size, PROT_READ | PROT_EXEC) == 0
                               ? sol_host_adopt((SolBytes){code, object.size}, module, error)
                               : sol_fail(error, SOL_UNAVAILABLE, "cannot load the kernels: %s", strerror(errno));
  if (status == SOL_OK) (*module)->mapped = true;
  if (status != SOL_OK) munmap(code, object.size);
  return status;
}

static void unload(SolModule* module) {
  while (module->kernels) {
    SolKernel* first = module->kernels;
    module->kernels = first->next;
    free(first);
  }
  if (module->mapped) munmap((void*)module->object.data, module->object.size);
  free(module);
}

static SolStatus find(SolModule* module, const char* symbol, const SolKernel** kernel, const SolSink* error) {
  static const char* const SUFFIXES[] = {"", SOL_GRID_SUFFIX, SOL_ARGUMENTS_SUFFIX};
  SolEntry entries[3];
  for (int i = 0; i < 3; ++i) {
    const size_t offset = sol_code_find(module->object, symbol, SUFFIXES[i]);
    if (offset == 0) return sol_fail(error, SOL_INVALID, "the code object has no kernel %s", symbol);
    entries[i] = (SolEntry)(module->object.data + offset);
  }
  SolKernel* found = malloc(sizeof *found);
  if (!found) return sol_out_of_memory(error);
  *found = (SolKernel){sol_host_kernel(entries[0], entries[1], entries[2]), module->kernels};
  *kernel = module->kernels = found;
  return SOL_OK;
}

static SolStatus launch(SolQueue* queue, const SolLaunch* launch, const SolSink* error) {
  return sol_batch_add(batch_of(queue), &launch->kernel->entries, launch->buffers, launch->sizes)
             ? SOL_OK
             : sol_out_of_memory(error);
}

SolStatus sol_host_reserve(SolQueue* queue, const SolKernel* kernel, const int64_t* sizes, const SolSink* error) {
  return sol_batch_reserve(batch_of(queue), &kernel->entries, sizes) ? SOL_OK : sol_out_of_memory(error);
}

const SolRuntimePlugin* sol_host_runtime(void) {
  static const SolRuntimePlugin table = {
      .header = {sizeof(SolRuntimePlugin), SOL_ABI_VERSION, SOL_HOST_RUNTIME, "1"},
      .open = open_queue,
      .close = close_queue,
      .allocate = allocate,
      .release = release,
      .upload = copy,
      .download = copy,
      .load = load,
      .unload = unload,
      .find = find,
      .launch = launch,
      .finish = finish,
  };
  return &table;
}
