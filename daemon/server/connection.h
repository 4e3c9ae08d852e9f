#pragma once

#include <deque>
#include <optional>

#include "daemon/messages/reply.h"
#include "daemon/scheduling/request_context.h"
#include "daemon/server/event_loop.h"

namespace sol::daemon {

// A client's non-blocking socket. Use it only on the event loop's thread.
//
// It reads one message at a time, and none while a reply is unsent or an attached file unread, so nothing piles up.
class Connection {
 public:
  // Gets a message's length before the message is read, and throws to refuse it.
  using Admit = std::function<void(uint32_t bytes)>;

  // `ready` is called when exchange() may have something to do.
  Connection(EventLoop& loop, Descriptor socket, EventLoop::Action ready);

  // Sends what is queued and reads what has come. Returns a message once it is whole. Call it now and then regardless.
  std::optional<std::string> exchange(const Admit& admit);

  // Sends an interim message, such as progress. It is dropped if earlier output is still unsent. With `waits` it is
  // always queued: the job waits for the client's answer, and sends nothing more meanwhile.
  void inform(const std::string& message, bool waits = false);
  // Sends the final reply, after which the next message can be read.
  void answer(Reply reply);
  // Shuts the connection down in both directions.
  void end();

  bool busy() const { return busy_; }
  bool betweenMessages() const { return !busy_ && !length_; }
  bool ended() const { return ended_; }
  // Whether it may be dropped. A file that the client has not read still takes the daemon's memory, so it must go on
  // counting against its user.
  bool finished() { return ended_ && !busy_ && !hasUnreadFile(); }
  // Whether the client has stopped for that long in the middle of a message, its own or the daemon's.
  bool stalled(double seconds) const;

 private:
  void flush();
  bool receive(std::string& buffer, size_t wanted);
  std::optional<std::string> read(const Admit& admit);
  bool hasUnreadFile();

  Descriptor socket_;
  EventLoop::Watch watch_;
  std::string header_;
  std::string incoming_;
  std::optional<uint32_t> length_;
  std::deque<Reply> outgoing_;  // Already framed.
  size_t sent_ = 0;             // The bytes sent of the first outgoing message.
  bool busy_ = false;
  bool ended_ = false;
  bool sentFile_ = false;
  Clock::time_point moved_ = Clock::now();
};

}  // namespace sol::daemon
