#include "daemon/pool/remote_trials.h"

#include <sys/random.h>

#include "daemon/messages/reply.h"

namespace sol::daemon {

// A client cannot guess the key, so it has to read each trial before it gets the next.
std::string RemoteTrials::run(const RequestContext& context, TaskKind kind, std::string_view payload,
                              const Listener& client) {
  std::string key(16, '\0');
  if (getentropy(key.data(), key.size()) != 0) failSystem("cannot draw a trial's key");
  const std::string message = encode<wire::DaemonMessage>([&](auto out) {
    auto trial = out.initTrial();
    trial.setTicket(dataOf(key));
    if (kind == TaskKind::BENCHMARK_PLANS) {
      trial.setPlans(dataOf(payload));
    } else {
      trial.setKernels(dataOf(payload));
    }
  });
  if (message.size() > kMaxFrameBytes) fail(SOL_UNSUPPORTED, "the trial is too large to send");
  std::unique_lock lock(mutex_);
  const auto place = awaited_.try_emplace({context.user, key}).first;
  client(message);
  while (!place->second.arrived && !context.over()) arrival_.wait_for(lock, kWaitingPeriod);
  const Answer answer = std::move(awaited_.extract(place).mapped());
  if (!answer.arrived) context.check();
  if (!answer.failure.empty()) throw Error(SOL_UNAVAILABLE, answer.failure);
  return answer.measurement;
}

void RemoteTrials::take(cache::User user, wire::Timed::Reader answer) {
  constexpr size_t kLargestMeasurement = 4096;
  const std::string_view measurement = viewOf(answer.getMeasurement());
  if (measurement.size() > kLargestMeasurement) fail(SOL_INVALID, "malformed message: a measurement is too long");
  const std::scoped_lock lock(mutex_);
  const auto found = awaited_.find({user, std::string(viewOf(answer.getTicket()))});
  if (found == awaited_.end()) fail(SOL_INVALID, "no job is waiting for that trial");
  found->second = {true, std::string(measurement), clipped(viewOf(answer.getFailure()), 1024)};
  arrival_.notify_all();
}

}  // namespace sol::daemon
