#pragma once

#include <fmt/format.h>
#include <sol/plugin.h>

#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

namespace sol {

// A model's node that its framework plugin cannot translate. Mirrors Refusal in graph.capnp.
struct Refusal {
  uint32_t node;
  SolStatus status;
  std::string subject;
  std::string reason;
};

// The one exception that SOL throws. Its status says whose fault it is; its text is meant for the user.
class Error : public std::runtime_error {
 public:
  Error(SolStatus status, const std::string& message) : std::runtime_error(message), status_(status) {}
  Error(SolStatus status, const std::string& message, std::vector<Refusal> refusals) : Error(status, message) {
    refusals_ = std::make_shared<const std::vector<Refusal>>(std::move(refusals));
  }

  SolStatus status() const { return status_; }
  // All the nodes that a framework's plugin has refused, if that is the cause.
  std::span<const Refusal> refusals() const { return refusals_ ? *refusals_ : std::span<const Refusal>(); }

 private:
  SolStatus status_;
  std::shared_ptr<const std::vector<Refusal>> refusals_;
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
