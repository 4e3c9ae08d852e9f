// A vendor's library, opened at run time and never closed.
#pragma once

#include <dlfcn.h>

#include <vector>

#include "sdk/error.h"
#include "support/os/environment.h"

#define SOL_NAME_OF(name) #name
// Declares a member for one function, and finds that in the member `library`, which must come before it. Vendors'
// headers rename some functions, to the versions that they declare.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define SOL_VENDOR_FUNCTION(name) decltype(&::name) name = library.find(SOL_NAME_OF(name));

namespace sol::gpu {

// Converts to a pointer to a function of any type.
struct VendorFunction {
  template <class Function>
  operator Function*() const {  // NOLINT(google-explicit-constructor)
    return reinterpret_cast<Function*>(address);
  }

  void* address;
};

class VendorLibrary {
 public:
  enum class Search : uint8_t { Anywhere, AmongLoaded };

  // The first of `files` that the process has loaded already, or else the first that is there. The environment
  // `variable` may name another. `remedy` ends the message if there is none.
  VendorLibrary(std::vector<std::string> files, const char* variable, const char* remedy,
                Search search = Search::Anywhere) {
    if (!environment(variable).empty())
      std::tie(files, search) = std::pair(std::vector{environment(variable)}, Search::Anywhere);
    std::string complaint;
    for (const int flags : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
      if (flags == RTLD_NOW && search == Search::AmongLoaded)
        fail(SOL_UNAVAILABLE, "the process has not loaded {}; {}", fmt::join(files, " or "), remedy);
      for (const std::string& file : files) {
        name_ = file;
        handle_ = dlopen(file.c_str(), flags);
        if (handle_ != nullptr) return;
        if (flags == RTLD_NOW && complaint.empty()) complaint = dlerror();
      }
    }
    fail(SOL_UNAVAILABLE, "{}; {}", complaint, remedy);
  }

  VendorFunction find(const char* symbol) const {
    void* const address = dlsym(handle_, symbol);
    if (address == nullptr) fail(SOL_UNAVAILABLE, "{} is too old: it lacks {}", name_, symbol);
    return {address};
  }

 private:
  std::string name_;
  void* handle_ = nullptr;
};

}  // namespace sol::gpu
