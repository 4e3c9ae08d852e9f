#include "runtime/deployed/call.h"

#include <sol/dtypes.h>
#include <stdlib.h>

#include "runtime/deployed/types.h"
#include "runtime/executor/failure.h"
#include "runtime/host/runtimes.h"

static int32_t inputs_of(const SolWorkspace* w) { return sol_forward(w->loaded->plan)->inputs.count; }
static int32_t ports_of(const SolWorkspace* w) { return inputs_of(w) + sol_forward(w->loaded->plan)->outputs.count; }
static int64_t bytes_in(const SolWorkspace* w, int32_t buffer) {
  return sol_buffer_bytes(w->loaded->plan, buffer, w->sizes);
}

static SolStatus fill(SolWorkspace* w, const SolSink* error) {
  const SolLoaded* loaded = w->loaded;
  w->sizes = calloc(loaded->plan->sizes.count + 1, sizeof *w->sizes);
  w->views = calloc(ports_of(w) + 1, sizeof *w->views);
  if (!w->sizes || !w->views) return sol_out_of_memory(error);
  SolQueue* queue = NULL;
  SOL_TRY(loaded->runtime->open(loaded->device, loaded->threads, &queue, error));
  w->queue = queue;
  w->context = sol_context_open(loaded->plan, loaded->runtime, loaded->kernels, queue);
  return w->context ? SOL_OK : sol_out_of_memory(error);
}

SolStatus sol_workspace_open(const SolLoaded* loaded, SolWorkspace** workspace, const SolSink* error) {
  SolWorkspace* w = calloc(1, sizeof *w);
  if (!w) return sol_out_of_memory(error);
  w->loaded = loaded;
  const SolStatus status = fill(w, error);
  if (status == SOL_OK) *workspace = w;
  if (status != SOL_OK) sol_workspace_close(w);
  return status;
}

void sol_workspace_close(SolWorkspace* w) {
  sol_context_close(w->context);
  if (w->copies) w->loaded->runtime->release(w->queue, w->copies);
  if (w->queue) w->loaded->runtime->close(w->queue);
  free(w->sizes);
  free(w->views);
  free(w);
}

static void tell_type(const SolTensor* tensor, const SolSink* error) {
#define LONG_NAME(enumerator, name, long_name, code, bytes) long_name,
  static const char* const NAMES[] = {SOL_DTYPES(LONG_NAME)};
  const bool known = (size_t)tensor->dtype < sizeof NAMES / sizeof *NAMES;
  sol_fail(error, SOL_INVALID, "%s[", known ? NAMES[tensor->dtype] : "an unknown dtype");
  for (int axis = 0; axis < tensor->rank && axis < SOL_MAX_RANK; ++axis)
    sol_fail(error, SOL_INVALID, "%s%lld", axis ? ", " : "", (long long)tensor->shape[axis]);
  sol_fail(error, SOL_INVALID, "]");
}

static SolStatus mismatch(const SolTables* tables, const SolTensor* inputs, int64_t number, const char* why,
                          const SolSink* error) {
  const SolPortRow* port = SOL_ITEMS(tables, SolPortRow, tables->inputs) + number;
  sol_fail(error, SOL_INVALID, "the input \"%s\" takes %s, and got ", SOL_ITEMS(tables, char, port->name),
           SOL_ITEMS(tables, char, port->type));
  tell_type(&inputs[number], error);
  return sol_fail(error, SOL_INVALID, "%s", why);
}

static SolStatus refuse_sizes(const SolTables* tables, const SolTensor* inputs, const char* why, const SolSink* error) {
  sol_fail(error, SOL_UNSUPPORTED, "%s cannot take ", SOL_ITEMS(tables, char, tables->name));
  for (int64_t i = 0; i < tables->inputs.count; ++i) {
    if (i > 0) sol_fail(error, SOL_UNSUPPORTED, ", ");
    tell_type(&inputs[i], error);
  }
  return sol_fail(error, SOL_UNSUPPORTED, ": %s", why);
}

SolStatus sol_workspace_bind(SolWorkspace* w, const SolTensor* inputs, const SolSink* error) {
  const SolTables* tables = w->loaded->tables;
  const SolPortRow* ports = SOL_ITEMS(tables, SolPortRow, tables->inputs);
  for (int64_t i = 0; i < tables->inputs.count; ++i) {
    if (inputs[i].dtype != ports[i].dtype || inputs[i].rank != ports[i].example.count)
      return mismatch(tables, inputs, i, "", error);
  }
  for (int32_t i = 0; i < inputs_of(w); ++i) {
    const int64_t source = sol_source_of(w->loaded, i);
    w->views[i] =
        source < 0
            ? (SolView){.rank = SOL_UNCHECKED}
            : (SolView){.dtype = inputs[source].dtype, .rank = inputs[source].rank, .shape = inputs[source].shape};
  }
  int32_t buffer = -1;
  const SolFit fit = sol_bind(w->loaded->plan, w->views, w->sizes, &buffer);
  if (fit == SOL_FITS) return SOL_OK;
  if (fit == SOL_TOO_LARGE)
    return refuse_sizes(tables, inputs, "a tensor would be past the limit of 2147483647 elements", error);
  if (fit == SOL_AGAINST_ASSUMPTIONS)
    return refuse_sizes(tables, inputs, "the model has other limits, or does something else at these sizes", error);
  const char* why = fit == SOL_OTHER_VARIABLE ? "; a variable size is at least 1, and the same wherever it stands" : "";
  return mismatch(tables, inputs, sol_source_of(w->loaded, buffer), why, error);
}

static int32_t result_of(const SolWorkspace* w, int64_t output) {
  return (int32_t)SOL_ITEMS(w->loaded->tables, int64_t, w->loaded->tables->results)[output];
}

