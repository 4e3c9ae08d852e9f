#include "daemon/connection.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>

#include "sdk/channel.h"

namespace sol::daemon {

Connection::Connection(EventLoop& loop, Descriptor socket, EventLoop::Action ready)
    : socket_(std::move(socket)), watch_(loop, socket_.get(), std::move(ready)) {
  rewatch();
}

// A client that does not read its replies is not heard, so neither buffer can grow without bound.
void Connection::rewatch() { watch_.await(!busy_ && outgoing_.empty(), !outgoing_.empty()); }

bool Connection::exchange() {
  const bool open = flush() && (busy_ || !outgoing_.empty() || fill());
  rewatch();
  return open;
}

bool Connection::flush() {
  while (!outgoing_.empty()) {
    Reply& next = outgoing_.front();
    const ssize_t sent = sendSome(socket_.get(), next.message, next.attachment.get());
    if (sent < 0) return errno == EAGAIN || errno == EINTR;
    next.attachment = {};
    next.message.erase(0, sent);
    if (next.message.empty()) outgoing_.pop_front();
  }
  return true;
}

bool Connection::fill() {
  std::array<char, 65536> chunk;
  const ssize_t count = recv(socket_.get(), chunk.data(), chunk.size(), 0);
  if (count <= 0) return count < 0 && (errno == EAGAIN || errno == EINTR);
  incoming_.append(chunk.data(), count);
  return true;
}

std::optional<std::string> Connection::takeMessage() {
  if (busy_ || !outgoing_.empty()) return std::nullopt;
  std::optional<std::string> message = takeFrame(incoming_);
  busy_ = message.has_value();
  rewatch();
  return message;
}

void Connection::queue(Reply reply, bool last) {
  outgoing_.push_back({frame(reply.message), std::move(reply.attachment)});
  if (last) busy_ = false;
  flush();
  watch_.await(false, true);  // Comes round again, to send the rest or to take the next message.
}

}  // namespace sol::daemon
