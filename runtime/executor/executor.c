#include "runtime/executor/executor.h"

#include <stdlib.h>

#include "runtime/executor/failure.h"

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

static SolStatus launch(SolContext* c, const SolRun* run, const SolStep* step, const SolSink* error) {
  const int32_t* buffers = SOL_PLAN_ITEMS(c->plan, int32_t, step->buffers);
  const int32_t* sizes = SOL_PLAN_ITEMS(c->plan, int32_t, step->sizes);
  for (int32_t i = 0; i < step->buffers.count; ++i) c->launch_buffers[i] = c->addresses[buffers[i]];
  for (int32_t i = 0; i < step->sizes.count; ++i) c->launch_sizes[i] = run->sizes[sizes[i]];
  const SolLaunch one = {sizeof one,   c->kernels[step->kernel], c->launch_buffers, c->launch_sizes,
                         run->scratch, step->buffers.count,      step->sizes.count};
  return run->launch ? run->launch(run->launch_data, step, &one, error) : c->runtime->launch(c->queue, &one, error);
}

static SolStatus check(SolContext* c, const SolRun* run, const SolStep* step, bool* complete, const SolSink* error) {
  if (run->skips_checks) return SOL_OK;
  char holds = 0;
  SOL_TRY(
      c->runtime->download(c->queue, &holds, c->addresses[*SOL_PLAN_ITEMS(c->plan, int32_t, step->buffers)], 1, error));
  *complete = holds != 0;
  return SOL_OK;
}

static SolStatus run_steps(SolContext* c, const SolRun* run, const SolStep* step, int32_t count, bool* complete,
                           const SolSink* error);

static SolStatus scan(SolContext* c, const SolRun* run, const SolStep* step, bool* complete, const SolSink* error) {
  const int32_t* buffers = SOL_PLAN_ITEMS(c->plan, int32_t, step->buffers);
  const SolList shape = sol_buffer(c->plan, buffers[SOL_SCAN_SEQUENCE])->shape;
  const int64_t rows = run->sizes[*SOL_PLAN_ITEMS(c->plan, int32_t, shape)];
  const int64_t row_bytes = sol_buffer_bytes(c->plan, buffers[SOL_SCAN_ROW], run->sizes);
  const int64_t state_bytes = sol_buffer_bytes(c->plan, buffers[SOL_SCAN_NEXT], run->sizes);
  char** at = c->addresses;
  for (int64_t row = 0; row < rows && *complete; ++row) {
    at[buffers[SOL_SCAN_STATE]] = at[buffers[row == 0 ? SOL_SCAN_INITIAL : SOL_SCAN_NEXT]];
    at[buffers[SOL_SCAN_ROW]] = at[buffers[SOL_SCAN_SEQUENCE]] + row * row_bytes;
    at[buffers[SOL_SCAN_NEXT]] = at[buffers[SOL_SCAN_RESULT]] + row * state_bytes;
    SOL_TRY(run_steps(c, run, step + 1, step->body, complete, error));
  }
  return SOL_OK;
}

static SolStatus run_steps(SolContext* c, const SolRun* run, const SolStep* step, int32_t count, bool* complete,
                           const SolSink* error) {
  for (const SolStep* end = step + count; step < end && *complete; step += 1 + step->body) {
    switch (step->kind) {
      case SOL_STEP_LAUNCH: SOL_TRY(launch(c, run, step, error)); break;
      case SOL_STEP_CHECK: SOL_TRY(check(c, run, step, complete, error)); break;
      case SOL_STEP_SCAN: SOL_TRY(scan(c, run, step, complete, error)); break;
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
    if (step->kind == SOL_STEP_LAUNCH) SOL_TRY(launch(c, run, step, error));
  }
  return SOL_OK;
}

void* sol_context_address(const SolContext* c, int32_t buffer) { return c->addresses[buffer]; }
