#include "daemon/scheduling/fair_queue.h"

namespace sol::daemon {

FairQueue::Slot FairQueue::take(const RequestContext& context, bool alone) {
  context.check();
  Waiter waiter{alone};
  std::unique_lock lock(mutex_);
  queues_[context.user].waiters.push_back(&waiter);
  solitary_ += alone ? 1 : 0;
  for (dispatch(); !waiter.granted; dispatch()) {
    if (context.over()) {
      queues_[context.user].waiters.remove(&waiter);
      leave(context.user, alone);
      context.check();
    }
    waiter.wake.wait_for(lock, context.stop, grace_ / 4, [&] { return waiter.granted; });
  }
  lock.unlock();
  const auto giveBack = [this, user = context.user, alone](void*) {
    const std::scoped_lock again(mutex_);
    taken_ -= alone ? slots_ : 1;
    --queues_[user].running;
    leave(user, alone);
  };
  return {this, giveBack};
}

void FairQueue::leave(cache::User user, bool alone) {
  solitary_ -= alone ? 1 : 0;
  if (queues_[user].waiters.empty() && queues_[user].running == 0) queues_.erase(user);
  dispatch();
}

// No waiter overtakes the first in line. Otherwise one that needs all the slots would starve.
FairQueue::Queue* FairQueue::next() {
  const auto rank = [](const Queue& queue) { return std::pair(queue.running, queue.waiters.front()->since); };
  Queue* first = nullptr;
  for (auto& [user, queue] : queues_) {
    if (queue.waiters.empty() || queue.running >= perUser_) continue;
    if (queue.running == 0 && (solitary_ == 0 || Clock::now() > queue.waiters.front()->since + grace_)) return &queue;
    if (first == nullptr || rank(queue) < rank(*first)) first = &queue;
  }
  return first != nullptr && taken_ + (first->waiters.front()->alone ? slots_ : 1) <= slots_ ? first : nullptr;
}

void FairQueue::dispatch() {
  while (Queue* queue = next()) {
    Waiter& waiter = *queue->waiters.front();
    queue->waiters.pop_front();
    ++queue->running;
    taken_ += waiter.alone ? slots_ : 1;
    waiter.granted = true;
    waiter.wake.notify_one();
  }
}

size_t FairQueue::waiting() const {
  const std::scoped_lock lock(mutex_);
  size_t count = 0;
  for (const auto& [user, queue] : queues_) count += queue.waiters.size();
  return count;
}

}  // namespace sol::daemon
