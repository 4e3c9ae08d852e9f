#include "timing/backend.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>

#include "sdk/wire.h"
#include "support/os/cores.h"

namespace sol::timing {
namespace {

constexpr size_t kMostRounds = 200;
constexpr size_t kTrustedRounds = 3;

}  // namespace

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void Backend::fill(Queue& queue, void* memory, size_t bytes, std::string_view pattern) {
  for (size_t done = 0; done < bytes; done += pattern.size())
    queue.upload(static_cast<char*>(memory) + done, pattern.data(), std::min(pattern.size(), bytes - done));
}

double Backend::time(Queue& queue, const std::function<void()>& launches) {
  const bool hasClock = SOL_HAS_ENTRY(&runtime, clock);
  const double start = now();
  double seconds = NAN;
  if (hasClock) callPlugin(runtime.clock, queue.handle(), nullptr);
  launches();
  if (hasClock) {
    callPlugin(runtime.clock, queue.handle(), &seconds);
  } else {
    queue.finish();
  }
  return std::isnan(seconds) ? now() - start : seconds;
}

double Backend::othersBusySeconds() {
  return machineBusySeconds() - static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
}

double Backend::freeCores(double taken) {
  return std::min<double>(usableCores(), static_cast<double>(sysconf(_SC_NPROCESSORS_ONLN)) - taken);
}

std::string timeInterleaved(Backend& backend, size_t candidates, const std::function<double(size_t)>& run,
                            unsigned threads, double seconds, double deadline) {
  const double start = now();
  const double busyBefore = backend.othersBusySeconds();
  std::vector<std::vector<double>> times(candidates);
  const auto rounds = [&] { return times.front().size(); };
  // Linux counts CPU time in ticks of 10 ms, so even quick candidates keep running, to make other processes' load show.
  while (rounds() == 0 || now() < (rounds() < kTrustedRounds ? deadline : start + seconds)) {
    for (size_t i = 0; i < candidates; ++i) {
      const double taken = run(i);
      if (times[i].size() < kMostRounds) times[i].push_back(taken);
    }
  }
  const double othersCores = (backend.othersBusySeconds() - busyBefore - 0.02) / (now() - start);
  return encode<wire::Measurement>([&](auto out) {
    auto list = out.initSeconds(candidates);
    for (unsigned i = 0; i < candidates; ++i) {
      if (!std::isnan(times[i].front())) std::ranges::sort(times[i]);
      list.set(i, times[i][times[i].size() / 4]);  // Noise only ever adds time.
    }
    out.setDisturbed(rounds() < kTrustedRounds || backend.freeCores(othersCores) < threads - 0.25);
  });
}

}  // namespace sol::timing
