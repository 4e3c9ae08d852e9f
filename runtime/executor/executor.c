#include "runtime/executor/executor.h"

#include <stdlib.h>

#include "runtime/executor/failure.h"

enum { STEPS_BETWEEN_PAUSES = 256 };

typedef struct Texture {
  void* memory;
  int64_t width;
  int64_t height;
} Texture;

struct SolContext {
  const SolPlan* plan;
  const SolRuntimePlugin* runtime;
  const SolKernel* const* kernels;
  SolQueue* queue;
  void* arena;
  int64_t arena_bytes;
  Texture* textures;
  char** addresses;  // Of all buffers.
  // The arguments of the current launch.
  void** launch_buffers;
  int64_t* launch_sizes;
};

SolContext* sol_context_open(const SolPlan* plan, const SolRuntimePlugin* runtime, const SolKernel* const* kernels,
                             SolQueue* queue) {
  SolContext* c = malloc(sizeof *c);
  if (!c) return NULL;
  *c = (SolContext){.plan = plan, .runtime = runtime, .kernels = kernels, .queue = queue};
  c->textures = calloc(plan->textures.count + 1, sizeof *c->textures);
  c->addresses = (char**)calloc(plan->buffers.count + 1, sizeof *c->addresses);
  c->launch_buffers = (void**)calloc(plan->most_arguments + 1, sizeof *c->launch_buffers);
  c->launch_sizes = calloc(plan->most_arguments + 1, sizeof *c->launch_sizes);
  if (c->textures && c->addresses && c->launch_buffers && c->launch_sizes) return c;
  sol_context_close(c);
  return NULL;
}

static void release(SolContext* c, void** memory) {
  if (*memory) c->runtime->release(c->queue, *memory);
  *memory = NULL;
}

void sol_context_close(SolContext* c) {
  if (!c) return;
  for (int32_t i = 0; c->textures && i < c->plan->textures.count; ++i) release(c, &c->textures[i].memory);
  release(c, &c->arena);
  free(c->textures);
  free((void*)c->addresses);
  free((void*)c->launch_buffers);
  free(c->launch_sizes);
  free(c);
}

static SolStatus grow_textures(SolContext* c, const int64_t* sizes, const SolSink* error) {
  const SolTexture* wanted = SOL_PLAN_ITEMS(c->plan, SolTexture, c->plan->textures);
  for (Texture* texture = c->textures; texture < c->textures + c->plan->textures.count; ++texture, ++wanted) {
    const int64_t width = sizes[wanted->width];
    const int64_t height = sizes[wanted->height];
    if (texture->memory && texture->width >= width && texture->height >= height) continue;
    if (!SOL_HAS_ENTRY(c->runtime, allocate_image))
      return sol_fail(error, SOL_UNSUPPORTED, "the %s runtime has no textures", c->runtime->header.name);
    release(c, &texture->memory);
    void* memory = NULL;
    SOL_TRY(c->runtime->allocate_image(c->queue, width, height, sol_dtype_bytes(wanted->dtype), &memory, error));
    *texture = (Texture){memory, width, height};
  }
  return SOL_OK;
}

SolStatus sol_context_reserve(SolContext* c, const SolRun* run, const SolSink* error) {
  const int64_t bytes = sol_room_for(run->sizes[run->stage->arena_bytes]);
  if (!run->arena && (!c->arena || bytes > c->arena_bytes)) {
    release(c, &c->arena);
    void* memory = NULL;
    SOL_TRY(c->runtime->allocate(c->queue, bytes, &memory, error));
    c->arena = memory;
    c->arena_bytes = bytes;
  }
  return run->stage == &c->plan->prepacking ? SOL_OK : grow_textures(c, run->sizes, error);
}

// A tensor without elements may have no address, and kernels may read one element of it, which they ignore.
static void place_tensors(SolContext* c, SolList buffers, const SolView* tensors, char* arena) {
  const int32_t* numbers = SOL_PLAN_ITEMS(c->plan, int32_t, buffers);
  for (int32_t i = 0; tensors && i < buffers.count; ++i)
    c->addresses[numbers[i]] = tensors[i].data ? tensors[i].data : arena;
}

static void place(SolContext* c, const SolRun* run) {
  char* const arena = run->arena ? run->arena : c->arena;
  const int32_t* touched = SOL_PLAN_ITEMS(c->plan, int32_t, run->stage->touched);
  for (int32_t i = 0; i < run->stage->touched.count; ++i) {
    const SolBuffer* buffer = sol_buffer(c->plan, touched[i]);
    c->addresses[touched[i]] =
        buffer->texture >= 0 ? c->textures[buffer->texture].memory : arena + run->sizes[buffer->offset];
  }
  place_tensors(c, run->stage->inputs, run->inputs, arena);
  place_tensors(c, run->stage->outputs, run->outputs, arena);
  for (int32_t i = 0; run->placed && i < c->plan->buffers.count; ++i) {
    if (run->placed[i]) c->addresses[i] = run->placed[i];
  }
}

static void gather_arguments(SolContext* c, const SolRun* run, const SolStep* step) {
  const int32_t* buffers = SOL_PLAN_ITEMS(c->plan, int32_t, step->buffers);
  const int32_t* sizes = SOL_PLAN_ITEMS(c->plan, int32_t, step->sizes);
  for (int32_t i = 0; i < step->buffers.count; ++i) c->launch_buffers[i] = c->addresses[buffers[i]];
  for (int32_t i = 0; i < step->sizes.count; ++i) c->launch_sizes[i] = run->sizes[sizes[i]];
}

