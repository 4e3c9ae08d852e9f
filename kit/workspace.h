// All that one call of a deployed model writes to.
#pragma once

#include <stdbool.h>

#include "kit/sizes.h"

// Of each tensor on a device. Vendors' libraries want this much.
enum { SOL_ALIGNMENT = 256 };

// An empty tensor takes room too, because a kernel may read an element of it, which it ignores.
static inline int64_t sol_room_for(int64_t bytes) { return (bytes / SOL_ALIGNMENT + 1) * SOL_ALIGNMENT; }

// A plan on its device. Calls only read it.
typedef struct SolLoaded {
  const SolProgram* program;
  const SolProgramPlan* plan;
  const SolProgramBuffer* buffers;
  const SolRuntimePlugin* runtime;
  bool own_memory;
  uint32_t device;
  uint32_t threads;
  SolModule* module;
  const SolKernel** kernels;
  char** constants;  // For each buffer, its address if it is a weight or prepared.
} SolLoaded;

typedef struct SolWorkspace {
  const SolLoaded* loaded;
  struct SolWorkspace* next;
  SolQueue* queue;
  void* arena;
  int64_t arena_bytes;
  struct SolWorkspaceImage* images;
  int64_t* sizes;
  char** addresses;  // Of all buffers.
  // Of one launch.
  void** own_buffers;
  int64_t* own_sizes;
} SolWorkspace;

SolStatus sol_workspace_open(const SolLoaded* loaded, SolWorkspace** workspace, const SolSink* error);
void sol_workspace_close(SolWorkspace* workspace);

// These three need its `sizes` bound. After the first, a call at those sizes allocates nothing.
SolStatus sol_workspace_reserve(SolWorkspace* workspace, const SolSink* error);
SolStatus sol_workspace_prepare(SolWorkspace* workspace, const SolSink* error);
SolStatus sol_workspace_run(SolWorkspace* workspace, const SolTensor* inputs, const SolTensor* outputs,
                            const SolSink* error);
