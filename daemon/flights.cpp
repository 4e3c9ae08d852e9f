#include "daemon/flights.h"

namespace sol::daemon {

std::string Flights::share(const std::string& key, const std::function<std::string(const Listener&)>& work,
                           const Listener& listener) {
  std::packaged_task<std::string(const Listener&)> task(work);
  std::unique_lock lock(mutex_);
  const auto [entry, first] = flights_.try_emplace(key);
  Flight& flight = entry->second;
  if (first) flight.result = task.get_future();
  if (listener) flight.listeners.push_back(listener);
  const std::shared_future<std::string> result = flight.result;
  lock.unlock();

  if (first) {
    task([&](const std::string& message) {
      const std::scoped_lock listenersLock(mutex_);
      for (const Listener& each : flight.listeners) each(message);
    });
    lock.lock();
    flights_.erase(entry);
    lock.unlock();
  }
  return result.get();
}

}  // namespace sol::daemon
