// A worker: runs the daemon's tasks, one at a time.
#include <unistd.h>

#include "daemon/worker/confinement.h"
#include "daemon/worker/descriptors.h"
#include "daemon/worker/tasks.h"
#include "sdk/refusals.h"
#include "sdk/wire.h"
#include "support/os/channel.h"

namespace {

std::string answer(const sol::worker::Tasks& tasks, std::string_view message) {
  using sol::wire::TaskResult;
  try {
    const std::string payload = tasks.run(*sol::Decoded<sol::wire::Task>(message));
    return sol::encode<TaskResult>([&](auto out) { out.setPayload(sol::dataOf(payload)); });
  } catch (...) {
    const sol::Error error = sol::currentError();
    return sol::encode<TaskResult>([&](auto out) {
      out.setStatus(error.status());
      out.setPayload(sol::dataOf(error.what()));
      writeRefusals(out, error.refusals());
    });
  }
}

}  // namespace

int main() try {
  sol::Channel daemon{sol::Descriptor(sol::worker::kSocket)};
  const sol::Decoded<sol::wire::Setup> setup(daemon.receive().value_or(""));
  sol::worker::restrain(*setup);
  // The plugin loads before the sandbox, as it may need libraries from anywhere. No client's input has been read yet.
  sol::worker::Tasks tasks(*setup);
  if (setup->getConfined()) tasks.confinementGaps = sol::worker::confine(*setup);
  while (const auto message = daemon.receive()) daemon.send(answer(tasks, *message));
  _exit(0);
} catch (...) {
  std::fprintf(stderr, "sol-worker: %s\n", sol::currentError().what());
  return 1;
}
