#include "support/os/channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <bit>
#include <cstring>

#include "sdk/error.h"

namespace sol {
namespace {

static_assert(std::endian::native == std::endian::little);

struct alignas(cmsghdr) Control {
  std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

void checkLength(size_t length) {
  if (length > kMaxFrameBytes) {
    fail(SOL_INVALID, "a message of {} bytes is past the limit of {} MiB", length, kMaxFrameBytes >> 20U);
  }
}

}  // namespace

std::string frame(std::string_view message) {
  checkLength(message.size());
  const auto length = static_cast<uint32_t>(message.size());
  std::string framed(reinterpret_cast<const char*>(&length), sizeof length);
  return framed.append(message);
}

std::optional<std::string> takeFrame(std::string& buffer) {
  uint32_t length = 0;
  if (buffer.size() < sizeof length) return std::nullopt;
  std::memcpy(&length, buffer.data(), sizeof length);
  checkLength(length);
  if (buffer.size() < sizeof length + length) return std::nullopt;
  std::string message = buffer.substr(sizeof length, length);
  buffer.erase(0, sizeof length + length);
  return message;
}

ssize_t sendSome(int socket, std::string_view bytes, int attachment) {
  iovec part{const_cast<char*>(bytes.data()), bytes.size()};
  msghdr header{.msg_iov = &part, .msg_iovlen = 1};
  Control control;
  if (attachment >= 0) {
    header.msg_control = control.bytes.data();
    header.msg_controllen = control.bytes.size();
    cmsghdr* rights = CMSG_FIRSTHDR(&header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    std::memcpy(CMSG_DATA(rights), &attachment, sizeof(int));
  }
  return sendmsg(socket, &header, MSG_NOSIGNAL | MSG_DONTWAIT);
}

sockaddr_un socketAddress(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() >= sizeof address.sun_path) {
    fail(SOL_INVALID, "the socket path {} is longer than {} bytes", path, sizeof address.sun_path - 1);
  }
  path.copy(address.sun_path, path.size());
  return address;
}

Descriptor connectTo(const std::string& path) {
  const sockaddr_un address = socketAddress(path);
  Descriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!socket) failSystem("cannot make a socket");
  while (connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    if (errno != EINTR) return {};
  }
  return socket;
}

Peer peerOf(const Descriptor& socket) {
  ucred credentials{};
  socklen_t size = sizeof credentials;
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &credentials, &size) != 0) failSystem("cannot identify a peer");
  return {credentials.pid, credentials.uid};
}

void Channel::await(short events, const Waiting& waiting) {
  pollfd ready{socket_.get(), events, 0};
  do {
    if (const auto now = std::chrono::steady_clock::now(); waiting && now >= nextCall_) {
      nextCall_ = now + kWaitingPeriod;
      waiting();
    }
  } while (poll(&ready, 1, waiting ? kWaitingPeriod.count() : -1) <= 0);
}

bool Channel::send(std::string_view message, const Waiting& waiting) {
  const std::string framed = frame(message);
  for (std::string_view rest = framed; !rest.empty();) {
    const ssize_t sent = sendSome(socket_.get(), rest, -1);
    if (sent < 0 && errno != EAGAIN && errno != EINTR) return false;
    if (sent < 0) await(POLLOUT, waiting);
    if (sent > 0) rest.remove_prefix(sent);
  }
  return true;
}

std::optional<std::string> Channel::receive(const Waiting& waiting) {
  for (;;) {
    if (auto message = takeFrame(buffer_)) return message;
    await(POLLIN, waiting);
    if (!receiveSome()) return std::nullopt;
  }
}

bool Channel::receiveSome() {
  std::array<char, 65536> chunk;
  iovec part{chunk.data(), chunk.size()};
  Control control;
  msghdr header{.msg_iov = &part, .msg_iovlen = 1, .msg_control = control.bytes.data()};
  header.msg_controllen = CMSG_LEN(sizeof(int));  // With the padding, a second descriptor would fit.
  const ssize_t count = recvmsg(socket_.get(), &header, MSG_CMSG_CLOEXEC);
  if (count <= 0) return count < 0 && errno == EINTR;
  buffer_.append(chunk.data(), count);
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&header); rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    attachment_ = Descriptor(fd);
  }
  return true;
}

}  // namespace sol
