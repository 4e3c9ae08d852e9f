#include "kit/sizes.h"

#include <stdbool.h>

#include "kit/failure.h"

static const char* const DTYPES[] = {"bool",   "uint8",  "int32",  "int64",   "float32",  "int8",   "int16",
                                     "uint16", "uint32", "uint64", "float16", "bfloat16", "float64"};

static void tell_type(const SolTensor* tensor, const SolSink* error) {
  const bool known = tensor->dtype >= 0 && tensor->dtype <= SOL_FLOAT64;
  sol_fail(error, SOL_INVALID, "%s[", known ? DTYPES[tensor->dtype] : "an unknown dtype");
  for (int axis = 0; axis < tensor->rank && axis < SOL_MAX_RANK; ++axis)
    sol_fail(error, SOL_INVALID, "%s%lld", axis ? ", " : "", (long long)tensor->shape[axis]);
  sol_fail(error, SOL_INVALID, "]");
}

static SolStatus mismatch(const SolProgram* program, const SolTensor* inputs, int64_t number, const char* why,
                          const SolSink* error) {
  const SolProgramPort* port = SOL_ITEMS(program, SolProgramPort, program->inputs) + number;
  sol_fail(error, SOL_INVALID, "the input \"%s\" takes %s, and got ", SOL_ITEMS(program, char, port->name),
           SOL_ITEMS(program, char, port->type));
  tell_type(&inputs[number], error);
  return sol_fail(error, SOL_INVALID, "%s", why);
}

static SolStatus refuse_sizes(const SolProgram* program, const SolTensor* inputs, const char* why,
                              const SolSink* error) {
  sol_fail(error, SOL_UNSUPPORTED, "%s cannot take ", SOL_ITEMS(program, char, program->name));
  for (int64_t i = 0; i < program->inputs.count; ++i) {
    if (i > 0) sol_fail(error, SOL_UNSUPPORTED, ", ");
    tell_type(&inputs[i], error);
  }
  return sol_fail(error, SOL_UNSUPPORTED, ": %s", why);
}

// False if it overflows. Only an empty tensor divides by zero, so any quotient would do.
static bool combine(int64_t kind, int64_t a, int64_t b, int64_t* result) {
  if (kind == SOL_SIZE_ADD) return !__builtin_add_overflow(a, b, result);
  if (kind == SOL_SIZE_MUL || (kind == SOL_SIZE_FLOOR_DIV && b == -1)) return !__builtin_mul_overflow(a, b, result);
  if (kind == SOL_SIZE_FLOOR_DIV) *result = b == 0 ? a : a / b - (a % b != 0 && (a < 0) != (b < 0));
  if (kind != SOL_SIZE_FLOOR_DIV) *result = (kind == SOL_SIZE_MIN) == (a < b) ? a : b;
  return true;
}

static bool evaluate(const SolProgram* program, const SolProgramPlan* plan, const SolTensor* inputs, int64_t* sizes) {
  const SolProgramSize* rows = SOL_ITEMS(program, SolProgramSize, plan->sizes);
  for (int64_t i = 0; i < plan->sizes.count; ++i) {
    const SolProgramSize row = rows[i];
    if (row.kind == SOL_SIZE_CONSTANT) {
      sizes[i] = row.a;
    } else if (row.kind == SOL_SIZE_DIMENSION) {
      sizes[i] = inputs[row.a].shape[row.b] > 1 ? inputs[row.a].shape[row.b] : 1;
    } else if (!combine(row.kind, sizes[row.a], sizes[row.b], &sizes[i])) {
      return false;
    }
  }
  return true;
}

SolStatus sol_sizes_bind(const SolProgram* program, const SolProgramPlan* plan, const SolTensor* inputs, int64_t* sizes,
                         const SolSink* error) {
  static const char* const TOO_LARGE = "a tensor would be past the limit of 2147483647 elements";
  static const char* const OUTSIDE = "the model has other limits, or does something else at these sizes";
  const SolProgramPort* ports = SOL_ITEMS(program, SolProgramPort, program->inputs);
  for (int64_t i = 0; i < program->inputs.count; ++i) {
    if (inputs[i].dtype != ports[i].dtype || inputs[i].rank != ports[i].example.count)
      return mismatch(program, inputs, i, "", error);
  }
  if (!evaluate(program, plan, inputs, sizes)) return refuse_sizes(program, inputs, TOO_LARGE, error);
  const SolProgramBuffer* buffers = SOL_ITEMS(program, SolProgramBuffer, plan->buffers);
  for (const SolProgramBuffer* buffer = buffers; buffer < buffers + plan->buffers.count; ++buffer) {
    int64_t elements = 1;
    for (int64_t axis = 0; axis < buffer->shape.count; ++axis) {
      const int64_t row = SOL_ITEMS(program, int64_t, buffer->shape)[axis];
      if (buffer->role == SOL_BUFFER_INPUT && inputs[buffer->source].shape[axis] != sizes[row]) {
        const bool fixed = SOL_ITEMS(program, SolProgramSize, plan->sizes)[row].kind == SOL_SIZE_CONSTANT;
        return mismatch(program, inputs, buffer->source,
                        fixed ? "" : "; a variable size is at least 1, and the same wherever it stands", error);
      }
      if (sizes[row] < 0) return refuse_sizes(program, inputs, OUTSIDE, error);
      if (__builtin_mul_overflow(elements, sizes[row], &elements))
        return refuse_sizes(program, inputs, TOO_LARGE, error);
    }
    if (elements > INT32_MAX) return refuse_sizes(program, inputs, TOO_LARGE, error);
  }
  for (int64_t i = 0; i < plan->assumptions.count; ++i) {
    if (sizes[SOL_ITEMS(program, int64_t, plan->assumptions)[i]] < 0)
      return refuse_sizes(program, inputs, OUTSIDE, error);
  }
  return SOL_OK;
}

int64_t sol_sizes_bytes(const SolProgram* program, const SolProgramBuffer* buffer, const int64_t* sizes) {
  int64_t bytes = buffer->element_bytes;
  for (int64_t axis = 0; axis < buffer->shape.count; ++axis)
    bytes *= sizes[SOL_ITEMS(program, int64_t, buffer->shape)[axis]];
  return bytes;
}

void sol_sizes_describe(const SolProgram* program, const SolProgramBuffer* buffer, const int64_t* sizes,
                        SolTensor* tensor) {
  tensor->dtype = (int32_t)buffer->dtype;
  tensor->rank = (int32_t)buffer->shape.count;
  for (int axis = 0; axis < tensor->rank; ++axis)
    tensor->shape[axis] = sizes[SOL_ITEMS(program, int64_t, buffer->shape)[axis]];
}
