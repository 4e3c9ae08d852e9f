// sol-runner: runs kernels on this machine's CPU or GPU for the SOL client at the other end of its standard streams.
#include "runtime/runner/runner.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/executor/failure.h"
#include "runtime/host/clock.h"
#include "runtime/host/processor.h"
#include "runtime/host/runtimes.h"

typedef struct Text {
  char* data;
  size_t size;
} Text;

typedef struct Runner {
  FILE* out;
  pthread_mutex_t writing;
  atomic_bool working;
  const SolRuntimePlugin* runtime;
  int64_t launched;  // The time of the first launch since the last finish, or 0.
} Runner;

static void* require(void* memory) {
  if (memory) return memory;
  fputs("sol-runner: out of memory\n", stderr);
  _exit(1);
}

static void append(void* context, SolBytes bytes) {
  Text* text = context;
  text->data = require(realloc(text->data, text->size + bytes.size + 1));
  memcpy(text->data + text->size, bytes.data, bytes.size);
  text->size += bytes.size;
}

static void answer(Runner* runner, uint64_t status, uint64_t value, Text payload) {
  pthread_mutex_lock(&runner->writing);
  fwrite(&(SolAnswer){status, value, payload.size}, sizeof(SolAnswer), 1, runner->out);
  if (payload.size > 0) fwrite(payload.data, 1, payload.size, runner->out);
  if (fflush(runner->out) != 0) _exit(1);
  pthread_mutex_unlock(&runner->writing);
}

static void* beat(void* context) {
  Runner* runner = context;
  for (;;) {
    sleep(1);
    if (runner->working) answer(runner, SOL_ANSWER_ALIVE, 0, (Text){NULL, 0});
  }
  return NULL;
}

static SolStatus start(Runner* runner, const char* name, const SolSink* sink) {
  char text[256];
  if (strcmp(name, SOL_HOST_RUNTIME) == 0) {
    const char* architecture = sol_processor_architecture();
    if (!architecture) return sol_fail(sink, SOL_UNAVAILABLE, "its processor is too old");
    runner->runtime = sol_host_runtime();
    sol_processor_model(text, sizeof text);
    return sol_fail(sink, SOL_OK, "%s\n%s\n%s", sol_processor_family(), architecture, text);
  }
  snprintf(text, sizeof text, "sol_runtime_%s.so", name);
  SOL_TRY(sol_runtime_open(text, &runner->runtime, sink));
  if (!SOL_HAS_ENTRY(runner->runtime, devices)) return sol_fail(sink, SOL_UNSUPPORTED, "%s lists no devices", text);
  return runner->runtime->devices((SolBytes){"", 0}, sink);
}

// Other processes' user, nice and system time, plus steal time. 0 if /proc/stat cannot be read.
static uint64_t others_busy_nanoseconds(void) {
  char line[256] = "";
  FILE* stat = fopen("/proc/stat", "re");
  if (!stat) return 0;
  char* rest = fgets(line, sizeof line, stat) ? line + strlen("cpu") : line;
  fclose(stat);
  uint64_t ticks = 0;
  for (int field = 0; field < 8; ++field) {
    const uint64_t own = strtoull(rest, &rest, 10);
    ticks += field < 3 || field == 7 ? own : 0;
  }
  return ticks * (1000000000 / sysconf(_SC_CLK_TCK)) - sol_nanoseconds(CLOCK_PROCESS_CPUTIME_ID);
}

// SOL sends back the addresses that it was given.
static void* address_of(uint64_t number) { return (void*)(uintptr_t)number; }  // NOLINT(performance-no-int-to-ptr)

static SolStatus fill(const SolRuntimePlugin* runtime, const uint64_t* a, Text pattern, const SolSink* sink) {
  for (uint64_t done = 0; done < a[2] && pattern.size > 0; done += pattern.size) {
    const size_t bytes = a[2] - done < pattern.size ? a[2] - done : pattern.size;
    SOL_TRY(runtime->upload(address_of(a[0]), address_of(a[1] + done), pattern.data, bytes, sink));
  }
  return SOL_OK;
}

static SolStatus download(const SolRuntimePlugin* runtime, const uint64_t* a, const SolSink* sink) {
  char* bytes = require(malloc(a[2] + 1));
  const SolStatus status = runtime->download(address_of(a[0]), bytes, address_of(a[1]), a[2], sink);
  if (status == SOL_OK) *(Text*)sink->context = (Text){bytes, a[2]};
  if (status != SOL_OK) free(bytes);
  return status;
}

static SolStatus launch(Runner* runner, const uint64_t* a, Text payload, const SolSink* sink) {
  if (runner->launched == 0) runner->launched = sol_nanoseconds(CLOCK_MONOTONIC);
  const SolLaunch launch = {sizeof launch,
                            address_of(a[1]),
                            (void* const*)payload.data,
                            (const int64_t*)payload.data + a[2],
                            NULL,
                            a[2],
                            payload.size / sizeof(int64_t) - a[2]};
  return runner->runtime->launch(address_of(a[0]), &launch, sink);
}

