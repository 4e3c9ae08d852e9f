// A worker: runs the daemon's tasks, one at a time.
#include <unistd.h>

#include "daemon/worker/confinement.h"
#include "daemon/worker/descriptors.h"
#include "daemon/worker/tasks.h"
#include "sdk/channel.h"
#include "sdk/wire.h"

namespace {

std::string answer(const sol::worker::Tasks& tasks, std::string_view message) {
  SolStatus status = SOL_OK;
  std::string payload;
  try {
    payload = tasks.run(*sol::Decoded<sol::wire::Task>(message));
  } catch (...) {
    const sol::Error error = sol::currentError();
    status = error.status();
    payload = error.what();
  }
  return sol::encode<sol::wire::TaskResult>([&](auto out) {
    out.setStatus(status);
    out.setPayload(sol::dataOf(payload));
  });
}

}  // namespace

int main() try {
  sol::Channel daemon{sol::Descriptor(sol::worker::kSocket)};
  const sol::Decoded<sol::wire::Setup> setup(daemon.receive().value_or(""));
  sol::worker::restrain(*setup);
  // The plugin is the administrator's, and may need libraries from anywhere. No client's byte has been looked at yet.
  sol::worker::Tasks tasks(*setup);
  if (setup->getConfined()) tasks.confinementGaps = sol::worker::confine(*setup);
  while (const auto message = daemon.receive()) daemon.send(answer(tasks, *message));
  _exit(0);
} catch (...) {
  std::fprintf(stderr, "sol-worker: %s\n", sol::currentError().what());
  return 1;
}
