#include "kit/model.h"

#include <pthread.h>
#include <stdlib.h>

#include "kit/failure.h"
#include "kit/loading.h"
#include "kit/pool.h"
#include "kit/processor.h"
#include "kit/runtimes.h"

enum { MOST_CALLS = 4096 };

struct SolModel {
  SolLoaded loaded;
  SolBlock* blocks;
  pthread_mutex_t mutex;
  pthread_mutex_t turn;  // On a GPU. Some drivers, such as PoCL 3.1, abort if two queues run one kernel at once.
  SolWorkspace* spare;   // One for each call that has ever run at the same time.
};

static void append(void* context, SolBytes bytes) {
  SolMessage* message = context;
  if (!message) return;
  const size_t used = strlen(message->text);
  snprintf(message->text + used, sizeof message->text - used, "%.*s", (int)bytes.size, bytes.data);
}

static SolSink sink_for(SolMessage* message) {
  if (message) message->text[0] = '\0';
  return (SolSink){sizeof(SolSink), message, append};
}

static void give_back(SolModel* model, SolWorkspace* workspace) {
  if (!workspace) return;
  pthread_mutex_lock(&model->mutex);
  workspace->next = model->spare;
  model->spare = workspace;
  pthread_mutex_unlock(&model->mutex);
}

// With its sizes bound. Give it back after a failure too.
static SolStatus borrow(SolModel* model, const SolTensor* inputs, SolWorkspace** workspace, const SolSink* error) {
  *workspace = NULL;
  if (!model) return sol_fail(error, SOL_INVALID, "the model is not open");
  if (!inputs && model->loaded.program->inputs.count > 0) return sol_fail(error, SOL_INVALID, "the inputs are null");
  pthread_mutex_lock(&model->mutex);
  *workspace = model->spare;
  if (*workspace) model->spare = (*workspace)->next;
  pthread_mutex_unlock(&model->mutex);
  if (!*workspace) SOL_TRY(sol_workspace_open(&model->loaded, workspace, error));
  return sol_sizes_bind(model->loaded.program, model->loaded.plan, inputs, (*workspace)->sizes, error);
}

void sol_model_example(const SolProgram* program, SolTensor* inputs) {
  static const size_t BYTES[] = {1, 1, 4, 8, 4, 1, 2, 2, 4, 8, 2, 2, 8};
  const SolProgramPort* port = SOL_ITEMS(program, SolProgramPort, program->inputs);
  for (int64_t i = 0; i < program->inputs.count; ++i, ++port) {
    inputs[i] =
        (SolTensor){.bytes = BYTES[port->dtype], .dtype = (int32_t)port->dtype, .rank = (int32_t)port->example.count};
    for (int axis = 0; axis < inputs[i].rank; ++axis) {
      inputs[i].shape[axis] = SOL_ITEMS(program, int64_t, port->example)[axis];
      inputs[i].bytes *= inputs[i].shape[axis];
    }
  }
}

static void stand_by(void* context, int thread) { (void)context, (void)thread; }

static SolStatus start(SolModel* model, const char* weights, const SolSink* error) {
  SolTensor* inputs = calloc(model->loaded.program->inputs.count + 1, sizeof *inputs);
  if (!inputs) return sol_out_of_memory(error);
  sol_model_example(model->loaded.program, inputs);
  SolWorkspace* workspace = NULL;
  SolStatus status = borrow(model, inputs, &workspace, error);
  free(inputs);
  if (status == SOL_OK) status = sol_load_weights(workspace, weights, &model->blocks, error);
  if (status == SOL_OK) status = sol_workspace_reserve(workspace, error);
  give_back(model, workspace);
  const int cores = sol_processor_cores();
  // The threads start now, and not in the first call.
  if (status == SOL_OK && model->loaded.runtime == sol_host_runtime())
    sol_pool_run((int)model->loaded.threads < cores ? (int)model->loaded.threads : cores, stand_by, NULL);
  return status;
}

SolResult sol_model_open(const SolProgram* program, const char* images, const char* weights,
                         const SolOpenOptions* options, SolModel** model, SolMessage* message) {
  const SolSink error = sink_for(message);
  if (model) *model = NULL;
  if (!model || !weights)
    return (SolResult)sol_fail(&error, SOL_INVALID, "%s is null",
                               model ? "the weights' path" : "the place for the model");
  if (options && options->struct_size < sizeof *options)
    return (SolResult)sol_fail(&error, SOL_INVALID, "the options' struct_size is not sizeof(SolOpenOptions)");
  SolModel* opened = calloc(1, sizeof *opened);
  if (!opened) return (SolResult)sol_out_of_memory(&error);
  pthread_mutex_init(&opened->mutex, NULL);
  pthread_mutex_init(&opened->turn, NULL);
  SolStatus status = sol_load(&opened->loaded, program, images, options ? options : &(SolOpenOptions){0}, &error);
  if (status == SOL_OK) sink_for(message);  // It says why targets were passed over.
  if (status == SOL_OK) status = start(opened, weights, &error);
  if (status == SOL_OK) *model = opened;
  if (status != SOL_OK) sol_model_close(opened);
  return (SolResult)status;
}

