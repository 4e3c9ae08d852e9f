#include "daemon/scheduling/single_flight.h"

#include <gtest/gtest.h>

#include <atomic>
#include <future>
#include <thread>

#include "tests/unit/failure.h"

namespace sol::daemon {
namespace {

TEST(SingleFlight, CallersShareOneResultAndItsProgress) {
  constexpr int kCallers = 8;
  SingleFlight singleFlight;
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
    result = std::async(std::launch::async, [&] {
      return singleFlight.share("key", {}, work, nullptr, [&](const std::string&) { ++heard; });
    });
  }
  for (auto& result : results) EXPECT_EQ(result.get(), "result");
  EXPECT_EQ(runs, 1);
}

TEST(SingleFlight, AFailureIsNotRemembered) {
  SingleFlight singleFlight;
  EXPECT_EQ(failureOf([&] {
              singleFlight.share("key", {}, [](const Listener&) -> std::string { fail(SOL_INTERNAL, "broken"); });
            }),
            "broken");
  EXPECT_EQ(singleFlight.share("key", {}, [](const Listener&) { return "mended"; }), "mended");
}

TEST(SingleFlight, AFollowerGetsTheRefusalsOfAFailure) {
  SingleFlight singleFlight;
  std::promise<void> follows;
  const std::future<void> isFollowing = follows.get_future();
  std::future<size_t> refusals;
  const auto follow = [&]() -> size_t {
    try {
      singleFlight.follow("key", {}, [&](const std::string&) { follows.set_value(); });
    } catch (const Error& error) {
      return error.refusals().size();
    }
    return 0;
  };
  const auto lead = [&](const Listener& followers) -> std::string {
    followers("summary");
    refusals = std::async(std::launch::async, follow);
    isFollowing.wait();
    throw Error(SOL_UNSUPPORTED, "refused", {{7, SOL_UNSUPPORTED, "Sin", "its attribute is not supported"}});
  };
  EXPECT_EQ(failureOf([&] { singleFlight.share("key", {}, lead); }), "refused");
  EXPECT_EQ(refusals.get(), 1);
}

TEST(SingleFlight, AFollowerTakesOverFromALeaderWhoLeaves) {
  SingleFlight singleFlight;
  std::stop_source left;
  const RequestContext context{1, left.get_token()};
  std::future<std::string> follower;
  const auto lead = [&](const Listener& followers) -> std::string {
    followers("summary");
    follower = std::async(std::launch::async, [&] {
      return singleFlight.share(
          "key", {2}, [](const Listener&) { return "taken over"; }, nullptr,
          [&](const std::string&) { left.request_stop(); });
    });
    for (;; std::this_thread::yield()) context.check();
  };
  EXPECT_EQ(failureOf([&] { singleFlight.share("key", context, lead); }), "the client has left");
  EXPECT_EQ(follower.get(), "taken over");
}

}  // namespace
}  // namespace sol::daemon
