#pragma once

#include <functional>
#include <string>

#include "sdk/error.h"

namespace sol {

// The message that `action` fails with.
inline std::string failureOf(const std::function<void()>& action) {
  try {
    action();
  } catch (...) {
    return currentError().what();
  }
  return "no failure";
}

}  // namespace sol
