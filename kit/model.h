// A deployed library's functions, each of which it exports under the model's name: see templates/model.h.in.
#pragma once

#include "kit/program.h"
#include "kit/types.h"

typedef struct SolModel SolModel;

// The library adds the first argument or two.
void sol_model_example(const SolProgram* program, SolTensor* inputs);
SolResult sol_model_open(const SolProgram* program, const char* images, const char* weights,
                         const SolOpenOptions* options, SolModel** model, SolMessage* message);

void sol_model_close(SolModel* model);
const char* sol_model_target(const SolModel* model);
SolResult sol_model_shapes(SolModel* model, const SolTensor* inputs, SolTensor* outputs, SolMessage* message);
SolResult sol_model_reserve(SolModel* model, const SolTensor* inputs, size_t calls, SolMessage* message);
SolResult sol_model_run(SolModel* model, const SolTensor* inputs, SolTensor* outputs, SolMessage* message);
