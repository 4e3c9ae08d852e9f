#include "daemon/worker/timing.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>

#include "daemon/worker/task.capnp.h"
#include "sdk/cores.h"
#include "sdk/wire.h"

namespace sol::worker {
namespace {

constexpr size_t kMostRounds = 200;
constexpr size_t kTrustedRounds = 3;

// Processor seconds that other processes have used.
double othersBusySeconds() { return machineBusySeconds() - static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

}  // namespace

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

std::string timeInTurns(size_t rivals, const std::function<double(size_t)>& run, unsigned threads, double seconds,
                        double deadline) {
  const double start = now();
  const double busyBefore = othersBusySeconds();
  std::vector<std::vector<double>> times(rivals);
  const auto rounds = [&] { return times.front().size(); };
  // The kernel counts in ticks of 10 ms, so even the quickest rivals run for long enough to see the load in those.
  while (rounds() == 0 || now() < (rounds() < kTrustedRounds ? deadline : start + seconds)) {
    for (size_t i = 0; i < rivals; ++i) {
      const double taken = run(i);
      if (times[i].size() < kMostRounds) times[i].push_back(taken);
    }
  }
  const double othersCores = (othersBusySeconds() - busyBefore - 0.02) / (now() - start);
  const double freeCores =
      std::min<double>(usableCores(), static_cast<double>(sysconf(_SC_NPROCESSORS_ONLN)) - othersCores);
  return encode<wire::Measurement>([&](auto out) {
    auto list = out.initSeconds(rivals);
    for (unsigned i = 0; i < rivals; ++i) {
      if (!std::isnan(times[i].front())) std::ranges::sort(times[i]);
      list.set(i, times[i][times[i].size() / 4]);  // Noise only ever adds time.
    }
    out.setDisturbed(rounds() < kTrustedRounds || freeCores < threads - 0.25);
  });
}

}  // namespace sol::worker
