// SYCL has no C interface, and its headers tie a program to one release. So these are the three member functions
// behind sycl::get_native, by their names in the library that the framework has loaded.
#include "plugins/devices/level_zero/runtime/sycl.h"

#include <memory>

#include "plugins/devices/common/runtime/vendor_library.h"

namespace sol::level_zero {
namespace {

constexpr char kLevelZero = 2;  // Of sycl::backend.

struct Sycl {
  using Context = std::shared_ptr<void>;  // All that a sycl::context holds.

  Sycl() {
    const gpu::VendorLibrary library({"libsycl.so.9", "libsycl.so.8", "libsycl.so"}, "SOL_SYCL_LIBRARY",
                                     "SOL knows SYCL's runtime in its releases 8 and 9");
    library.find("_ZNK4sycl3_V15queue11get_backendEv", backendOf);
    library.find("_ZNK4sycl3_V15queue11get_contextEv", contextOf);
    library.find("_ZNK4sycl3_V17context9getNativeEv", nativeOf);
  }

  char (*backendOf)(const void* queue) = nullptr;
  Context (*contextOf)(const void* queue) = nullptr;
  ze_context_handle_t (*nativeOf)(const Context* context) = nullptr;
};

}  // namespace

ze_context_handle_t contextOf(const void* queue) {
  static const Sycl sycl;
  if (queue == nullptr || sycl.backendOf(queue) != kLevelZero)
    fail(SOL_UNSUPPORTED, "the framework's SYCL queue does not run on Level Zero");
  const Sycl::Context context = sycl.contextOf(queue);
  return sycl.nativeOf(&context);
}

}  // namespace sol::level_zero
