#include "runtime/executor/sizes.h"

#include <sol/dtypes.h>

// False if it overflows. Only an empty tensor divides by zero, so any quotient would do.
static bool combine(int64_t kind, int64_t a, int64_t b, int64_t* result) {
  if (kind == SOL_SIZE_ADD) return !__builtin_add_overflow(a, b, result);
  if (kind == SOL_SIZE_MUL || (kind == SOL_SIZE_FLOOR_DIV && b == -1)) return !__builtin_mul_overflow(a, b, result);
  if (kind == SOL_SIZE_FLOOR_DIV) *result = b == 0 ? a : a / b - (a % b != 0 && (a < 0) != (b < 0));
  if (kind != SOL_SIZE_FLOOR_DIV) *result = (kind == SOL_SIZE_MIN) == (a < b) ? a : b;
  return true;
}

bool sol_evaluate_sizes(const SolPlan* plan, int64_t* sizes) {
  const SolSize* rows = SOL_PLAN_ITEMS(plan, SolSize, plan->sizes);
  for (int32_t i = 0; i < plan->sizes.count; ++i) {
    const SolSize row = rows[i];
    if (row.kind == SOL_SIZE_CONSTANT) sizes[i] = row.a;
    if (row.kind > SOL_SIZE_SYMBOL && !combine(row.kind, sizes[row.a], sizes[row.b], &sizes[i])) return false;
  }
  return true;
}

static bool has_type(const SolBuffer* buffer, const SolView* tensor) {
  return tensor->dtype == buffer->dtype && tensor->rank == buffer->shape.count;
}

// Dimensions of size 1 may have any stride, and so may all of a tensor without elements.
static bool has_order(const SolView* tensor, const int32_t* order) {
  bool dense = true;
  int64_t stride = 1;
  int32_t inner = tensor->rank;
  for (int32_t i = tensor->rank - 1; i >= 0; --i) {
    const int32_t axis = order[i];
    if (tensor->shape[axis] == 1) continue;
    dense = dense && (tensor->strides ? tensor->strides[axis] == stride : axis < inner);
    inner = axis;
    if (__builtin_mul_overflow(stride, tensor->shape[axis], &stride)) stride = INT64_MAX;
  }
  return dense || stride == 0;
}

SolFit sol_buffer_fit(const SolPlan* plan, int32_t number, const SolView* tensor, const int64_t* sizes) {
  const SolBuffer* buffer = sol_buffer(plan, number);
  if (!has_type(buffer, tensor)) return SOL_OTHER_TYPE;
  const int32_t* shape = SOL_PLAN_ITEMS(plan, int32_t, buffer->shape);
  for (int32_t axis = 0; axis < tensor->rank; ++axis) {
    if (tensor->shape[axis] == sizes[shape[axis]]) continue;
    const bool constant = SOL_PLAN_ITEMS(plan, SolSize, plan->sizes)[shape[axis]].kind == SOL_SIZE_CONSTANT;
    return constant ? SOL_OTHER_CONSTANT : SOL_OTHER_VARIABLE;
  }
  return has_order(tensor, SOL_PLAN_ITEMS(plan, int32_t, buffer->order)) ? SOL_FITS : SOL_OTHER_LAYOUT;
}

static SolFit check_extent(const SolPlan* plan, const SolBuffer* buffer, const int64_t* sizes, int64_t most) {
  const int32_t* shape = SOL_PLAN_ITEMS(plan, int32_t, buffer->shape);
  int64_t elements = 1;
  for (int32_t axis = 0; axis < buffer->shape.count; ++axis) {
    if (sizes[shape[axis]] < 0) return SOL_AGAINST_ASSUMPTIONS;
    if (__builtin_mul_overflow(elements, sizes[shape[axis]], &elements)) return SOL_TOO_LARGE;
  }
  return elements > most ? SOL_TOO_LARGE : SOL_FITS;
}

SolFit sol_bind(const SolPlan* plan, const SolView* inputs, int64_t most_elements, int64_t* sizes, int32_t* buffer) {
  const int32_t count = sol_forward(plan)->inputs.count;
  for (int32_t i = 0; i < count; ++i) {
    if (inputs[i].rank == SOL_UNCHECKED || has_type(sol_buffer(plan, i), &inputs[i])) continue;
    *buffer = i;
    return SOL_OTHER_TYPE;
  }
  // A symbol is at least 1, so an empty dimension then fails to fit.
  const SolSymbol* symbols = SOL_PLAN_ITEMS(plan, SolSymbol, plan->symbols);
  for (int32_t i = 0; i < plan->symbols.count; ++i) {
    const int64_t multiple = SOL_PLAN_ITEMS(plan, SolSize, plan->sizes)[symbols[i].size].b;
    const int64_t given = inputs[symbols[i].input].shape[symbols[i].axis] / (multiple > 1 ? multiple : 1);
    sizes[symbols[i].size] = given > 1 ? given : 1;
  }
  *buffer = -1;
  if (!sol_evaluate_sizes(plan, sizes)) return SOL_TOO_LARGE;
  for (int32_t i = 0; i < count; ++i) {
    const SolFit fit = inputs[i].rank == SOL_UNCHECKED ? SOL_FITS : sol_buffer_fit(plan, i, &inputs[i], sizes);
    if (fit == SOL_FITS) continue;
    *buffer = i;
    return fit;
  }
  for (int32_t i = 0; i < plan->assumptions.count; ++i) {
    if (sizes[SOL_PLAN_ITEMS(plan, int32_t, plan->assumptions)[i]] < 0) return SOL_AGAINST_ASSUMPTIONS;
  }
  for (int32_t i = 0; i < plan->buffers.count; ++i) {
    const SolFit fit = check_extent(plan, sol_buffer(plan, i), sizes, most_elements);
    if (fit == SOL_FITS) continue;
    *buffer = i;
    return fit;
  }
  return SOL_FITS;
}

int32_t sol_dtype_bytes(int32_t dtype) {
#define BYTES(enumerator, name, long_name, code, bytes) bytes,
  static const int32_t TABLE[] = {SOL_DTYPES(BYTES)};
  return TABLE[dtype];
}

int64_t sol_buffer_bytes(const SolPlan* plan, int32_t number, const int64_t* sizes) {
  const SolBuffer* buffer = sol_buffer(plan, number);
  int64_t bytes = sol_dtype_bytes(buffer->dtype);
  for (int32_t axis = 0; axis < buffer->shape.count; ++axis)
    bytes *= sizes[SOL_PLAN_ITEMS(plan, int32_t, buffer->shape)[axis]];
  return bytes;
}
