#pragma once

#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace sol::daemon {

// Takes a DaemonMessage, on any thread, and does not block.
using Listener = std::function<void(const std::string& message)>;

// Merges identical work in flight: the first caller with a key does it, and those who come meanwhile share its result
// or its failure.
class Flights {
 public:
  // `work` gets a listener that reaches every caller's.
  std::string share(const std::string& key, const std::function<std::string(const Listener&)>& work,
                    const Listener& listener = {});

 private:
  struct Flight {
    std::shared_future<std::string> result;
    std::vector<Listener> listeners;
  };

  std::mutex mutex_;
  std::map<std::string, Flight> flights_;
};

}  // namespace sol::daemon
