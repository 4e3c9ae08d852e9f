#include "runtime/deployed/call.h"

#include <sol/dtypes.h>
#include <stdlib.h>

#include "runtime/executor/failure.h"
#include "runtime/host/runtimes.h"

static int32_t inputs_of(const SolLoadedPlan* plan) { return sol_forward(plan->plan)->inputs.count; }
static int32_t ports_of(const SolLoadedPlan* plan) { return inputs_of(plan) + sol_forward(plan->plan)->outputs.count; }
static int64_t bytes_in(const SolWorkspace* w, int32_t buffer) {
  return sol_buffer_bytes(w->plan->plan, buffer, w->sizes);
}
static SolContext* context_of(const SolWorkspace* w) { return w->contexts[w->plan - w->loaded->plans]; }
static bool is_input(SolRole role) { return role.kind == SOL_ROLE_INPUT || role.kind == SOL_ROLE_UNREAD_INPUT; }
static bool is_callers(SolRole role) { return is_input(role) || role.kind == SOL_ROLE_OUTPUT; }

static SolStatus fill(SolWorkspace* w, const SolSink* error) {
  const SolLoaded* loaded = w->loaded;
  int32_t sizes = 0;
  int32_t ports = 0;
  for (const SolLoadedPlan* plan = loaded->plans; plan < loaded->plans + loaded->plan_count; ++plan) {
    if (plan->plan->sizes.count > sizes) sizes = plan->plan->sizes.count;
    if (ports_of(plan) > ports) ports = ports_of(plan);
  }
  w->sizes = calloc(sizes + 1, sizeof *w->sizes);
  w->views = calloc(ports + 1, sizeof *w->views);
  w->state_shapes = calloc(loaded->tables->state.count + 1, sizeof *w->state_shapes);
  w->contexts = (SolContext**)calloc(loaded->plan_count + 1, sizeof(void*));
  if (!w->sizes || !w->views || !w->state_shapes || !w->contexts) return sol_out_of_memory(error);
  SolQueue* queue = NULL;
  SOL_TRY(loaded->runtime->open(loaded->device, loaded->threads, &queue, error));
  w->queue = queue;
  for (int64_t i = 0; i < loaded->plan_count; ++i) {
    w->contexts[i] = sol_context_open(loaded->plans[i].plan, loaded->runtime, loaded->plans[i].kernels, queue);
    if (!w->contexts[i]) return sol_out_of_memory(error);
  }
  return SOL_OK;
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

static void release(SolWorkspace* w, SolReserve* reserve) {
  if (reserve->memory) w->loaded->runtime->release(w->queue, reserve->memory);
  *reserve = (SolReserve){0};
}

void sol_workspace_close(SolWorkspace* w) {
  for (int64_t i = 0; w->contexts && i < w->loaded->plan_count; ++i) sol_context_close(w->contexts[i]);
  release(w, &w->arena);
  release(w, &w->copies);
  if (w->queue) w->loaded->runtime->close(w->queue);
  free((void*)w->contexts);
  free(w->sizes);
  free(w->views);
  free(w->state_shapes);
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

static SolStatus mismatch(const SolWorkspace* w, const SolTensor* inputs, int64_t number, const char* why,
                          const SolSink* error) {
  const SolTables* tables = w->loaded->tables;
  const SolPortRow* port = SOL_ITEMS(tables, SolPortRow, w->method->inputs) + number;
  sol_fail(error, SOL_INVALID, "the input \"%s\" takes %s, and got ", SOL_ITEMS(tables, char, port->name),
           SOL_ITEMS(tables, char, port->type));
  tell_type(&inputs[number], error);
  return sol_fail(error, SOL_INVALID, "%s", why);
}

static SolStatus refuse_sizes(const SolWorkspace* w, const SolTensor* inputs, const char* why, const SolSink* error) {
  sol_fail(error, SOL_UNSUPPORTED, "%s cannot take ", SOL_ITEMS(w->loaded->tables, char, w->method->name));
  for (int64_t i = 0; i < w->method->inputs.count; ++i) {
    if (i > 0) sol_fail(error, SOL_UNSUPPORTED, ", ");
    tell_type(&inputs[i], error);
  }
  if (w->method->inputs.count == 0)
    sol_fail(error, SOL_UNSUPPORTED, "a state for a batch of %lld", (long long)w->batch);
  return sol_fail(error, SOL_UNSUPPORTED, ": %s", why);
}

// The first call that writes the state decides its batch size.
static SolStatus choose_batch(SolWorkspace* w, const SolTensor* inputs, const SolSink* error) {
  w->batch = w->method->uses_state ? w->state->batch : 0;
  const int64_t number = w->method->batch_input;
  if (number < 0) return SOL_OK;
  if (w->batch == 0) w->batch = inputs[number].shape[0];
  if (w->batch == inputs[number].shape[0]) return SOL_OK;
  mismatch(w, inputs, number, "", error);
  return sol_fail(error, SOL_INVALID, "; the state is for a batch of %lld until it is reset", (long long)w->batch);
}

static SolView view_of_state(SolWorkspace* w, int32_t number) {
  const SolTables* tables = w->loaded->tables;
  const SolStateRow* row = SOL_ITEMS(tables, SolStateRow, tables->state) + number;
  if (row->batch_axis < 0) return (SolView){.rank = SOL_UNCHECKED};
  int64_t* shape = w->state_shapes[number];
  memcpy(shape, SOL_ITEMS(tables, int64_t, row->example), row->example.count * sizeof *shape);
  if (w->batch == 0) w->batch = shape[row->batch_axis];
  shape[row->batch_axis] = w->batch;
  return (SolView){.dtype = (int32_t)row->dtype, .rank = (int32_t)row->example.count, .shape = shape};
}

static SolStatus bind_plan(SolWorkspace* w, const SolLoadedPlan* plan, const SolTensor* inputs, const SolSink* error) {
  w->plan = plan;
  for (int32_t i = 0; i < inputs_of(plan); ++i) {
    const SolRole role = plan->roles[i];
    w->views[i] = role.kind == SOL_ROLE_STATE ? view_of_state(w, role.number) : (SolView){.rank = SOL_UNCHECKED};
    if (!is_input(role)) continue;
    const SolTensor* input = &inputs[role.number];
    w->views[i] = (SolView){.dtype = input->dtype, .rank = input->rank, .shape = input->shape};
  }
  int32_t buffer = -1;
  const SolFit fit = sol_bind(plan->plan, w->views, INT32_MAX, w->sizes, &buffer);
  if (fit == SOL_FITS) return SOL_OK;
  if (fit == SOL_TOO_LARGE)
    return refuse_sizes(w, inputs, "a tensor would be past the limit of 2147483647 elements", error);
  if (fit == SOL_AGAINST_ASSUMPTIONS || !is_input(plan->roles[buffer]))
    return refuse_sizes(w, inputs, "the model has other limits, or does something else at these sizes", error);
  const char* why = fit == SOL_OTHER_VARIABLE ? "; a variable size is at least 1, and the same wherever it stands" : "";
  return mismatch(w, inputs, plan->roles[buffer].number, why, error);
}

SolStatus sol_workspace_bind(SolWorkspace* w, const SolMethodRow* method, SolState* state, const SolTensor* inputs,
                             const SolSink* error) {
  w->method = method;
  w->state = state;
  const SolPortRow* ports = SOL_ITEMS(w->loaded->tables, SolPortRow, method->inputs);
  for (int64_t i = 0; i < method->inputs.count; ++i) {
    if (inputs[i].dtype != ports[i].dtype || inputs[i].rank != ports[i].example.count)
      return mismatch(w, inputs, i, "", error);
  }
  SOL_TRY(choose_batch(w, inputs, error));
  const SolLoadedPlan* plans = w->loaded->plans + method->first_plan;
  for (int64_t i = 0; i < method->plans; ++i) {
    if (bind_plan(w, &plans[i], inputs, SOL_SILENCE) == SOL_OK) return SOL_OK;
  }
  return bind_plan(w, plans, inputs, error);  // The first is the most general, so its reason is the one to give.
}

static int32_t result_of(const SolWorkspace* w, int64_t output) {
  return (int32_t)SOL_ITEMS(w->loaded->tables, int64_t, w->plan->row->results)[output];
}

size_t sol_workspace_describe(const SolWorkspace* w, int64_t number, SolTensor* output) {
  const SolPlan* plan = w->plan->plan;
  const SolBuffer* buffer = sol_buffer(plan, result_of(w, number));
  output->dtype = buffer->dtype;
  output->rank = buffer->shape.count;
  for (int axis = 0; axis < output->rank; ++axis)
    output->shape[axis] = w->sizes[SOL_PLAN_ITEMS(plan, int32_t, buffer->shape)[axis]];
  return bytes_in(w, result_of(w, number));
}

static SolStatus grow(SolWorkspace* w, SolReserve* reserve, int64_t bytes, const SolSink* error) {
  if (bytes <= reserve->bytes) return SOL_OK;
  release(w, reserve);
  void* memory = NULL;
  SOL_TRY(w->loaded->runtime->allocate(w->queue, bytes, &memory, error));
  *reserve = (SolReserve){memory, bytes};
  return SOL_OK;
}

static SolStatus grow_arena_and_copies(SolWorkspace* w, const SolSink* error) {
  int64_t bytes = 0;
  for (int32_t i = 0; i < ports_of(w->plan) && w->loaded->own_memory; ++i)
    bytes += is_callers(w->plan->roles[i]) ? sol_room_for(bytes_in(w, i)) : 0;
  SOL_TRY(grow(w, &w->copies, bytes, error));
  return grow(w, &w->arena, sol_room_for(w->sizes[sol_forward(w->plan->plan)->arena_bytes]), error);
}

static SolRun run_of(const SolWorkspace* w) {
  return (SolRun){.stage = sol_forward(w->plan->plan),
                  .sizes = w->sizes,
                  .inputs = w->views,
                  .outputs = w->views + inputs_of(w->plan),
                  .placed = w->plan->constants,
                  .arena = w->arena.memory};
}

static SolStatus reserve_scratch(void* queue, const SolStep* step, const SolLaunch* launch, const SolSink* error) {
  (void)step;
  return sol_host_reserve(queue, launch->kernel, launch->sizes, error);
}

static SolStatus reserve_for_plan(SolWorkspace* w, const SolSink* error) {
  SOL_TRY(grow_arena_and_copies(w, error));
  SolRun run = run_of(w);
  run.launch = reserve_scratch;
  run.launch_data = w->queue;
  if (w->loaded->runtime == sol_host_runtime()) SOL_TRY(sol_visit_launches(context_of(w), &run, error));
  return sol_context_reserve(context_of(w), &run, error);
}

SolStatus sol_workspace_reserve(SolWorkspace* w, const SolSink* error) {
  for (int32_t i = 0; i < inputs_of(w->plan); ++i) {
    const SolRole role = w->plan->roles[i];
    if (role.kind == SOL_ROLE_STATE) SOL_TRY(sol_state_reserve(w->state, role.number, bytes_in(w, i), error));
  }
  return reserve_for_plan(w, error);
}

SolStatus sol_workspace_reserve_examples(SolWorkspace* w, const SolSink* error) {
  const SolLoaded* loaded = w->loaded;
  for (w->plan = loaded->plans; w->plan < loaded->plans + loaded->plan_count; ++w->plan) {
    const SolSpan example = w->plan->row->example;
    memcpy(w->sizes, SOL_ITEMS(loaded->tables, int64_t, example), example.count * sizeof *w->sizes);
    SOL_TRY(reserve_for_plan(w, error));
  }
  return SOL_OK;
}

static SolStatus require_room(const SolWorkspace* w, bool input, int64_t number, const SolTensor* tensor, size_t bytes,
                              const SolSink* error) {
  if (bytes == 0 || (tensor->data && tensor->bytes >= bytes)) return SOL_OK;
  const SolTables* tables = w->loaded->tables;
  const SolPortRow* port = SOL_ITEMS(tables, SolPortRow, input ? w->method->inputs : w->method->outputs) + number;
  return sol_fail(error, SOL_INVALID, "the %s \"%s\" needs %zu bytes, and has %zu", input ? "input" : "output",
                  SOL_ITEMS(tables, char, port->name), bytes, tensor->data ? tensor->bytes : 0);
}

// Where the plan writes the new value of a tensor of the state. The call commits whichever buffer this returns. A plan
// writes in place only after its checks have passed.
static void* address_of_new_state(const SolWorkspace* w, int32_t buffer) {
  const int32_t alias = sol_buffer(w->plan->plan, buffer)->alias;
  if (alias >= 0) return w->views[alias].data;
  return w->state->tensors[w->plan->roles[buffer].number].spare;
}

// Gives each of the plan's inputs and outputs its address: the state's, the caller's, or that of a copy on the device.
static SolStatus place(SolWorkspace* w, const SolTensor* inputs, const SolTensor* outputs, const SolSink* error) {
  const SolLoaded* loaded = w->loaded;
  SOL_TRY(grow_arena_and_copies(w, error));
  char* copy = w->copies.memory;
  for (int32_t i = 0; i < ports_of(w->plan); ++i) {
    const SolRole role = w->plan->roles[i];
    const int64_t bytes = bytes_in(w, i);
    void** address = &w->views[i].data;
    if (role.kind == SOL_ROLE_STATE) SOL_TRY(sol_state_read(w->state, role.number, bytes, w->queue, address, error));
    if (role.kind == SOL_ROLE_NEW_STATE) *address = address_of_new_state(w, i);
    if (!is_callers(role)) continue;
    void* data = is_input(role) ? inputs[role.number].data : outputs[role.number].data;
    *address = bytes > 0 ? data : NULL;
    if (!loaded->own_memory) continue;
    *address = copy;
    if (role.kind == SOL_ROLE_INPUT) SOL_TRY(loaded->runtime->upload(w->queue, copy, data, bytes, error));
    copy += sol_room_for(bytes);
  }
  return SOL_OK;
}

static SolStatus run(SolWorkspace* w, const SolTensor* inputs, const SolTensor* outputs, const SolSink* error) {
  SOL_TRY(place(w, inputs, outputs, error));
  const SolRun whole = run_of(w);
  bool complete = false;
  SOL_TRY(sol_execute(context_of(w), &whole, &complete, error));
  if (!complete)
    return sol_fail(
        error, SOL_INVALID,
        "an index is out of range, or the inputs' values take the model another way than the example's did");
  for (int64_t i = 0; i < w->method->outputs.count; ++i) {
    const void* result = sol_context_address(context_of(w), result_of(w, i));
    if (w->loaded->own_memory || result != outputs[i].data)
      SOL_TRY(w->loaded->runtime->download(w->queue, outputs[i].data, result, bytes_in(w, result_of(w, i)), error));
  }
  return SOL_OK;
}

SolStatus sol_workspace_run(SolWorkspace* w, const SolTensor* inputs, SolTensor* outputs, const SolSink* error) {
  const SolRole* roles = w->plan->roles;
  if (!outputs && w->method->outputs.count > 0) return sol_fail(error, SOL_INVALID, "the outputs are null");
  for (int32_t i = 0; i < inputs_of(w->plan); ++i) {
    if (is_input(roles[i]))
      SOL_TRY(require_room(w, true, roles[i].number, &inputs[roles[i].number], bytes_in(w, i), error));
  }
  for (int64_t i = 0; i < w->method->outputs.count; ++i)
    SOL_TRY(require_room(w, false, i, &outputs[i], sol_workspace_describe(w, i, &outputs[i]), error));
  SOL_TRY(sol_finish(w->loaded, w->queue, run(w, inputs, outputs, error), error));
  for (int32_t i = inputs_of(w->plan); i < ports_of(w->plan); ++i) {
    if (roles[i].kind == SOL_ROLE_NEW_STATE)
      sol_state_commit(w->state, roles[i].number, w->views[i].data, bytes_in(w, i), w->batch);
  }
  return SOL_OK;
}
