#include "kit/workspace.h"

#include <stdlib.h>

#include "kit/failure.h"
#include "kit/runtimes.h"

typedef struct SolWorkspaceImage {
  void* memory;
  int64_t width;
  int64_t height;
} Image;

SolStatus sol_workspace_open(const SolLoaded* loaded, SolWorkspace** workspace, const SolSink* error) {
  const SolProgramPlan* plan = loaded->plan;
  SolWorkspace* w = *workspace = calloc(1, sizeof *w);
  if (!w) return sol_out_of_memory(error);
  w->loaded = loaded;
  w->images = calloc(plan->images.count + 1, sizeof *w->images);
  w->sizes = calloc(plan->sizes.count + 1, sizeof *w->sizes);
  w->addresses = (char**)calloc(plan->buffers.count + 1, sizeof *w->addresses);
  w->own_buffers = (void**)calloc(plan->most_arguments + 1, sizeof *w->own_buffers);
  w->own_sizes = calloc(plan->most_arguments + 1, sizeof *w->own_sizes);
  const SolStatus status = w->images && w->sizes && w->addresses && w->own_buffers && w->own_sizes
                               ? loaded->runtime->open(loaded->device, loaded->threads, &w->queue, error)
                               : sol_out_of_memory(error);
  if (status == SOL_OK) return SOL_OK;
  w->queue = NULL;
  sol_workspace_close(w);
  *workspace = NULL;
  return status;
}

static void release(SolWorkspace* w, void** memory) {
  if (*memory) w->loaded->runtime->release(w->queue, *memory);
  *memory = NULL;
}

void sol_workspace_close(SolWorkspace* w) {
  if (w->queue) {
    for (int64_t i = 0; i < w->loaded->plan->images.count; ++i) release(w, &w->images[i].memory);
    release(w, &w->arena);
    w->loaded->runtime->close(w->queue);
  }
  free(w->images);
  free(w->sizes);
  free((void*)w->addresses);
  free((void*)w->own_buffers);
  free(w->own_sizes);
  free(w);
}

static int64_t bytes_in(const SolWorkspace* w, int64_t buffer) {
  return sol_sizes_bytes(w->loaded->program, &w->loaded->buffers[buffer], w->sizes);
}

// On a device with memory of its own, the call's tensors have copies behind the arena.
static bool is_copied(const SolWorkspace* w, int64_t buffer) {
  const int64_t role = w->loaded->buffers[buffer].role;
  return w->loaded->own_memory && (role == SOL_BUFFER_INPUT || role == SOL_BUFFER_OUTPUT);
}

static SolStatus grow_images(SolWorkspace* w, const SolSink* error) {
  const SolLoaded* loaded = w->loaded;
  const SolProgramImage* wanted = SOL_ITEMS(loaded->program, SolProgramImage, loaded->plan->images);
  for (Image* image = w->images; image < w->images + loaded->plan->images.count; ++image, ++wanted) {
    const int64_t width = w->sizes[wanted->width];
    const int64_t height = w->sizes[wanted->height];
    if (image->memory && image->width >= width && image->height >= height) continue;
    release(w, &image->memory);
    SOL_TRY(loaded->runtime->allocate_image(w->queue, width, height, wanted->element_bytes, &image->memory, error));
    image->width = width;
    image->height = height;
  }
  return SOL_OK;
}

static SolStatus grow(SolWorkspace* w, const SolSink* error) {
  int64_t bytes = sol_room_for(w->sizes[w->loaded->plan->arena_bytes]);
  for (int64_t i = 0; i < w->loaded->plan->buffers.count; ++i)
    bytes += is_copied(w, i) ? sol_room_for(bytes_in(w, i)) : 0;
  if (!w->arena || bytes > w->arena_bytes) {
    release(w, &w->arena);
    SOL_TRY(w->loaded->runtime->allocate(w->queue, bytes, &w->arena, error));
    w->arena_bytes = bytes;
  }
  return grow_images(w, error);
}

static const SolProgramStep* steps_of(const SolWorkspace* w) {
  return SOL_ITEMS(w->loaded->program, SolProgramStep, w->loaded->plan->steps);
}

static void gather_sizes(SolWorkspace* w, const SolProgramStep* step) {
  const int64_t* rows = SOL_ITEMS(w->loaded->program, int64_t, step->sizes);
  for (int64_t i = 0; i < step->sizes.count; ++i) w->own_sizes[i] = w->sizes[rows[i]];
}

SolStatus sol_workspace_reserve(SolWorkspace* w, const SolSink* error) {
  const SolLoaded* loaded = w->loaded;
  for (int64_t i = loaded->plan->preparation; i < loaded->plan->steps.count && loaded->runtime == sol_host_runtime();
       ++i) {
    const SolProgramStep* step = steps_of(w) + i;
    if (step->kind != SOL_STEP_LAUNCH) continue;
    gather_sizes(w, step);
    SOL_TRY(sol_host_reserve(w->queue, loaded->kernels[step->number], w->own_sizes, error));
  }
  return grow(w, error);
}

static SolStatus execute(SolWorkspace* w, const SolProgramStep* step, int64_t count, const SolSink* error);

