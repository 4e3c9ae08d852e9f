// A worker: runs the daemon's tasks, one at a time, on the socket at descriptor 3.
#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <thread>

#include "daemon/worker/tasks.h"
#include "sdk/channel.h"
#include "sdk/wire.h"

namespace {

constexpr int kSocket = 3;
constexpr rlim_t kMemoryLimit = rlim_t{8} << 30U;

// Even in the middle of a task that hangs.
void dieWithTheDaemon() {
  pollfd closed{kSocket, POLLRDHUP, 0};
  while (poll(&closed, 1, -1) <= 0) {
  }
  _exit(0);
}

std::string answer(std::string_view message) {
  SolStatus status = SOL_OK;
  std::string payload;
  try {
    payload = sol::worker::runTask(*sol::Decoded<sol::wire::Task>(message));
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
  const rlimit memory{kMemoryLimit, kMemoryLimit};
  setrlimit(RLIMIT_DATA, &memory);
  const rlimit noCore{0, 0};
  setrlimit(RLIMIT_CORE, &noCore);
  std::thread(dieWithTheDaemon).detach();
  sol::Channel daemon{sol::Descriptor(kSocket)};
  while (const auto message = daemon.receive()) daemon.send(answer(*message));
  _exit(0);
} catch (...) {
  return 1;
}
