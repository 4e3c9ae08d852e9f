#include <dlfcn.h>
#include <limits.h>
#include <unistd.h>

#include "runtime/executor/failure.h"
#include "runtime/host/runtimes.h"

#ifdef SOL_STATIC_PROGRAM
SolStatus sol_runtime_open(const char* file, const SolRuntimePlugin** runtime, const SolSink* error) {
  *runtime = NULL;
  return sol_fail(error, SOL_UNAVAILABLE, "a static runner cannot load %s; use sol-runner", file);
}
#else
// Leaves `path` empty if there is no such file.
static void beside_this_code(const char* file, char* path) {
  static const char anchor = 0;
  char own[PATH_MAX] = "";
  Dl_info info;
  // For an executable, dladdr gives only the name that it was invoked by.
  if (dladdr(&anchor, &info) && info.dli_fname && strstr(info.dli_fname, ".so")) {
    snprintf(own, sizeof own, "%s", info.dli_fname);
  } else if (readlink("/proc/self/exe", own, sizeof own - 1) < 0) {
    own[0] = '\0';
  }
  const char* slash = strrchr(own, '/');
  if (!slash || snprintf(path, PATH_MAX, "%.*s/%s", (int)(slash - own), own, file) >= PATH_MAX ||
      access(path, F_OK) != 0)
    path[0] = '\0';
}

SolStatus sol_runtime_open(const char* file, const SolRuntimePlugin** runtime, const SolSink* error) {
  char path[PATH_MAX] = "";
  if (!strchr(file, '/')) beside_this_code(file, path);
  void* library = dlopen(path[0] ? path : file, RTLD_NOW | RTLD_LOCAL);
  if (!library) return sol_fail(error, SOL_UNAVAILABLE, "cannot load the device's runtime: %s", dlerror());
  const SolRuntimePlugin* (*table)(void) = (const SolRuntimePlugin* (*)(void))dlsym(library, "sol_runtime_plugin");
  *runtime = table ? table() : NULL;
  if (*runtime && (*runtime)->header.abi_version == SOL_ABI_VERSION) return SOL_OK;
  return sol_fail(error, SOL_INVALID, "%s is no runtime of ABI version %d", file, SOL_ABI_VERSION);
}
#endif