static SolStatus repeat(SolWorkspace* w, const SolProgramStep* step, const int64_t* buffers, const SolSink* error) {
  const int64_t rows =
      w->sizes[*SOL_ITEMS(w->loaded->program, int64_t, w->loaded->buffers[buffers[SOL_SEQUENCE]].shape)];
  char** addresses = w->addresses;
  for (int64_t row = 0; row < rows; ++row) {
    addresses[buffers[SOL_STATE]] = addresses[buffers[row == 0 ? SOL_INITIAL : SOL_NEXT]];
    addresses[buffers[SOL_ITEM]] = addresses[buffers[SOL_SEQUENCE]] + row * bytes_in(w, buffers[SOL_ITEM]);
    addresses[buffers[SOL_NEXT]] = addresses[buffers[SOL_RESULT]] + row * bytes_in(w, buffers[SOL_NEXT]);
    SOL_TRY(execute(w, step + 1, step->number, error));
  }
  return SOL_OK;
}

static SolStatus execute(SolWorkspace* w, const SolProgramStep* step, int64_t count, const SolSink* error) {
  const SolLoaded* loaded = w->loaded;
  for (const SolProgramStep* end = step + count; step < end; ++step) {
    const int64_t* buffers = SOL_ITEMS(loaded->program, int64_t, step->buffers);
    if (step->kind == SOL_STEP_REPEAT) {
      SOL_TRY(repeat(w, step, buffers, error));
      step += step->number;
    } else if (step->kind == SOL_STEP_CHECK) {
      char holds = 0;
      SOL_TRY(loaded->runtime->download(w->queue, &holds, w->addresses[*buffers], 1, error));
      if (!holds)
        return sol_fail(
            error, SOL_INVALID,
            "an index is out of range, or the inputs' values take the model another way than the example's did");
    } else {
      for (int64_t i = 0; i < step->buffers.count; ++i) w->own_buffers[i] = w->addresses[buffers[i]];
      gather_sizes(w, step);
      const SolLaunch launch = {sizeof launch, loaded->kernels[step->number], w->own_buffers,   w->own_sizes,
                                NULL,          step->buffers.count,           step->sizes.count};
      SOL_TRY(loaded->runtime->launch(w->queue, &launch, error));
    }
  }
  return SOL_OK;
}

// Nothing may be left waiting that names the caller's memory.
static SolStatus finish(SolWorkspace* w, SolStatus status, const SolSink* error) {
  const SolStatus finished = w->loaded->runtime->finish(w->queue, status == SOL_OK ? error : SOL_SILENCE);
  return status == SOL_OK ? finished : status;
}

SolStatus sol_workspace_prepare(SolWorkspace* w, const SolSink* error) {
  for (int64_t i = 0; i < w->loaded->plan->buffers.count; ++i) w->addresses[i] = w->loaded->constants[i];
  return finish(w, execute(w, steps_of(w), w->loaded->plan->preparation, error), error);
}

static SolStatus place(SolWorkspace* w, const SolTensor* inputs, const SolTensor* outputs, const SolSink* error) {
  const SolLoaded* loaded = w->loaded;
  char* const arena = w->arena;
  char* copies = arena + sol_room_for(w->sizes[loaded->plan->arena_bytes]);
  for (int64_t i = 0; i < loaded->plan->buffers.count; ++i) {
    const SolProgramBuffer* buffer = &loaded->buffers[i];
    char* address = loaded->constants[i];
    if (buffer->role == SOL_BUFFER_TEMPORARY) address = arena + w->sizes[buffer->source];
    if (buffer->role == SOL_BUFFER_IMAGE) address = w->images[buffer->source].memory;
    if (buffer->role == SOL_BUFFER_INPUT || buffer->role == SOL_BUFFER_OUTPUT) {
      const int64_t bytes = bytes_in(w, i);
      void* data = (buffer->role == SOL_BUFFER_INPUT ? inputs : outputs)[buffer->source].data;
      address = loaded->own_memory ? copies : bytes > 0 ? data : arena;
      if (loaded->own_memory) copies += sol_room_for(bytes);
      if (loaded->own_memory && buffer->role == SOL_BUFFER_INPUT && buffer->lasting)
        SOL_TRY(loaded->runtime->upload(w->queue, address, data, bytes, error));
    }
    w->addresses[i] = address;
  }
  return SOL_OK;
}

static SolStatus run(SolWorkspace* w, const SolTensor* inputs, const SolTensor* outputs, const SolSink* error) {
  const SolLoaded* loaded = w->loaded;
  const SolProgramPlan* plan = loaded->plan;
  SOL_TRY(grow(w, error));
  SOL_TRY(place(w, inputs, outputs, error));
  SOL_TRY(execute(w, steps_of(w) + plan->preparation, plan->steps.count - plan->preparation, error));
  for (int64_t i = 0; i < plan->results.count; ++i) {
    const int64_t buffer = SOL_ITEMS(loaded->program, int64_t, plan->results)[i];
    if (loaded->own_memory || w->addresses[buffer] != outputs[i].data)
      SOL_TRY(loaded->runtime->download(w->queue, outputs[i].data, w->addresses[buffer], bytes_in(w, buffer), error));
  }
  return SOL_OK;
}

SolStatus sol_workspace_run(SolWorkspace* w, const SolTensor* inputs, const SolTensor* outputs, const SolSink* error) {
  return finish(w, run(w, inputs, outputs, error), error);
}
