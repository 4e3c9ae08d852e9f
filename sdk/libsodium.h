#pragma once

#include <sodium.h>

#include "sdk/error.h"

namespace sol {

// Before any other call of libsodium's.
inline void startSodium() {
  static const bool ready = sodium_init() >= 0;
  if (!ready) fail(SOL_UNAVAILABLE, "libsodium cannot start");
}

}  // namespace sol