void sol_model_close(SolModel* model) {
  if (!model) return;
  sol_release_blocks(model->spare, model->blocks);
  while (model->spare) {
    SolWorkspace* first = model->spare;
    model->spare = first->next;
    sol_workspace_close(first);
  }
  sol_unload(&model->loaded);
  pthread_mutex_destroy(&model->mutex);
  pthread_mutex_destroy(&model->turn);
  free(model);
}

const char* sol_model_target(const SolModel* model) {
  return model ? SOL_ITEMS(model->loaded.program, char, model->loaded.plan->target) : "";
}

// Returns the bytes that it needs.
static size_t describe(const SolWorkspace* workspace, int64_t number, SolTensor* output) {
  const SolLoaded* loaded = workspace->loaded;
  const SolProgramBuffer* buffer = &loaded->buffers[SOL_ITEMS(loaded->program, int64_t, loaded->plan->results)[number]];
  sol_sizes_describe(loaded->program, buffer, workspace->sizes, output);
  return sol_sizes_bytes(loaded->program, buffer, workspace->sizes);
}

SolResult sol_model_shapes(SolModel* model, const SolTensor* inputs, SolTensor* outputs, SolMessage* message) {
  const SolSink error = sink_for(message);
  if (!outputs) return (SolResult)sol_fail(&error, SOL_INVALID, "the outputs are null");
  SolWorkspace* workspace = NULL;
  const SolStatus status = borrow(model, inputs, &workspace, &error);
  for (int64_t i = 0; status == SOL_OK && i < model->loaded.program->outputs.count; ++i)
    outputs[i].bytes = describe(workspace, i, &outputs[i]);
  give_back(model, workspace);
  return (SolResult)status;
}

// Each level holds its workspace, so that the next gets another.
static SolStatus reserve(SolModel* model, const SolTensor* inputs, size_t calls, const SolSink* error) {
  SolWorkspace* workspace = NULL;
  SolStatus status = borrow(model, inputs, &workspace, error);
  if (status == SOL_OK) status = sol_workspace_reserve(workspace, error);
  if (status == SOL_OK && calls > 1) status = reserve(model, inputs, calls - 1, error);
  give_back(model, workspace);
  return status;
}

SolResult sol_model_reserve(SolModel* model, const SolTensor* inputs, size_t calls, SolMessage* message) {
  const SolSink error = sink_for(message);
  if (calls > MOST_CALLS)
    return (SolResult)sol_fail(&error, SOL_INVALID, "%zu calls are past the limit of %d", calls, MOST_CALLS);
  return (SolResult)reserve(model, inputs, model && model->loaded.own_memory ? 1 : calls, &error);
}

static SolStatus require_room(const SolProgram* program, bool is_input, int64_t number, const SolTensor* tensor,
                              size_t bytes, const SolSink* error) {
  if (bytes == 0 || (tensor->data && tensor->bytes >= bytes)) return SOL_OK;
  const SolProgramPort* port =
      SOL_ITEMS(program, SolProgramPort, is_input ? program->inputs : program->outputs) + number;
  return sol_fail(error, SOL_INVALID, "the %s \"%s\" needs %zu bytes, and has %zu", is_input ? "input" : "output",
                  SOL_ITEMS(program, char, port->name), bytes, tensor->data ? tensor->bytes : 0);
}

static SolStatus run(SolWorkspace* workspace, const SolTensor* inputs, SolTensor* outputs, const SolSink* error) {
  const SolLoaded* loaded = workspace->loaded;
  const SolProgram* program = loaded->program;
  if (!outputs) return sol_fail(error, SOL_INVALID, "the outputs are null");
  for (const SolProgramBuffer* buffer = loaded->buffers; buffer < loaded->buffers + loaded->plan->buffers.count;
       ++buffer) {
    if (buffer->role == SOL_BUFFER_INPUT)
      SOL_TRY(require_room(program, true, buffer->source, &inputs[buffer->source],
                           sol_sizes_bytes(program, buffer, workspace->sizes), error));
  }
  for (int64_t i = 0; i < program->outputs.count; ++i)
    SOL_TRY(require_room(program, false, i, &outputs[i], describe(workspace, i, &outputs[i]), error));
  return sol_workspace_run(workspace, inputs, outputs, error);
}

SolResult sol_model_run(SolModel* model, const SolTensor* inputs, SolTensor* outputs, SolMessage* message) {
  const SolSink error = sink_for(message);
  SolWorkspace* workspace = NULL;
  const bool takes_turns = model && model->loaded.own_memory;
  if (takes_turns) pthread_mutex_lock(&model->turn);
  SolStatus status = borrow(model, inputs, &workspace, &error);
  if (status == SOL_OK) status = run(workspace, inputs, outputs, &error);
  give_back(model, workspace);
  if (takes_turns) pthread_mutex_unlock(&model->turn);
  return (SolResult)status;
}
