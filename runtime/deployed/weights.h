#pragma once

#include <sol/plugin.h>

#include "runtime/deployed/tables.h"

typedef struct SolWeights {
  const SolTables* tables;
  const char* path;
  int file;
} SolWeights;

// Fails unless the file's header and length match the tables.
SolStatus sol_weights_open(SolWeights* weights, const SolTables* tables, const char* path, const SolSink* error);
void sol_weights_close(SolWeights* weights);
// Fails if the tensor is damaged.
SolStatus sol_weights_read(const SolWeights* weights, int64_t number, void* memory, const SolSink* error);
