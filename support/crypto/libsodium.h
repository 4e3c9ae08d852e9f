#pragma once

#include <sodium.h>

#include "sdk/error.h"

namespace sol {

// Call this before any other libsodium function.
inline void startSodium() {
  static const bool ready = sodium_init() >= 0;
  if (!ready) fail(SOL_UNAVAILABLE, "libsodium cannot start");
}

}  // namespace sol
