#include "plugins/devices/level_zero/runtime/api.h"

namespace sol::level_zero {
namespace {

std::string causeOf(ze_result_t status) {
  switch (status) {
    case ZE_RESULT_ERROR_UNINITIALIZED: return "no driver finds a GPU, or this user may not open /dev/dri";
    case ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY: return "the device has too little memory";
    case ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY: return "the host has too little memory";
    case ZE_RESULT_ERROR_UNSUPPORTED_SIZE: return "the device allows less than that in one piece";
    case ZE_RESULT_ERROR_DEVICE_LOST: return "the device was lost";
    case ZE_RESULT_ERROR_INVALID_GROUP_SIZE_DIMENSION:
      return "a kernel's workgroup needs more registers than the device has";
    default: return fmt::format("error {:#x}", static_cast<unsigned>(status));
  }
}

}  // namespace

void check(ze_result_t status, std::string_view action) {
  if (status != ZE_RESULT_SUCCESS) fail(SOL_UNAVAILABLE, "Level Zero cannot {}: {}", action, causeOf(status));
}

}  // namespace sol::level_zero
