#include "daemon/cards.h"

#include <cmath>
#include <thread>

#include "sdk/ascii.h"
#include "sdk/wire.h"

namespace sol::daemon {
namespace {

// A desktop on the card stays below it.
constexpr float kIdleLoad = 0.1F;
constexpr double kTrustedSeconds = 5;
// Drivers average the load over up to a second, so it takes that long to forget the requester's work and the trials.
constexpr int kLooks = 5;
constexpr std::chrono::milliseconds kBetweenLooks{300};

bool isExcluded(const Config& config, const std::string& uuid) {
  return std::ranges::count(config.excludedCards, lowered(uuid)) > 0;
}

}  // namespace

bool Cards::secure(const std::string& preferred) {
  if (forge_.device().uuid.empty() || (secured_ && secondsSince(*secured_) < kTrustedSeconds)) return true;
  if (!obstacle_.empty()) return false;
  for (int look = 1; !choose(preferred, look < kLooks); ++look) {
    if (look == kLooks) return false;
    std::this_thread::sleep_for(kBetweenLooks);
  }
  obstacle_.clear();
  secured_ = Clock::now();
  return true;
}

// With `patient`, it waits for the preferred card before it takes another.
bool Cards::choose(const std::string& preferred, bool patient) {
  Services& services = forge_.services();
  const Decoded<wire::Description> survey(
      services.workers.run(forge_.ticket(), TaskKind::SURVEY, forge_.device().runtimeFile.get(), "load"));
  const auto cards = survey->getDevices();
  std::vector<uint32_t> alike;
  for (uint32_t i = 0; i < cards.size(); ++i) {
    if (cards[i].getArchitecture() == forge_.target().architecture) alike.push_back(i);
  }
  const bool alone = alike.size() == 1;
  std::erase_if(alike, [&](uint32_t i) { return isExcluded(services.config, cards[i].getUuid()); });
  obstacle_ = alike.empty() ? "never_tune_on excludes every such card" : "others are using every such card";
  const auto isOwn = [&](uint32_t i) { return alone || viewOf(cards[i].getUuid()) == preferred; };
  std::ranges::stable_partition(alike, isOwn);
  for (const uint32_t i : alike) {
    if (cards[i].getLoad() < kIdleLoad || (isOwn(i) && std::isnan(cards[i].getLoad()))) {
      if (i != index_ && secured_) leave();
      index_ = i;
      return true;
    }
    if (isOwn(i) && patient) break;
  }
  return false;
}

void Cards::leave() {
  if (!forge_.device().uuid.empty())
    forge_.services().workers.dismiss(forge_.ticket().user, forge_.device().runtimeFile.get());
}

}  // namespace sol::daemon
