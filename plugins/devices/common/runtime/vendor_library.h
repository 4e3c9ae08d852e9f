// A vendor's library, opened at run time and never closed.
#pragma once

#include <dlfcn.h>

#include <vector>

#include "sdk/environment.h"
#include "sdk/error.h"

// For a table of functions. Vendors' headers rename some, to the versions that they declare.
#define SOL_DECLARE_FUNCTION(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
#define SOL_NAME_OF(name) #name
#define SOL_FIND_FUNCTION(name) library.find(SOL_NAME_OF(name), name);

namespace sol::gpu {

class VendorLibrary {
 public:
  // The first of `files` that the process has loaded already, or else the first that is there. The environment
  // `variable` may name another. `remedy` ends the message if there is none.
  VendorLibrary(std::vector<std::string> files, const char* variable, const char* remedy) {
    if (!environment(variable).empty()) files = {environment(variable)};
    std::string complaint;
    for (const int flags : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
      for (const std::string& file : files) {
        name_ = file;
        handle_ = dlopen(file.c_str(), flags);
        if (handle_ != nullptr) return;
        if (flags == RTLD_NOW && complaint.empty()) complaint = dlerror();
      }
    }
    fail(SOL_UNAVAILABLE, "{}; {}", complaint, remedy);
  }

  template <class Function>
  void find(const char* symbol, Function& function) const {
    function = reinterpret_cast<Function>(dlsym(handle_, symbol));
    if (function == nullptr) fail(SOL_UNAVAILABLE, "{} is too old: it lacks {}", name_, symbol);
  }

 private:
  std::string name_;
  void* handle_ = nullptr;
};

}  // namespace sol::gpu
