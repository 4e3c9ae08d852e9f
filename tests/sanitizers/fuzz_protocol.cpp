// A whole shared daemon in this process, with real workers. The input is all that an ordinary user sends on one
// connection. The daemon must answer in whole, well-formed messages, and then hang up.
#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include <thread>

#include "daemon/server/server.h"
#include "tests/sanitizers/scratch.h"

namespace {

using namespace sol::daemon;

std::string startDaemon() {
  spdlog::set_level(spdlog::level::off);
  const std::filesystem::path folder = scratchFolder();
  Config config{.shared = true,
                .socket = folder / "s",
                .adminSocket = folder / "a",
                .store = folder / "store",
                .storeBytes = 8U << 20U};
  config.limits.compileSeconds = 2;
  auto* sockets = new Sockets(config);
  auto* server = new Server(*new CompileServices(config), *sockets, 0);
  std::thread(&Server::run, server).detach();
  return config.socket;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  static const std::string socket = startDaemon();
  sol::Channel channel(sol::connectTo(socket));
  if (!channel.socket()) std::abort();
  send(channel.socket().get(), data, size, MSG_NOSIGNAL | MSG_DONTWAIT);
  shutdown(channel.socket().get(), SHUT_WR);
  while (const auto message = channel.receive()) {
    sol::Decoded<sol::wire::DaemonMessage>(*message)->totalSize();
  }
  return 0;
}
