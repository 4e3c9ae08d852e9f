// Framed messages on Unix sockets. A frame is a little-endian 32-bit length and that many bytes.
#pragma once

#include <sys/types.h>
#include <sys/un.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "support/os/descriptor.h"

namespace sol {

inline constexpr uint32_t kMaxFrameBytes = 256U << 20U;
inline constexpr std::chrono::milliseconds kWaitingPeriod(100);

std::string frame(std::string_view message);

// Takes the first whole message off the front of `buffer`. Fails as soon as a frame claims too great a length.
std::optional<std::string> takeFrame(std::string& buffer);

// One sendmsg, with a descriptor unless it is negative. Never blocks, and never raises SIGPIPE.
ssize_t sendSome(int socket, std::string_view bytes, int attachment);

// Fails for a path that does not fit, where the kernel would cut it short.
sockaddr_un socketAddress(const std::string& path);

// An empty descriptor, with errno set, if nobody listens.
Descriptor connectTo(const std::string& path);

struct Peer {
  pid_t pid;
  uid_t uid;
};
Peer peerOf(const Descriptor& socket);

// A callback that runs ten times a second during a wait. It may throw to cancel the wait.
using Waiting = std::function<void()>;

// A blocking connection.
class Channel {
 public:
  explicit Channel(Descriptor socket) : socket_(std::move(socket)) {}

  // False if the other side has gone.
  bool send(std::string_view message, const Waiting& waiting = {});

  // Nothing if the other side has gone.
  std::optional<std::string> receive(const Waiting& waiting = {});

  // The file descriptor that was received last.
  Descriptor takeAttachment() { return std::exchange(attachment_, {}); }

  const Descriptor& socket() const { return socket_; }

 private:
  void await(short events, const Waiting& waiting);
  bool receiveSome();

  Descriptor socket_;
  Descriptor attachment_;
  std::string buffer_;
  std::chrono::steady_clock::time_point nextCall_ = std::chrono::steady_clock::now() + kWaitingPeriod;
};

}  // namespace sol
