// A connection on which every step, including name lookup, ends by a deadline. It is built on Asio and OpenSSL.
// hiredis's own connection only times out each read, which a slow trickle never triggers, and has no TLS before 1.0.
#pragma once

#include <chrono>
#include <memory>
#include <span>

#include "cache/remote/address.h"
#include "sdk/error.h"

namespace sol::cache {

using Deadline = std::chrono::steady_clock::time_point;

class TimedOut : public Error {
 public:
  TimedOut() : Error(SOL_UNAVAILABLE, "it did not answer in time (remote.timeout)") {}
};

// Each call throws on failure, and the stream cannot be used after that.
class Stream {
 public:
  Stream(const Address& address, Deadline deadline);

  void write(std::string_view bytes, Deadline deadline);
  // Returns the number of bytes read, which is never 0.
  size_t read(std::span<char> buffer, Deadline deadline);

 private:
  struct Connection;
  std::shared_ptr<Connection> connection_;
};

}  // namespace sol::cache
