#include "daemon/scheduling/fair_queue.h"

#include <gtest/gtest.h>

#include <future>

#include "tests/unit/failure.h"

namespace sol::daemon {
namespace {

using namespace std::chrono_literals;

// Returns once it waits in its queue.
std::future<FairQueue::Slot> queued(FairQueue& queue, const RequestContext& context, bool alone = false) {
  const size_t before = queue.waiting();
  auto slot = std::async(std::launch::async, [&queue, context, alone] { return queue.take(context, alone); });
  while (queue.waiting() == before) std::this_thread::yield();
  return slot;
}

TEST(FairQueue, AFreeSlotGoesToTheUserWhoHasFewest) {
  FairQueue queue(4, 4);
  std::vector held{queue.take({1}), queue.take({1}), queue.take({1}), queue.take({2})};
  auto earlier = queued(queue, {1});
  auto later = queued(queue, {2});
  held[0] = nullptr;
  held.push_back(later.get());
  EXPECT_EQ(queue.waiting(), 1U);
  held.clear();
  EXPECT_TRUE(earlier.get());
}

TEST(FairQueue, NoUserIsShutOutOrTakesMoreThanTheirLimit) {
  FairQueue queue(1, 1);
  FairQueue::Slot first = queue.take({1});
  auto second = queued(queue, {1});
  EXPECT_TRUE(queue.take({2}));
  EXPECT_EQ(queue.waiting(), 1U);
  first = nullptr;
  EXPECT_TRUE(second.get());
}

TEST(FairQueue, ATrialRunsAloneButWaitsOnlySoLong) {
  FairQueue patient(2, 2, 1h);
  FairQueue::Slot running = patient.take({1});
  auto trial = queued(patient, {2}, true);
  auto behind = queued(patient, {3});
  running = nullptr;
  running = trial.get();
  EXPECT_EQ(patient.waiting(), 1U);
  running = nullptr;
  EXPECT_TRUE(behind.get());

  FairQueue hasty(2, 2, 10ms);
  const std::vector held{hasty.take({1}), hasty.take({2}, true)};
  EXPECT_TRUE(hasty.take({3}));
}

TEST(FairQueue, AWaiterWhoLeavesGivesUpItsPlace) {
  FairQueue queue(1, 1);
  const FairQueue::Slot held = queue.take({1});
  std::stop_source left;
  auto waiter = queued(queue, {1, left.get_token()});
  left.request_stop();
  EXPECT_EQ(failureOf([&] { waiter.get(); }), "the client has left");
  EXPECT_EQ(queue.waiting(), 0U);
}

}  // namespace
}  // namespace sol::daemon
