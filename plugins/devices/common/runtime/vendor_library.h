// A vendor's library, opened at run time and never closed.
#pragma once

#include <dlfcn.h>

#include "sdk/error.h"
#include "sdk/installation.h"

namespace sol::gpu {

class VendorLibrary {
 public:
  // The environment `variable` may name another file. `remedy` ends the message if there is none.
  VendorLibrary(const char* file, const char* variable, const char* remedy)
      : name_(environment(variable).empty() ? file : environment(variable)), handle_(dlopen(name_.c_str(), RTLD_NOW)) {
    if (handle_ == nullptr) fail(SOL_UNAVAILABLE, "{}; {}", dlerror(), remedy);
  }

  template <class Function>
  void find(const char* symbol, Function& function) const {
    function = reinterpret_cast<Function>(dlsym(handle_, symbol));
    if (function == nullptr) fail(SOL_UNAVAILABLE, "{} is too old: it lacks {}", name_, symbol);
  }

 private:
  std::string name_;
  void* handle_;
};

}  // namespace sol::gpu
