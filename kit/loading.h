// Brings a deployed model onto its device: its kernels, its weights, and what is prepared from those.
#pragma once

#include "kit/workspace.h"

// Device memory that tensors are cut from, because drivers allocate slowly, and only so many times.
typedef struct SolBlock SolBlock;

// Chooses among the program's plans. Call sol_unload after a failure too.
SolStatus sol_load(SolLoaded* loaded, const SolProgram* program, const char* images, const SolOpenOptions* options,
                   const SolSink* error);
void sol_unload(SolLoaded* loaded);

// The workspace has its sizes bound. `blocks` gets what calls need, and has to be released after a failure too.
SolStatus sol_load_weights(SolWorkspace* workspace, const char* path, SolBlock** blocks, const SolSink* error);
void sol_release_blocks(SolWorkspace* workspace, SolBlock* blocks);
