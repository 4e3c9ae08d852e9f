// The first library in PoCL's namespace. glibc crashes if a library there is opened with RTLD_GLOBAL.
#include <dlfcn.h>

void* dlopen(const char* file, int flags) noexcept {
  return reinterpret_cast<decltype(&dlopen)>(dlsym(RTLD_NEXT, "dlopen"))(file, flags & ~RTLD_GLOBAL);
}
