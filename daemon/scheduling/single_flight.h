#pragma once

#include <functional>
#include <optional>
#include <string>

#include "daemon/scheduling/fair_queue.h"

namespace sol::daemon {

// Takes a DaemonMessage, on any thread, and does not block.
using Listener = std::function<void(const std::string& message)>;

// Deduplicates concurrent work. The first caller with a key leads, and later ones follow and share its result or its
// failure. If the leader's request is abandoned, a follower restarts the work.
class SingleFlight {
 public:
  // The leader's work. It can send messages to the followers. A late follower gets the first and the latest message.
  using Work = std::function<std::string(const Listener& followers)>;

  // With a `queue`, a caller leads only once it has its slot there, so that nobody waits in another user's queue. If
  // `slot` is given, the slot is moved there, so that the work can release it for a while.
  std::string share(const std::string& key, const RequestContext& context, const Work& work, FairQueue* queue = nullptr,
                    const Listener& listener = {}, FairQueue::Slot* slot = nullptr);

  // Only follows. Returns nothing if no work is running under the key, or if its leader gives up.
  std::optional<std::string> follow(const std::string& key, const RequestContext& context, const Listener& listener);

 private:
  struct Flight;

  std::string lead(const std::string& key, Flight& flight, const Work& work);

  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Flight>> flights_;
};

}  // namespace sol::daemon
