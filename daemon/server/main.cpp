#include <fcntl.h>
#include <grp.h>
#include <malloc.h>
#include <spdlog/sinks/rotating_file_sink.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "cache/store/siblings.h"
#include "daemon/server/server.h"
#include "daemon/tuning/tuning_record.h"
#include "support/host/installation.h"

namespace {

namespace fs = std::filesystem;
using sol::daemon::Config;

constexpr int kIdleSeconds = 600;

struct Flags {
  std::string config;
  std::string socket;
  std::string adminSocket;
  std::string store;
  bool shared = false;
  bool background = false;
  bool check = false;
};

// Flags override the config file, which overrides the defaults.
Config configure(const Flags& flags) {
  const fs::path usual = flags.shared ? sol::kSystemConfig : sol::userConfig();
  std::error_code ignored;
  const fs::path file = flags.config.empty() && fs::exists(usual, ignored) ? usual : fs::path(flags.config);
  Config config = file.empty() ? Config() : sol::daemon::readConfig(file);
  const auto choose = [](std::string& place, const std::string& flag, const std::function<std::string()>& otherwise) {
    place = !flag.empty() ? fs::absolute(flag).string() : place.empty() ? otherwise() : place;
  };
  config.shared = flags.shared;
  if (const std::string leak = config.exposedSecret(); config.shared && !leak.empty())
    sol::fail(SOL_INVALID, "a shared daemon does not start, because {}", leak);
  if (flags.background && !flags.shared && !flags.store.empty() && !(config.store + config.socket).empty()) {
    sol::fail(SOL_INVALID, "{}: clients choose their daemon's socket and store.path; set SOL_CWD or XDG_CACHE_HOME",
              file.string());
  }
  choose(config.store, flags.store, [&] { return flags.shared ? sol::kSystemStore : sol::defaultStore().string(); });
  config.store = (fs::weakly_canonical(config.store) / "").parent_path();
  choose(config.socket, flags.socket, [&] { return flags.shared ? sol::kSystemSocket : sol::socketFor(config.store); });
  choose(config.adminSocket, flags.adminSocket, [&]() -> std::string {
    if (!flags.shared) return "";
    return config.socket == sol::kSystemSocket ? sol::kSystemAdminSocket : sol::socketFor(config.socket) + ".admin";
  });
  choose(config.logFile, "", [&] { return config.store + "/sold.log"; });
  return config;
}

void prepareProcess() {
  umask(077);
  std::signal(SIGPIPE, SIG_IGN);
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  setenv("UV_THREADPOOL_SIZE", "16", 1);
  mallopt(M_ARENA_MAX, 2);  // Each malloc arena would keep its peak memory after a burst of threads.
}

// Root needs its rights only for the sockets. After those it becomes the owner of the store's folder.
void secureSharedDaemon(const Config& config, const sol::daemon::Sockets& sockets) {
  if (struct stat store{}; geteuid() == 0 && stat(config.store.c_str(), &store) == 0 && store.st_uid != 0) {
    sockets.giveFoldersTo(store.st_uid, store.st_gid);
    if (setgroups(0, nullptr) != 0 || setgid(store.st_gid) != 0 || setuid(store.st_uid) != 0) {
      sol::failSystem("cannot become the owner of " + config.store);
    }
  }
  prctl(PR_SET_DUMPABLE, 0);
  std::error_code ignored;
  fs::create_directories(config.store, ignored);
  for (const fs::path& path : {fs::path(config.store), sol::programPath("sol-worker")}) {
    const std::string exposure = sol::daemon::exposureOf(path);
    if (!exposure.empty())
      sol::fail(SOL_INVALID, "a shared daemon cannot trust {}, because {}", path.string(), exposure);
  }
}

void requireConfinement(const sol::daemon::CompileServices& services) {
  if (services.workers.confinementGaps().empty() || services.config.allowUnconfinedWorkers) return;
  sol::fail(
      SOL_UNAVAILABLE,
      "a shared daemon does not start, because {}. Use Linux 5.13 or later with landlock in its lsm= list, and let "
      "a container make those calls; or accept the risk with allow_unconfined_workers = true in {}",
      services.workers.confinementGaps(), services.config.file.empty() ? sol::kSystemConfig : services.config.file);
}

bool supersedes(std::string_view arrival, std::string_view known) {
  const auto offered = sol::daemon::storedRecord(arrival);
  const auto held = sol::daemon::storedRecord(known);
  return offered && (!held || offered->supersedes(*held));
}

void startLog(const Config& config, bool background) {
  std::vector<spdlog::sink_ptr> sinks;
  std::string problem;
  if (!background) sinks.push_back(std::make_shared<spdlog::sinks::stderr_sink_mt>());
  try {
    sinks.push_back(
        std::make_shared<spdlog::sinks::rotating_file_sink_mt>(config.logFile, config.logBytes, config.logFiles - 1));
  } catch (const spdlog::spdlog_ex& error) {  // The disk may be full.
    problem = error.what();
  }
  spdlog::set_default_logger(std::make_shared<spdlog::logger>("sold", sinks.begin(), sinks.end()));
  spdlog::flush_on(spdlog::level::info);
  spdlog::set_error_handler([](const std::string&) {});  // On a full disk, lines are lost.
  // A client that starts a private daemon would take this for a failure.
  if (!problem.empty() && (config.shared || !background))
    fmt::print(stderr, "sold: there is no log file: {}\n", problem);
}

void logProblems(const sol::daemon::CompileServices& services) {
  const auto plugins = services.plugins.get();
  for (const auto& plugin : plugins->all()) {
    if (!plugin.failure.empty())
      spdlog::warn("the plugin {}: {}", sol::printable(plugin.path), sol::printable(plugin.failure));
  }
  if (!services.workers.confinementGaps().empty()) spdlog::warn("{}", services.workers.confinementGaps());
  if (!services.store.database().durable()) spdlog::warn("the store's disk is full, so new entries stay in memory");
  const Config& config = services.config;
  if (const std::string leak = config.exposedSecret(); !leak.empty()) spdlog::warn("{}", sol::printable(leak));
  if (config.shared && geteuid() == 0) spdlog::warn("it runs as root, because root owns the store's folder");
}

// Forks, and returns in the child, which has a new session. The parent exits with 0 once a byte is written to the
// returned pipe, and with 1 if the child dies first.
sol::Descriptor detach() {
  std::array<int, 2> ends{};
  const pid_t child = pipe2(ends.data(), O_CLOEXEC) == 0 ? fork() : -1;
  if (child < 0) sol::failSystem("cannot detach");
  close(ends[child == 0 ? 0 : 1]);
  if (char byte = 0; child > 0) _exit(read(ends[0], &byte, 1) == 1 ? 0 : 1);
  setsid();
  std::signal(SIGHUP, SIG_IGN);
  return sol::Descriptor(ends[1]);
}

void reportStart(const sol::Descriptor& starter) {
  const sol::Descriptor nothing(open("/dev/null", O_RDWR | O_CLOEXEC));
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) dup2(nothing.get(), stream);
  writeWhole(starter, "!");
}

