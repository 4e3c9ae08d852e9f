#include "daemon/server/connection.h"

#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <cerrno>

#include "support/os/channel.h"

namespace sol::daemon {

Connection::Connection(EventLoop& loop, Descriptor socket, EventLoop::Action ready)
    : socket_(std::move(socket)), watch_(loop, socket_.get(), std::move(ready)) {
  watch_.await(UV_READABLE);
}

std::optional<std::string> Connection::exchange(const Admit& admit) {
  pollfd state{socket_.get(), POLLIN | POLLRDHUP, 0};
  poll(&state, 1, 0);
  if ((state.revents & (POLLHUP | POLLERR)) != 0) end();
  flush();
  if (ended_) return std::nullopt;
  const bool spoken = (state.revents & POLLIN) != 0;
  const bool hearing = !busy_ && outgoing_.empty() && !(spoken && hasUnreadFile());
  std::optional<std::string> message = hearing && spoken ? read(admit) : std::nullopt;
  if (ended_) return std::nullopt;
  // A client may half-close and still wait for the answer. Only a later call can tell when such a client leaves.
  const int leaving = (state.revents & POLLRDHUP) == 0 ? UV_DISCONNECT : 0;
  watch_.await(hearing && !busy_ ? UV_READABLE : leaving | (outgoing_.empty() ? 0 : UV_WRITABLE));
  return message;
}

// Reads a bounded amount, so that a long message holds up nobody. True once the buffer has all that is wanted.
bool Connection::receive(std::string& buffer, size_t wanted) {
  std::array<char, 1U << 18U> chunk;
  if (buffer.size() == wanted) return true;
  const ssize_t count = recv(socket_.get(), chunk.data(), std::min(chunk.size(), wanted - buffer.size()), 0);
  if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) end();
  if (count <= 0) return false;
  buffer.append(chunk.data(), count);
  moved_ = Clock::now();
  return buffer.size() == wanted;
}

std::optional<std::string> Connection::read(const Admit& admit) {
  if (!length_) {
    uint32_t length = 0;
    if (!receive(header_, sizeof length)) return std::nullopt;
    std::memcpy(&length, header_.data(), sizeof length);
    admit(length);
    incoming_.reserve(length);
    length_ = length;
  }
  if (!receive(incoming_, *length_)) return std::nullopt;
  header_.clear();
  length_.reset();
  busy_ = true;
  return std::exchange(incoming_, {});
}

void Connection::flush() {
  while (!outgoing_.empty()) {
    Reply& next = outgoing_.front();
    const ssize_t count = sendSome(socket_.get(), std::string_view(next.message).substr(sent_), next.attachment.get());
    if (count < 0 && errno != EAGAIN && errno != EINTR) end();
    if (count < 0) return;
    sentFile_ = sentFile_ || next.attachment;
    next.attachment = {};
    moved_ = Clock::now();
    sent_ += count;
    if (sent_ < next.message.size()) continue;
    outgoing_.pop_front();
    sent_ = 0;
  }
}

void Connection::inform(const std::string& message, bool waits) {
  if (ended_ || (!outgoing_.empty() && !waits) || message.size() > kMaxFrameBytes) return;
  outgoing_.push_back({frame(message)});
  moved_ = Clock::now();
  flush();
}

void Connection::answer(Reply reply) {
  busy_ = false;
  if (ended_) return;
  try {
    outgoing_.push_back({frame(reply.message), std::move(reply.attachment)});
  } catch (const Error& error) {
    outgoing_.push_back({frame(failureReply(error).message)});
  }
  moved_ = Clock::now();
  flush();
}

void Connection::end() {
  if (std::exchange(ended_, true)) return;
  shutdown(socket_.get(), SHUT_RDWR);
  watch_.await(0);
  outgoing_.clear();
  std::string().swap(incoming_);
}

bool Connection::hasUnreadFile() {
  int unread = 0;
  sentFile_ = sentFile_ && ioctl(socket_.get(), SIOCOUTQ, &unread) == 0 && unread > 0;
  return sentFile_;
}

bool Connection::stalled(double seconds) const {
  return (!header_.empty() || !outgoing_.empty()) && secondsSince(moved_) > seconds;
}

}  // namespace sol::daemon