static SolStatus obey(Runner* runner, const SolOrder* order, Text payload, uint64_t* value, const SolSink* sink) {
  const SolRuntimePlugin* runtime = runner->runtime;
  const uint64_t* a = order->arguments;
  void* const first = address_of(a[0]);
  void* made = NULL;
  SolStatus status = SOL_OK;
  if (!runtime && order->kind != SOL_ORDER_START) return sol_fail(sink, SOL_INVALID, "the runner has not been started");
  switch (order->kind) {
    case SOL_ORDER_START: *value = sol_processor_cores(); return start(runner, payload.data, sink);
    case SOL_ORDER_BUSY: *value = others_busy_nanoseconds(); return SOL_OK;
    case SOL_ORDER_FINISH:
      status = runtime->finish(first, sink);
      *value = runner->launched == 0 ? 0 : sol_nanoseconds(CLOCK_MONOTONIC) - runner->launched;
      runner->launched = 0;
      return status;
    case SOL_ORDER_OPEN: status = runtime->open(a[0], a[1], (SolQueue**)&made, sink); break;
    case SOL_ORDER_ALLOCATE: status = runtime->allocate(first, a[1], &made, sink); break;
    case SOL_ORDER_ALLOCATE_TEXTURE:
      if (!SOL_HAS_ENTRY(runtime, allocate_image)) return sol_fail(sink, SOL_UNSUPPORTED, "the device has no textures");
      status = runtime->allocate_image(first, a[1], a[2], a[3], &made, sink);
      break;
    case SOL_ORDER_LOAD:
      status = runtime->load(a[0], (SolBytes){payload.data, payload.size}, (SolModule**)&made, sink);
      break;
    case SOL_ORDER_FIND: status = runtime->find(first, payload.data, (const SolKernel**)&made, sink); break;
    case SOL_ORDER_DOWNLOAD: return download(runtime, a, sink);
    case SOL_ORDER_CLOSE: runtime->close(first); break;
    case SOL_ORDER_RELEASE: runtime->release(first, address_of(a[1])); break;
    case SOL_ORDER_FILL: return fill(runtime, a, payload, sink);
    case SOL_ORDER_UNLOAD: runtime->unload(first); break;
    case SOL_ORDER_LAUNCH: return launch(runner, a, payload, sink);
    default: return sol_fail(sink, SOL_UNSUPPORTED, "the runner is too old for an order");
  }
  *value = (uintptr_t)made;
  return status;
}

static void serve(Runner* runner) {
  SolStatus failed = SOL_OK;  // The first failure of an order that gets no answer.
  Text said = {NULL, 0};
  const SolSink sink = {sizeof sink, &said, append};
  for (SolOrder order; fread(&order, sizeof order, 1, stdin) == 1;) {
    runner->working = true;
    const Text payload = {require(malloc(order.bytes + 1)), order.bytes};
    if (fread(payload.data, 1, payload.size, stdin) != payload.size) _exit(1);
    payload.data[payload.size] = '\0';
    uint64_t value = 0;
    const bool frees =
        order.kind == SOL_ORDER_CLOSE || order.kind == SOL_ORDER_RELEASE || order.kind == SOL_ORDER_UNLOAD;
    const SolStatus status = failed == SOL_OK || frees ? obey(runner, &order, payload, &value, &sink) : failed;
    free(payload.data);
    if (failed == SOL_OK) failed = status;
    runner->working = false;
    if (order.kind >= SOL_ORDER_CLOSE) continue;
    answer(runner, failed, value, said);
    free(said.data);
    said = (Text){NULL, 0};
    failed = SOL_OK;
  }
}

int main(int argc, char** argv) {
  if (argc > 1 || isatty(STDIN_FILENO)) {
    fprintf(stderr,
            "%s takes no arguments and no terminal. SOL starts it, as in: solctl run MODEL --via \"ssh board "
            "PATH/sol-runner\"\n",
            argv[0]);
    return 2;
  }
  // Redirects stdout to stderr, so that a driver's output cannot corrupt the answers.
  static Runner runner = {.writing = PTHREAD_MUTEX_INITIALIZER};
  runner.out = require(fdopen(dup(STDOUT_FILENO), "w"));
  dup2(STDERR_FILENO, STDOUT_FILENO);
  fputs("\n" SOL_RUNNER_GREETING SOL_RUNNER_VERSION " " SOL_SYSTEM "\n", runner.out);
  fflush(runner.out);
  pthread_t heart;
  pthread_create(&heart, NULL, beat, &runner);
  serve(&runner);
  _exit(0);
}
