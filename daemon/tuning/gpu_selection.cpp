#include "daemon/tuning/gpu_selection.h"

#include <cmath>

#include "support/text/ascii.h"

namespace sol::daemon {
namespace {

// A GPU below this load counts as idle. A desktop session stays below it.
constexpr float kIdleLoad = 0.1F;
constexpr double kTrustedSeconds = 5;
// Drivers average the load over up to a second, so it is sampled several times until recent work has faded.
constexpr int kLooks = 5;
constexpr std::chrono::milliseconds kBetweenLooks{300};

bool isExcluded(const Config& config, const std::string& uuid) {
  return std::ranges::count(config.excludedGpus, lowered(uuid)) > 0;
}

}  // namespace

bool GpuSelection::secure(const std::string& visible) {
  if (builder_.device().uuid.empty() || (secured_ && secondsSince(*secured_) < kTrustedSeconds)) return true;
  if (!obstacle_.empty()) return false;
  for (int look = 1; !choose(visible, look < kLooks); ++look) {
    if (look == kLooks) return false;
    std::this_thread::sleep_for(kBetweenLooks);
  }
  obstacle_.clear();
  secured_ = Clock::now();
  return true;
}

// With `patient`, it waits for the caller's own GPU before it takes another.
bool GpuSelection::choose(const std::string& visible, bool patient) {
  BuildServices& services = builder_.services();
  const Decoded<wire::Description> survey(
      services.workers.run(builder_.context(), TaskKind::SURVEY, builder_.device().runtimeFile.get(), "load"));
  const auto gpus = survey->getDevices();
  std::vector<uint32_t> alike;
  for (uint32_t i = 0; i < gpus.size(); ++i) {
    if (gpus[i].getArchitecture() == builder_.target().architecture) alike.push_back(i);
  }
  const bool alone = alike.size() == 1;
  const auto placeOf = [&](uint32_t i) { return visible.find(viewOf(gpus[i].getUuid())); };
  std::erase_if(alike, [&](uint32_t i) { return !visible.empty() && placeOf(i) == std::string::npos; });
  const bool isHidden = alike.empty();
  std::erase_if(alike, [&](uint32_t i) { return isExcluded(services.config, gpus[i].getUuid()); });
  obstacle_ = isHidden        ? "the daemon sees none of the caller's GPUs"
              : alike.empty() ? "never_tune_on excludes every such GPU"
                              : "every such GPU is in use, full or in exclusive mode";
  const auto isOwn = [&](uint32_t i) { return alone || placeOf(i) == 0; };
  std::ranges::stable_partition(alike, isOwn);
  for (const uint32_t i : alike) {
    if (gpus[i].getLoad() < kIdleLoad || (isOwn(i) && std::isnan(gpus[i].getLoad()))) {
      if (i != index_ && secured_) leave();
      index_ = i;
      return true;
    }
    if (isOwn(i) && patient) break;
  }
  return false;
}

void GpuSelection::leave() {
  if (!builder_.device().uuid.empty())
    builder_.services().workers.dismiss(builder_.context().user, builder_.device().runtimeFile.get());
}

}  // namespace sol::daemon