size_t sol_workspace_describe(const SolWorkspace* w, int64_t number, SolTensor* output) {
  const SolPlan* plan = w->loaded->plan;
  const SolBuffer* buffer = sol_buffer(plan, result_of(w, number));
  output->dtype = buffer->dtype;
  output->rank = buffer->shape.count;
  for (int axis = 0; axis < output->rank; ++axis)
    output->shape[axis] = w->sizes[SOL_PLAN_ITEMS(plan, int32_t, buffer->shape)[axis]];
  return bytes_in(w, result_of(w, number));
}

static SolStatus grow_copies(SolWorkspace* w, const SolSink* error) {
  int64_t bytes = 0;
  for (int32_t i = 0; i < ports_of(w) && w->loaded->own_memory; ++i)
    bytes += sol_is_weight(w->loaded, i) ? 0 : sol_room_for(bytes_in(w, i));
  if (bytes <= w->copies_bytes) return SOL_OK;
  if (w->copies) w->loaded->runtime->release(w->queue, w->copies);
  w->copies = NULL;
  w->copies_bytes = 0;
  void* memory = NULL;
  SOL_TRY(w->loaded->runtime->allocate(w->queue, bytes, &memory, error));
  w->copies = memory;
  w->copies_bytes = bytes;
  return SOL_OK;
}

static SolRun run_of(const SolWorkspace* w) {
  return (SolRun){.stage = sol_forward(w->loaded->plan),
                  .sizes = w->sizes,
                  .inputs = w->views,
                  .outputs = w->views + inputs_of(w),
                  .placed = w->loaded->constants};
}

static SolStatus reserve_scratch(void* queue, const SolStep* step, const SolLaunch* launch, const SolSink* error) {
  (void)step;
  return sol_host_reserve(queue, launch->kernel, launch->sizes, error);
}

SolStatus sol_workspace_reserve(SolWorkspace* w, const SolSink* error) {
  SolRun run = run_of(w);
  run.launch = reserve_scratch;
  run.launch_data = w->queue;
  if (w->loaded->runtime == sol_host_runtime()) SOL_TRY(sol_visit_launches(w->context, &run, error));
  SOL_TRY(grow_copies(w, error));
  return sol_context_reserve(w->context, &run, error);
}

static SolStatus require_room(const SolTables* tables, bool is_input, int64_t number, const SolTensor* tensor,
                              size_t bytes, const SolSink* error) {
  if (bytes == 0 || (tensor->data && tensor->bytes >= bytes)) return SOL_OK;
  const SolPortRow* port = SOL_ITEMS(tables, SolPortRow, is_input ? tables->inputs : tables->outputs) + number;
  return sol_fail(error, SOL_INVALID, "the %s \"%s\" needs %zu bytes, and has %zu", is_input ? "input" : "output",
                  SOL_ITEMS(tables, char, port->name), bytes, tensor->data ? tensor->bytes : 0);
}

// Gives each of the plan's inputs and outputs its address: the caller's own, or that of a copy on the device.
static SolStatus place(SolWorkspace* w, const SolTensor* inputs, const SolTensor* outputs, const SolSink* error) {
  const SolLoaded* loaded = w->loaded;
  SOL_TRY(grow_copies(w, error));
  char* copy = w->copies;
  for (int32_t i = 0; i < ports_of(w); ++i) {
    if (sol_is_weight(w->loaded, i)) continue;
    const bool is_input = i < inputs_of(w);
    void* data = is_input ? inputs[sol_source_of(loaded, i)].data : outputs[sol_output_of(loaded, i)].data;
    const int64_t bytes = bytes_in(w, i);
    w->views[i].data = bytes > 0 ? data : NULL;
    if (!loaded->own_memory) continue;
    w->views[i].data = copy;
    if (is_input && sol_calls_use(loaded, i)) SOL_TRY(loaded->runtime->upload(w->queue, copy, data, bytes, error));
    copy += sol_room_for(bytes);
  }
  return SOL_OK;
}

static SolStatus run(SolWorkspace* w, const SolTensor* inputs, const SolTensor* outputs, const SolSink* error) {
  SOL_TRY(place(w, inputs, outputs, error));
  const SolRun whole = run_of(w);
  bool complete = false;
  SOL_TRY(sol_execute(w->context, &whole, &complete, error));
  if (!complete)
    return sol_fail(
        error, SOL_INVALID,
        "an index is out of range, or the inputs' values take the model another way than the example's did");
  for (int64_t i = 0; i < w->loaded->tables->outputs.count; ++i) {
    const void* result = sol_context_address(w->context, result_of(w, i));
    if (w->loaded->own_memory || result != outputs[i].data)
      SOL_TRY(w->loaded->runtime->download(w->queue, outputs[i].data, result, bytes_in(w, result_of(w, i)), error));
  }
  return SOL_OK;
}

SolStatus sol_workspace_run(SolWorkspace* w, const SolTensor* inputs, SolTensor* outputs, const SolSink* error) {
  const SolTables* tables = w->loaded->tables;
  if (!outputs) return sol_fail(error, SOL_INVALID, "the outputs are null");
  for (int32_t i = 0; i < inputs_of(w); ++i) {
    const int64_t source = sol_source_of(w->loaded, i);
    if (source >= 0) SOL_TRY(require_room(tables, true, source, &inputs[source], bytes_in(w, i), error));
  }
  for (int64_t i = 0; i < tables->outputs.count; ++i)
    SOL_TRY(require_room(tables, false, i, &outputs[i], sol_workspace_describe(w, i, &outputs[i]), error));
  return sol_finish(w->loaded, w->queue, run(w, inputs, outputs, error), error);
}
