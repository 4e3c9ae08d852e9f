// A socket whose every step, from looking the name up on, ends by a deadline. hiredis's own has a timeout for each
// read only, which a trickle never meets, and before release 1.0 no TLS.
#pragma once

#include <chrono>
#include <memory>
#include <span>

#include "cache/remote/address.h"
#include "sdk/descriptor.h"
#include "sdk/error.h"

struct ssl_st;

namespace sol::cache {

using Deadline = std::chrono::steady_clock::time_point;

class TimedOut : public Error {
 public:
  TimedOut() : Error(SOL_UNAVAILABLE, "it did not answer in time (remote.timeout)") {}
};

// Each call fails with the cause, and the stream is of no use after that.
class Stream {
 public:
  Stream(const Address& address, Deadline deadline);

  void write(std::string_view bytes, Deadline deadline);
  // Returns how much it has read, which is never nothing.
  size_t read(std::span<char> buffer, Deadline deadline);

 private:
  void secure(const Address& address, Deadline deadline);
  // Repeats a call of the socket or of OpenSSL until it has done something.
  size_t persist(short events, const std::function<ssize_t()>& call, Deadline deadline);

  Descriptor socket_;
  std::shared_ptr<ssl_st> tls_;
};

}  // namespace sol::cache
