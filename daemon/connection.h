#pragma once

#include <deque>
#include <optional>

#include "daemon/event_loop.h"
#include "daemon/pipeline.h"

namespace sol::daemon {

// A client's socket, which never blocks. It belongs to the loop's thread.
class Connection {
 public:
  // `ready` is called when there may be something to read or to write.
  Connection(EventLoop& loop, Descriptor socket, EventLoop::Action ready);

  // Sends what is queued and reads what has come. False once the client has gone.
  bool exchange();

  // The next whole message, unless one is still being answered. Fails for a frame past the limit.
  std::optional<std::string> takeMessage();

  // The `last` reply to a message makes way for the next.
  void queue(Reply reply, bool last);

  bool greeted = false;

 private:
  bool flush();
  bool fill();
  void rewatch();

  Descriptor socket_;
  EventLoop::Watch watch_;
  std::string incoming_;
  std::deque<Reply> outgoing_;  // Framed, less what has been sent.
  bool busy_ = false;
};

}  // namespace sol::daemon
