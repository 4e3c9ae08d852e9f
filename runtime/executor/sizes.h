// From a call's inputs to the values of a plan's sizes, and from those to its buffers' shapes.
#pragma once

#include <sol/plan.h>
#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

// The tensor type of all code that runs plans. It owns nothing.
typedef struct SolView {
  void* data;      // May be null if it has no elements.
  bool on_device;  // Whether `data` is an address of a device with memory of its own.
  int32_t dtype;
  int32_t rank;
  const int64_t* shape;
  const int64_t* strides;  // In elements. Null for row-major order.
} SolView;

// A value for `rank` that skips the checks, for an input that is known to fit and has no variable size.
enum { SOL_UNCHECKED = -1 };

typedef enum SolFit {
  SOL_FITS,
  SOL_OTHER_TYPE,  // Another dtype or rank.
  SOL_OTHER_CONSTANT,
  SOL_OTHER_VARIABLE,  // A variable size is 0, or differs from another that is the same in the plan.
  SOL_OTHER_LAYOUT,
  SOL_AGAINST_ASSUMPTIONS,
  SOL_TOO_LARGE
} SolFit;

// Evaluates all `sizes`. If the plan does not fit these inputs, `buffer` gets the buffer at fault, or -1 if none is.
// `most_elements` is the largest tensor that its kernels can index.
SolFit sol_bind(const SolPlan* plan, const SolView* inputs, int64_t most_elements, int64_t* sizes, int32_t* buffer);
// Evaluates the remaining sizes once those of the symbols are filled in. False if one overflows.
bool sol_evaluate_sizes(const SolPlan* plan, int64_t* sizes);

SolFit sol_buffer_fit(const SolPlan* plan, int32_t buffer, const SolView* tensor, const int64_t* sizes);
int64_t sol_buffer_bytes(const SolPlan* plan, int32_t buffer, const int64_t* sizes);
int32_t sol_dtype_bytes(int32_t dtype);

static inline const SolBuffer* sol_buffer(const SolPlan* plan, int32_t number) {
  return SOL_PLAN_ITEMS(plan, SolBuffer, plan->buffers) + number;
}

static inline const SolStage* sol_forward(const SolPlan* plan) { return SOL_PLAN_ITEMS(plan, SolStage, plan->stages); }

#ifdef __cplusplus
}
#endif
