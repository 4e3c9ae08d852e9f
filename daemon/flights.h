#pragma once

#include <functional>
#include <optional>
#include <string>

#include "daemon/turns.h"

namespace sol::daemon {

// Takes a DaemonMessage, on any thread, and does not block.
using Listener = std::function<void(const std::string& message)>;

// Merges identical work in flight: the first caller with a key leads, and those who come meanwhile share its result or
// its failure. If the leader's ticket runs out, one of them starts the work again, so it ends only with its last
// waiter.
class Flights {
 public:
  // It gets a listener that reaches the followers. One who comes late hears the first message and the latest.
  using Work = std::function<std::string(const Listener& followers)>;

  // With a `queue`, a caller leads only once it has its turn there, so that nobody waits in another user's queue.
  // The turn is kept in `turn`, if that is given, for work that would give it up for a while.
  std::string share(const std::string& key, const Ticket& ticket, const Work& work, Turns* queue = nullptr,
                    const Listener& listener = {}, Turns::Turn* turn = nullptr);

  // Nothing if there is no such flight, or if its leader gives up.
  std::optional<std::string> follow(const std::string& key, const Ticket& ticket, const Listener& listener);

 private:
  struct Flight;

  std::string lead(const std::string& key, Flight& flight, const Work& work);

  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Flight>> flights_;
};

}  // namespace sol::daemon
