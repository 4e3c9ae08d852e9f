#include <fmt/format.h>

#include <chrono>

#include "client/solctl/commands.h"
#include "sdk/error.h"

namespace sol::solctl {
namespace {

// The daemon stores a better plan after each request, so little is lost if this is interrupted.
constexpr double kSliceSeconds = 30;
constexpr int kMostVainSlices = 3;

uint64_t sumOf(const Json& plans, const char* count) {
  uint64_t sum = 0;
  for (const Json& plan : plans) sum += plan.at(count).get<uint64_t>();
  return sum;
}

}  // namespace

Json tuneInSlices(const std::string& prefix, bool exhaustive, double seconds, const client::QueryOptions& query,
                  std::optional<uint32_t> remote) {
  const auto start = std::chrono::steady_clock::now();
  const auto left = [&] {
    return seconds - std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  std::vector<uint64_t> trials;
  for (int vain = 0;;) {
    Json plans = Json::parse(client::tune(prefix, exhaustive, std::clamp(left(), 0.0, kSliceSeconds), query, remote));
    const bool busy =
        std::any_of(plans.begin(), plans.end(), [](const Json& plan) { return plan.at("busy").get<bool>(); });
    vain = busy || sumOf(plans, "trials") == 0 ? vain + 1 : 0;
    trials.resize(plans.size());
    for (size_t i = 0; i < plans.size(); ++i) plans[i]["trials"] = trials[i] += plans[i].at("trials").get<uint64_t>();
    const uint64_t unfinished = sumOf(plans, "unfinished");
    if (unfinished == 0 || left() <= 0) return plans;
    if (vain == kMostVainSlices) {
      fail(SOL_UNAVAILABLE, "{} of {} problems are left, because {}; the same command goes on from here", unfinished,
           sumOf(plans, "problems"),
           busy ? "the machine is busy, or has fewer cores than the plan has threads"
                : "the daemon cannot time them (see its log)");
    }
    fmt::print(stderr, "{} trials so far; {} of {} problems are left\n", sumOf(plans, "trials"), unfinished,
               sumOf(plans, "problems"));
  }
}

}  // namespace sol::solctl
