#pragma once

#include <fmt/format.h>
#include <sol/plugin.h>

#include <stdexcept>
#include <string>
#include <system_error>

namespace sol {

// The one exception that SOL throws. Its status says whose fault it is; its text is meant for the user.
class Error : public std::runtime_error {
 public:
  Error(SolStatus status, const std::string& message) : std::runtime_error(message), status_(status) {}
  SolStatus status() const { return status_; }

 private:
  SolStatus status_;
};

template <class... Args>
[[noreturn]] void fail(SolStatus status, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(status, fmt::format(format, std::forward<Args>(args)...));
}

// Fails with the cause in errno.
[[noreturn]] inline void failSystem(std::string_view action) {
  fail(SOL_UNAVAILABLE, "{}: {}", action, std::generic_category().message(errno));
}

// The exception being handled, as an Error. Call it inside a catch block.
Error currentError();

}  // namespace sol
