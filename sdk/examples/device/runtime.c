/* The runtime half. It runs in the user's process, and is copied beside deployed libraries, so it is small and needs
 * only the ABI's header. It has no `devices` entry, which says that kernels read the host's memory in place.
 *
 * Like a GPU's driver, it builds a code object as it loads it. A shared daemon's workers could start no compiler.
 */
#include <dlfcn.h>
#include <sol/plugin.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

extern char** environ;  // NOLINT(readability-redundant-declaration): only some systems' headers have it.

typedef void (*Function)(void* const* buffers, const int64_t* sizes);

static SolStatus fail(const SolSink* error, const char* message) {
  error->write(error->context, (SolBytes){message, strlen(message)});
  return SOL_UNAVAILABLE;
}

/* Launches are synchronous, so a queue has no state. */
static SolStatus open_queue(uint32_t device, uint32_t threads, SolQueue** queue, const SolSink* error) {
  static char nothing;
  (void)threads;
  *queue = (SolQueue*)&nothing;
  return device == 0 ? SOL_OK : fail(error, "there is one toy device");
}

static void close_queue(SolQueue* queue) { (void)queue; }

static SolStatus finish(SolQueue* queue, const SolSink* error) {
  (void)queue, (void)error;
  return SOL_OK;
}

static SolStatus allocate(SolQueue* queue, size_t bytes, void** memory, const SolSink* error) {
  (void)queue;
  *memory = malloc(bytes + 1);
  return *memory ? SOL_OK : fail(error, "out of memory");
}

static void release(SolQueue* queue, void* memory) {
  (void)queue;
  free(memory);
}

static SolStatus copy(SolQueue* queue, void* to, const void* from, size_t bytes, const SolSink* error) {
  if (bytes > 0) memcpy(to, from, bytes);
  return finish(queue, error);
}

static int build(SolBytes binary, char* source, char* library) {
  FILE* file = fopen(source, "w");
  if (!file) return 0;
  const size_t written = fwrite(binary.data, 1, binary.size, file);
  if (fclose(file) != 0 || written != binary.size) return 0;
  /* The IR's integers wrap, and its floats are rounded after each operation. */
  char* const words[] = {"cc",    "-O1", "-fwrapv", "-ffp-contract=off", "-shared", "-fPIC", source, "-o",
                         library, "-lm", NULL};
  pid_t child = 0;
  int status = -1;
  return posix_spawnp(&child, words[0], NULL, NULL, words, environ) == 0 && waitpid(child, &status, 0) == child &&
         status == 0;
}

static SolStatus load(uint32_t device, SolBytes binary, SolModule** module, const SolSink* error) {
  (void)device;
  char folder[] = "/tmp/toy-XXXXXX";
  if (!mkdtemp(folder)) return fail(error, "cannot make a folder in /tmp");
  char source[64];
  char library[64];
  snprintf(source, sizeof source, "%s/kernels.c", folder);
  snprintf(library, sizeof library, "%s/kernels.so", folder);
  *module = build(binary, source, library) ? dlopen(library, RTLD_NOW) : NULL;
  unlink(source);
  unlink(library);
  rmdir(folder);
  return *module ? SOL_OK : fail(error, "cc cannot build the kernels");
}

static void unload(SolModule* module) { dlclose(module); }

static SolStatus find(SolModule* module, const char* symbol, const SolKernel** kernel, const SolSink* error) {
  *kernel = dlsym(module, symbol);
  return *kernel ? SOL_OK : fail(error, "the code object lacks a kernel");
}

static SolStatus launch(SolQueue* queue, const SolLaunch* launch, const SolSink* error) {
  ((Function)launch->kernel)(launch->buffers, launch->sizes);
  return finish(queue, error);
}

const SolRuntimePlugin* sol_runtime_plugin(void) {
  static const SolRuntimePlugin table = {
      .header = {sizeof(SolRuntimePlugin), SOL_ABI_VERSION, "toy", "1.0"},
      .open = open_queue,
      .close = close_queue,
      .allocate = allocate,
      .release = release,
      .upload = copy,
      .download = copy,
      .load = load,
      .unload = unload,
      .find = find,
      .launch = launch,
      .finish = finish,
  };
  return &table;
}
