#pragma once

#include <sol/plugin.h>

#include "kit/program.h"

typedef struct SolWeights {
  const SolProgram* program;
  const char* path;
  int file;
} SolWeights;

// Fails unless it is the program's own file, and whole as far as its header and its length tell.
SolStatus sol_weights_open(SolWeights* weights, const SolProgram* program, const char* path, const SolSink* error);
void sol_weights_close(SolWeights* weights);
// Fails if the tensor is damaged.
SolStatus sol_weights_read(const SolWeights* weights, int64_t number, void* memory, const SolSink* error);
