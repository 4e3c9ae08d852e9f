#include "daemon/scheduling/single_flight.h"

namespace sol::daemon {

struct SingleFlight::Flight {
  std::list<const Listener*> followers;
  std::vector<std::string> heard;
  bool over = false;
  std::optional<std::string> result;
  std::optional<Error> failure;
  std::condition_variable_any ended;
};

std::string SingleFlight::share(const std::string& key, const RequestContext& context, const Work& work,
                                FairQueue* queue, const Listener& listener, FairQueue::Slot* slot) {
  for (;;) {
    if (auto result = follow(key, context, listener)) return std::move(*result);
    FairQueue::Slot taken = queue == nullptr ? nullptr : queue->take(context);
    const auto flight = std::make_shared<Flight>();
    std::unique_lock lock(mutex_);
    const bool first = flights_.try_emplace(key, flight).second;
    lock.unlock();
    if (first && slot != nullptr) *slot = std::move(taken);
    if (first) return lead(key, *flight, work);
  }
}

std::optional<std::string> SingleFlight::follow(const std::string& key, const RequestContext& context,
                                                const Listener& listener) {
  std::unique_lock lock(mutex_);
  const auto found = flights_.find(key);
  if (found == flights_.end()) return std::nullopt;
  const std::shared_ptr<Flight> flight = found->second;
  if (listener) {
    for (const std::string& message : flight->heard) listener(message);
    flight->followers.push_back(&listener);
  }
  while (!flight->over && !context.over()) {
    flight->ended.wait_for(lock, context.stop, std::chrono::seconds(1), [&] { return flight->over; });
  }
  flight->followers.remove(&listener);
  lock.unlock();
  context.check();
  if (const auto& failure = flight->failure) throw Error(*failure);
  return flight->result;
}

std::string SingleFlight::lead(const std::string& key, Flight& flight, const Work& work) {
  const auto land = [&] {
    const std::scoped_lock lock(mutex_);
    flights_.erase(key);
    flight.over = true;
    flight.ended.notify_all();
  };
  const Listener followers = [&](const std::string& message) {
    const std::scoped_lock lock(mutex_);
    flight.heard.resize(std::min<size_t>(flight.heard.size(), 1));
    flight.heard.push_back(message);
    for (const Listener* follower : flight.followers) (*follower)(message);
  };
  try {
    std::string result = work(followers);
    flight.result = result;
    land();
    return result;
  } catch (const Abandoned&) {
    land();
    throw;
  } catch (...) {
    flight.failure = currentError();
    land();
    throw;
  }
}

}  // namespace sol::daemon
