// From a call's inputs to the values of a plan's sizes.
#pragma once

#include <sol/plugin.h>

#include "kit/program.h"
#include "kit/types.h"

// Fails with the input's name unless the plan holds for these dtypes and shapes.
SolStatus sol_sizes_bind(const SolProgram* program, const SolProgramPlan* plan, const SolTensor* inputs, int64_t* sizes,
                         const SolSink* error);

int64_t sol_sizes_bytes(const SolProgram* program, const SolProgramBuffer* buffer, const int64_t* sizes);
// Its dtype, rank and shape.
void sol_sizes_describe(const SolProgram* program, const SolProgramBuffer* buffer, const int64_t* sizes,
                        SolTensor* tensor);
