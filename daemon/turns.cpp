#include "daemon/turns.h"

namespace sol::daemon {

Turns::Turn Turns::take(const Ticket& ticket, bool alone) {
  ticket.check();
  Waiter waiter{alone};
  std::unique_lock lock(mutex_);
  queues_[ticket.user].waiters.push_back(&waiter);
  solitary_ += alone ? 1 : 0;
  for (dispatch(); !waiter.granted; dispatch()) {
    if (ticket.over()) {
      queues_[ticket.user].waiters.remove(&waiter);
      leave(ticket.user, alone);
      ticket.check();
    }
    waiter.wake.wait_for(lock, ticket.stop, grace_ / 4, [&] { return waiter.granted; });
  }
  lock.unlock();
  const auto giveBack = [this, user = ticket.user, alone](void*) {
    const std::scoped_lock again(mutex_);
    taken_ -= alone ? slots_ : 1;
    --queues_[user].running;
    leave(user, alone);
  };
  return {this, giveBack};
}

void Turns::leave(cache::User user, bool alone) {
  solitary_ -= alone ? 1 : 0;
  if (queues_[user].waiters.empty() && queues_[user].running == 0) queues_.erase(user);
  dispatch();
}

// Nobody passes the one whose turn it is, or one that needs all the slots would never get them.
Turns::Queue* Turns::next() {
  const auto rank = [](const Queue& queue) { return std::pair(queue.running, queue.waiters.front()->since); };
  Queue* first = nullptr;
  for (auto& [user, queue] : queues_) {
    if (queue.waiters.empty() || queue.running >= perUser_) continue;
    if (queue.running == 0 && (solitary_ == 0 || Clock::now() > queue.waiters.front()->since + grace_)) return &queue;
    if (first == nullptr || rank(queue) < rank(*first)) first = &queue;
  }
  return first != nullptr && taken_ + (first->waiters.front()->alone ? slots_ : 1) <= slots_ ? first : nullptr;
}

void Turns::dispatch() {
  while (Queue* queue = next()) {
    Waiter& waiter = *queue->waiters.front();
    queue->waiters.pop_front();
    ++queue->running;
    taken_ += waiter.alone ? slots_ : 1;
    waiter.granted = true;
    waiter.wake.notify_one();
  }
}

size_t Turns::waiting() const {
  const std::scoped_lock lock(mutex_);
  size_t count = 0;
  for (const auto& [user, queue] : queues_) count += queue.waiters.size();
  return count;
}

}  // namespace sol::daemon
