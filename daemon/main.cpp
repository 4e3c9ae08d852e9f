#include <fcntl.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <thread>

#include "daemon/server.h"
#include "sdk/installation.h"

namespace {

namespace fs = std::filesystem;

constexpr int kIdleSeconds = 600;
constexpr int kMostWorkers = 16;
constexpr uintmax_t kLargestLog = 4U << 20U;

// From here on, nothing holds the pipe on which the client that started the daemon waits for an error message.
void logToFile(const fs::path& store) {
  std::error_code error;
  fs::create_directories(store, error);
  const fs::path path = store / "sold.log";
  const int mode = fs::file_size(path, error) > kLargestLog ? O_TRUNC : 0;
  const sol::Descriptor log(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | mode, 0600));
  dup2(log ? log.get() : STDOUT_FILENO, STDERR_FILENO);
}

[[noreturn]] void serve(sol::daemon::ServerOptions options, bool background) {
  // Leaves the client no child to reap.
  if (background && fork() > 0) _exit(0);
  umask(077);
  std::signal(SIGPIPE, SIG_IGN);
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  spdlog::set_default_logger(spdlog::stderr_logger_mt("sold"));

  const fs::path store =
      options.store.empty() ? sol::defaultStore() : fs::weakly_canonical(fs::absolute(options.store));
  options.store = store;
  options.socket = options.socket.empty() ? sol::socketFor(store) : fs::absolute(options.socket).string();
  if (background) options.idleSeconds = kIdleSeconds;

  // Reports a failure to start, and closes when the daemon listens.
  const sol::Descriptor starter(fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 3));
  try {
    const sol::Descriptor lock = sol::lockFile(options.socket + ".lock", 5);
    if (background) logToFile(store);
    sol::daemon::Services services(
        store, std::clamp<int>(static_cast<int>(std::thread::hardware_concurrency()), 1, kMostWorkers));
    if (store.filename().string().starts_with(sol::storePrefix()))
      tendSiblings(services.store, store, sol::storePrefix());
    sol::daemon::Server server(services, options);
    spdlog::info("SOL {} listens on {}", sol::version(), options.socket);
    dup2(STDERR_FILENO, starter.get());
    server.run();
  } catch (...) {
    dup2(starter.get(), STDERR_FILENO);
    throw;
  }
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("SOL's daemon: compiles networks once, and keeps them. Clients start it when they need it.", "sold");
  sol::daemon::ServerOptions options;
  bool background = false;
  app.add_option("--socket", options.socket, "Where to listen; clients find it through SOL_SOCKET")->type_name("PATH");
  app.add_option("--store", options.store, "The cache's folder")->type_name("DIR");
  app.add_flag("--background", background, "Detach, log to sold.log in the store, and exit after ten idle minutes");
  app.set_version_flag("--version", std::string(sol::version()));
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  serve(options, background);
} catch (...) {
  std::fprintf(stderr, "sold: %s\n", sol::currentError().what());
  return 1;
}
