// SYCL has no C interface, and its headers tie a program to one release. So these are the three member functions
// behind sycl::get_native, by their names in the library that the framework has loaded.
#include "plugins/devices/level_zero/runtime/api.h"

namespace sol::level_zero {
namespace {

constexpr char kLevelZero = 2;  // Of sycl::backend.

struct Sycl {
  using Context = std::shared_ptr<void>;  // All that a sycl::context holds.

  // Another release than the framework's own would misread its queue.
  const gpu::VendorLibrary library{{"libsycl.so.9", "libsycl.so.8"},
                                   "SOL_SYCL_LIBRARY",
                                   "SOL knows SYCL's runtime in its releases 8 and 9",
                                   gpu::VendorLibrary::Search::AmongLoaded};
  char (*backendOf)(const void* queue) = library.find("_ZNK4sycl3_V15queue11get_backendEv");
  Context (*contextOf)(const void* queue) = library.find("_ZNK4sycl3_V15queue11get_contextEv");
  ze_context_handle_t (*nativeOf)(const Context* context) = library.find("_ZNK4sycl3_V17context9getNativeEv");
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
