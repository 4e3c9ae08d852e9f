#include "daemon/flights.h"

#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "tests/cpp/failure.h"

namespace sol::daemon {
namespace {

TEST(Flights, CallersShareOneResultAndItsProgress) {
  constexpr int kCallers = 8;
  Flights flights;
  std::atomic<int> runs = 0;
  std::atomic<int> heard = 0;
  const auto work = [&](const Listener& everybody) {
    ++runs;
    // Until one message reaches them all, which shows that all have joined.
    for (; heard.exchange(0) < kCallers; std::this_thread::sleep_for(std::chrono::milliseconds(1)))
      everybody("progress");
    return std::string("result");
  };
  std::vector<std::future<std::string>> results(kCallers);
  for (auto& result : results) {
    result = std::async(std::launch::async,
                        [&] { return flights.share("key", work, [&](const std::string&) { ++heard; }); });
  }
  for (auto& result : results) EXPECT_EQ(result.get(), "result");
  EXPECT_EQ(runs, 1);
}

TEST(Flights, AFailureIsNotRemembered) {
  Flights flights;
  EXPECT_EQ(
      failureOf([&] { flights.share("key", [](const Listener&) -> std::string { fail(SOL_INTERNAL, "broken"); }); }),
      "broken");
  EXPECT_EQ(flights.share("key", [](const Listener&) { return "mended"; }), "mended");
}

}  // namespace
}  // namespace sol::daemon