[[noreturn]] void serve(Config config, const sol::Descriptor& starter) {
  const bool background = static_cast<bool>(starter);
  prepareProcess();
  const sol::daemon::Sockets sockets(config);
  if (config.shared) secureSharedDaemon(config, sockets);
  spdlog::set_level(spdlog::level::off);  // Until the store has been opened and its format accepted.
  sol::daemon::CompileServices services(config);
  if (config.shared) requireConfinement(services);
  spdlog::set_level(spdlog::level::info);
  startLog(config, background);
  logProblems(services);
  if (!config.shared && fs::path(config.store).filename().string().starts_with(sol::storePrefix())) {
    tendSiblings(services.store, config.store, supersedes);
  }
  sol::daemon::Server server(services, sockets, background && !config.shared ? kIdleSeconds : 0);
  if (background) reportStart(starter);
  server.run();
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("SOL's daemon: compiles networks once, and keeps them. Clients start it when they need it.", "sold");
  Flags flags;
  app.add_flag("--shared", flags.shared, "Serve every user of the machine, as the system daemon");
  app.add_option("--config", flags.config, "The settings, as sold.toml(5) describes them")->type_name("FILE");
  app.add_option("--socket", flags.socket, "Where to listen; clients find it through SOL_SOCKET")->type_name("PATH");
  app.add_option("--admin-socket", flags.adminSocket, "Where a shared daemon listens to administrators")
      ->type_name("PATH");
  app.add_option("--store", flags.store, "The cache's folder")->type_name("DIR");
  app.add_flag("--background", flags.background, "Detach and, unless it is shared, exit after ten idle minutes");
  app.add_flag("--check-config", flags.check, "Print the settings that it would run with, and exit");
  app.set_version_flag("--version", std::string(sol::version()));
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  const Config config = configure(flags);
  if (!flags.check) {
    // It stays open while a failure unwinds, so that the parent does not exit before the message is out.
    static const sol::Descriptor starter = flags.background ? detach() : sol::Descriptor();
    serve(config, starter);
  }
  fmt::print("{}", toText(config));
  return 0;
} catch (...) {
  std::fprintf(stderr, "sold: %s\n", sol::printable(sol::currentError().what()).c_str());
  return 1;
}
