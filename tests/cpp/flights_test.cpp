#include "daemon/flights.h"

#include <gtest/gtest.h>

#include <atomic>
#include <future>
#include <thread>

#include "tests/cpp/failure.h"

namespace sol::daemon {
namespace {

TEST(Flights, CallersShareOneResultAndItsProgress) {
  constexpr int kCallers = 8;
  Flights flights;
  std::atomic<int> runs = 0;
  std::atomic<int> heard = 0;
  bool told = false;
  const auto work = [&](const Listener& followers) {
    ++runs;
    // Until the one message has reached them all, also those who come after it.
    for (; heard < kCallers - 1; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      if (!std::exchange(told, true)) followers("summary");
    }
    return std::string("result");
  };
  std::vector<std::future<std::string>> results(kCallers);
  for (auto& result : results) {
    result = std::async(std::launch::async,
                        [&] { return flights.share("key", {}, work, nullptr, [&](const std::string&) { ++heard; }); });
  }
  for (auto& result : results) EXPECT_EQ(result.get(), "result");
  EXPECT_EQ(runs, 1);
}

TEST(Flights, AFailureIsNotRemembered) {
  Flights flights;
  EXPECT_EQ(failureOf([&] {
              flights.share("key", {}, [](const Listener&) -> std::string { fail(SOL_INTERNAL, "broken"); });
            }),
            "broken");
  EXPECT_EQ(flights.share("key", {}, [](const Listener&) { return "mended"; }), "mended");
}

TEST(Flights, AFollowerTakesOverFromALeaderWhoLeaves) {
  Flights flights;
  std::stop_source left;
  const Ticket ticket{1, left.get_token()};
  std::future<std::string> follower;
  const auto lead = [&](const Listener& followers) -> std::string {
    followers("summary");
    follower = std::async(std::launch::async, [&] {
      return flights.share(
          "key", {2}, [](const Listener&) { return "taken over"; }, nullptr,
          [&](const std::string&) { left.request_stop(); });
    });
    for (;; std::this_thread::yield()) ticket.check();
  };
  EXPECT_EQ(failureOf([&] { flights.share("key", ticket, lead); }), "the client has left");
  EXPECT_EQ(follower.get(), "taken over");
}

}  // namespace
}  // namespace sol::daemon
