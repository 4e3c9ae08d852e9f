/* Runs the deployed models `first` and `second` in the working folder, at each batch size among its arguments.
 *
 * Input I of a model comes from NAME-BATCH-I.in, and output I goes to NAME-BATCH-I.out. Threads then repeat the calls,
 * and it prints how many allocations those made.
 */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "first.h"
#include "second.h"

enum { MOST = 4 };

#ifndef THREADS
#define THREADS 3
#endif

static atomic_int allocations;
static pthread_barrier_t barrier;

// NOLINTBEGIN(bugprone-reserved-identifier): glibc's own names for these.
void* __libc_malloc(size_t bytes);
void* __libc_calloc(size_t count, size_t bytes);
void* __libc_realloc(void* memory, size_t bytes);
void* __libc_memalign(size_t alignment, size_t bytes);
// NOLINTEND(bugprone-reserved-identifier)
static void* counted(void* memory) {
  ++allocations;
  return memory;
}
void* malloc(size_t bytes) { return counted(__libc_malloc(bytes)); }
void* calloc(size_t count, size_t bytes) { return counted(__libc_calloc(count, bytes)); }
void* realloc(void* memory, size_t bytes) { return counted(__libc_realloc(memory, bytes)); }
void* aligned_alloc(size_t alignment, size_t bytes) { return counted(__libc_memalign(alignment, bytes)); }

typedef struct Call {
  const char* name;
  void* model;
  SolResult (*run)(void*, const SolTensor*, SolTensor*, SolMessage*);
  int input_count;
  int output_count;
  SolTensor inputs[MOST];
  SolTensor outputs[MOST];
} Call;

static SolMessage message;

static void require(int holds, const char* otherwise) {
  if (holds) return;
  fprintf(stderr, "%s\n", otherwise);
  exit(1);
}

static void transfer(const Call* call, int batch, int number, SolTensor* tensor, int writes) {
  char path[256];
  snprintf(path, sizeof path, "%s-%d-%d.%s", call->name, batch, number, writes ? "out" : "in");
  FILE* file = fopen(path, writes ? "wb" : "rb");
  require(file && (writes ? fwrite(tensor->data, 1, tensor->bytes, file)
                          : fread(tensor->data, 1, tensor->bytes, file)) == tensor->bytes,
          path);
  fclose(file);
}

static void* repeat(void* context) {
  const Call* call = context;
  SolTensor outputs[MOST];
  for (int i = 0; i < call->output_count; ++i)
    outputs[i] = (SolTensor){malloc(call->outputs[i].bytes), call->outputs[i].bytes};
  pthread_barrier_wait(&barrier);
  pthread_barrier_wait(&barrier);
  for (int round = 0; round < 2; ++round) {
    require(call->run(call->model, call->inputs, outputs, NULL) == SOL_RESULT_OK, "a thread's call fails");
    for (int i = 0; i < call->output_count; ++i)
      require(memcmp(outputs[i].data, call->outputs[i].data, outputs[i].bytes) == 0, "a thread's result differs");
  }
  pthread_barrier_wait(&barrier);
  for (int i = 0; i < call->output_count; ++i) free(outputs[i].data);
  return NULL;
}

static void read_inputs(Call* call, int batch) {
  for (SolTensor* x = call->inputs; x < call->inputs + call->input_count; ++x) {
    x->bytes = x->bytes / x->shape[0] * batch;
    x->shape[0] = batch;
    x->data = malloc(x->bytes);
    transfer(call, batch, (int)(x - call->inputs), x, 0);
  }
}

static void run(Call* call, int batch) {
  for (int i = 0; i < call->output_count; ++i) call->outputs[i].data = malloc(call->outputs[i].bytes);
  int before = allocations;
  require(call->run(call->model, call->inputs, call->outputs, &message) == SOL_RESULT_OK, message.text);
  int made = allocations - before;
  for (int i = 0; i < call->output_count; ++i) transfer(call, batch, i, &call->outputs[i], 1);

  pthread_t threads[THREADS + 1];
  pthread_barrier_init(&barrier, NULL, THREADS + 1);
  for (int i = 0; i < THREADS; ++i) pthread_create(&threads[i], NULL, repeat, call);
  pthread_barrier_wait(&barrier);
  before = allocations;
  pthread_barrier_wait(&barrier);
  pthread_barrier_wait(&barrier);
  made += allocations - before;
  for (int i = 0; i < THREADS; ++i) pthread_join(threads[i], NULL);
  printf("%s %d: %d allocations\n", call->name, batch, made);
  for (int i = 0; i < call->input_count; ++i) free(call->inputs[i].data);
  for (int i = 0; i < call->output_count; ++i) free(call->outputs[i].data);
}

#define CALL(name, batch)                                                                                  \
  {                                                                                                        \
    Call call = {#name, name, (SolResult (*)(void*, const SolTensor*, SolTensor*, SolMessage*))name##_run, \
                 name##_INPUTS, name##_OUTPUTS};                                                           \
    name##_example(call.inputs);                                                                           \
    read_inputs(&call, batch);                                                                             \
    require(!name##_reserve(name, call.inputs, THREADS, &message), message.text);                          \
    require(!name##_shapes(name, call.inputs, call.outputs, &message), message.text);                      \
    run(&call, batch);                                                                                     \
  }

int main(int argc, char** argv) {
  first_model* first = NULL;
  second_model* second = NULL;
  require(!first_open("first.safetensors", NULL, &first, &message), message.text);
  require(!second_open("second.safetensors", NULL, &second, &message), message.text);
  printf("%s %s\n", first_target(first), second_target(second));
  for (int i = 1; i < argc; ++i) {
    const int batch = (int)strtol(argv[i], NULL, 10);
    CALL(first, batch)
    CALL(second, batch)
  }
  first_close(first);
  second_close(second);
  return 0;
}
