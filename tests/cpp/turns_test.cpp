#include "daemon/turns.h"

#include <gtest/gtest.h>

#include <future>

#include "tests/cpp/failure.h"

namespace sol::daemon {
namespace {

using namespace std::chrono_literals;

// Returns once it waits in its queue.
std::future<Turns::Turn> queued(Turns& turns, const Ticket& ticket, bool alone = false) {
  const size_t before = turns.waiting();
  auto turn = std::async(std::launch::async, [&turns, ticket, alone] { return turns.take(ticket, alone); });
  while (turns.waiting() == before) std::this_thread::yield();
  return turn;
}

TEST(Turns, AFreeSlotGoesToTheUserWhoHasFewest) {
  Turns turns(4, 4);
  std::vector held{turns.take({1}), turns.take({1}), turns.take({1}), turns.take({2})};
  auto earlier = queued(turns, {1});
  auto later = queued(turns, {2});
  held[0] = nullptr;
  held.push_back(later.get());
  EXPECT_EQ(turns.waiting(), 1U);
  held.clear();
  EXPECT_TRUE(earlier.get());
}

TEST(Turns, NoUserIsShutOutOrTakesMoreThanTheirLimit) {
  Turns turns(1, 1);
  Turns::Turn first = turns.take({1});
  auto second = queued(turns, {1});
  EXPECT_TRUE(turns.take({2}));
  EXPECT_EQ(turns.waiting(), 1U);
  first = nullptr;
  EXPECT_TRUE(second.get());
}

TEST(Turns, ATrialRunsAloneButWaitsOnlySoLong) {
  Turns patient(2, 2, 1h);
  Turns::Turn running = patient.take({1});
  auto trial = queued(patient, {2}, true);
  auto behind = queued(patient, {3});
  running = nullptr;
  running = trial.get();
  EXPECT_EQ(patient.waiting(), 1U);
  running = nullptr;
  EXPECT_TRUE(behind.get());

  Turns hasty(2, 2, 10ms);
  const std::vector held{hasty.take({1}), hasty.take({2}, true)};
  EXPECT_TRUE(hasty.take({3}));
}

TEST(Turns, AWaiterWhoLeavesGivesUpItsPlace) {
  Turns turns(1, 1);
  const Turns::Turn held = turns.take({1});
  std::stop_source left;
  auto waiter = queued(turns, {1, left.get_token()});
  left.request_stop();
  EXPECT_EQ(failureOf([&] { waiter.get(); }), "the client has left");
  EXPECT_EQ(turns.waiting(), 0U);
}

}  // namespace
}  // namespace sol::daemon
