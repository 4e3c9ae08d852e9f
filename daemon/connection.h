#pragma once

#include <deque>
#include <optional>

#include "daemon/event_loop.h"
#include "daemon/reply.h"
#include "daemon/ticket.h"

namespace sol::daemon {

// A client's socket, which never blocks. It belongs to the loop's thread.
//
// It takes one message at a time, and none while a reply is unsent or a file unread, so nothing can pile up behind it.
class Connection {
 public:
  // Gets a message's length before the message is read, and throws to refuse it.
  using Admit = std::function<void(uint32_t bytes)>;

  // `ready` is called when exchange() may have something to do.
  Connection(EventLoop& loop, Descriptor socket, EventLoop::Action ready);

  // Sends what is queued and reads what has come. Returns a message once it is whole. Call it now and then regardless.
  std::optional<std::string> exchange(const Admit& admit);

  // News of the message that is being answered. It is dropped if the client is not reading, unless the job
  // `waits` for an answer to it, and so sends no more meanwhile.
  void inform(const std::string& message, bool waits = false);
  // The last word on it, which makes way for the next.
  void answer(Reply reply);
  // Nothing more is sent or heard.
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
  std::deque<Reply> outgoing_;  // Framed.
  size_t sent_ = 0;             // Of the first of them.
  bool busy_ = false;
  bool ended_ = false;
  bool sentFile_ = false;
  Clock::time_point moved_ = Clock::now();
};

}  // namespace sol::daemon