static SolStatus launch(SolContext* c, const SolRun* run, const SolStep* step, const SolSink* error) {
  gather_arguments(c, run, step);
  const SolLaunch one = {sizeof one,   c->kernels[step->kernel], c->launch_buffers, c->launch_sizes,
                         run->scratch, step->buffers.count,      step->sizes.count};
  return run->launch ? run->launch(run->launch_data, step, &one, error) : c->runtime->launch(c->queue, &one, error);
}

static char** address_of(SolContext* c, const SolStep* step, int32_t position) {
  return &c->addresses[SOL_PLAN_ITEMS(c->plan, int32_t, step->buffers)[position]];
}

static SolStatus call(SolContext* c, const SolRun* run, const SolStep* step, const SolSink* error) {
  if (!run->call) return sol_fail(error, SOL_UNSUPPORTED, "the plan calls a framework's kernels, and runs only there");
  gather_arguments(c, run, step);
  SOL_TRY(run->call(run->call_data, step, c->launch_buffers, c->launch_sizes, error));
  for (int32_t i = step->buffers.count - step->outputs; i < step->buffers.count; ++i)
    *address_of(c, step, i) = c->launch_buffers[i];
  return SOL_OK;
}

static int64_t size_of(const SolContext* c, const SolRun* run, const SolStep* step) {
  return run->sizes[*SOL_PLAN_ITEMS(c->plan, int32_t, step->sizes)];
}

// Reads the step's condition, and so waits for the queue.
static SolStatus test(SolContext* c, const SolRun* run, const SolStep* step, bool* holds, const SolSink* error) {
  char byte = 1;
  if (!run->ignores_values) SOL_TRY(c->runtime->download(c->queue, &byte, *address_of(c, step, 0), 1, error));
  *holds = byte != 0;
  return SOL_OK;
}

static SolStatus run_steps(SolContext* c, const SolRun* run, const SolStep* step, int32_t count, bool* complete,
                           const SolSink* error);

static SolStatus loop(SolContext* c, const SolRun* run, const SolStep* step, bool* complete, const SolSink* error) {
  const bool counts = step->kind == SOL_STEP_REPEAT;
  const int64_t most = counts ? size_of(c, run, step) : run->ignores_values ? 1 : INT64_MAX;
  for (int64_t done = 0; done < most && *complete; ++done) {
    bool holds = true;
    if (!counts) SOL_TRY(test(c, run, step, &holds, error));
    if (!holds) break;
    if (done > 0 && run->goes_on) *complete = run->goes_on(run->goes_on_data);
    SOL_TRY(run_steps(c, run, step + 1, step->body, complete, error));
  }
  return SOL_OK;
}

static SolStatus run_steps(SolContext* c, const SolRun* run, const SolStep* step, int32_t count, bool* complete,
                           const SolSink* error) {
  bool taken = false;  // The condition of the last SOL_STEP_IF.
  int32_t done = 0;
  for (const SolStep* end = step + count; step < end && *complete; step += 1 + step->body) {
    if (++done % STEPS_BETWEEN_PAUSES == 0 && run->goes_on) *complete = run->goes_on(run->goes_on_data);
    if (!*complete) break;
    switch (step->kind) {
      case SOL_STEP_LAUNCH: SOL_TRY(launch(c, run, step, error)); break;
      case SOL_STEP_COPY:
        if (*address_of(c, step, 0) != *address_of(c, step, 1)) SOL_TRY(launch(c, run, step, error));
        break;
      case SOL_STEP_CHECK: SOL_TRY(test(c, run, step, complete, error)); break;
      case SOL_STEP_VIEW: *address_of(c, step, 1) = *address_of(c, step, 0) + size_of(c, run, step); break;
      case SOL_STEP_REPEAT:
      case SOL_STEP_WHILE: SOL_TRY(loop(c, run, step, complete, error)); break;
      case SOL_STEP_IF:
        SOL_TRY(test(c, run, step, &taken, error));
        if (taken) SOL_TRY(run_steps(c, run, step + 1, step->body, complete, error));
        break;
      case SOL_STEP_ELSE:
        if (!taken || run->ignores_values) SOL_TRY(run_steps(c, run, step + 1, step->body, complete, error));
        break;
      case SOL_STEP_CALL: SOL_TRY(call(c, run, step, error)); break;
      default: return sol_fail(error, SOL_UNSUPPORTED, "the plan has a kind of step that this client is too old for");
    }
  }
  return SOL_OK;
}

SolStatus sol_execute(SolContext* c, const SolRun* run, bool* complete, const SolSink* error) {
  *complete = true;
  SOL_TRY(sol_context_reserve(c, run, error));
  place(c, run);
  const SolList steps = run->stage->steps;
  return run_steps(c, run, SOL_PLAN_ITEMS(c->plan, SolStep, steps), steps.count, complete, error);
}

SolStatus sol_visit_launches(SolContext* c, const SolRun* run, const SolSink* error) {
  const SolStep* steps = SOL_PLAN_ITEMS(c->plan, SolStep, run->stage->steps);
  for (const SolStep* step = steps; step < steps + run->stage->steps.count; ++step) {
    if (step->kernel >= 0) SOL_TRY(launch(c, run, step, error));
  }
  return SOL_OK;
}

void* sol_context_address(const SolContext* c, int32_t buffer) { return c->addresses[buffer]; }
