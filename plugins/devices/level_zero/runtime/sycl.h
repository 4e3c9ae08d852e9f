#pragma once

#include <level_zero/ze_api.h>

namespace sol::level_zero {

// The context behind a framework's sycl::queue, in which its tensors lie.
ze_context_handle_t contextOf(const void* queue);

}  // namespace sol::level_zero
