#include "sdk/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>

#include "sdk/descriptor.h"
#include "sdk/error.h"
#include "sdk/installation.h"

namespace sol {
namespace {

constexpr int kFirstClosed = 4;

std::vector<char*> pointersTo(const std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (const std::string& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

pid_t spawn(const std::vector<std::string>& command, const std::vector<std::string>& variables,
            const std::vector<Inherited>& inherited) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int fd = 0; fd < kFirstClosed; ++fd) posix_spawn_file_actions_addopen(&actions, fd, "/dev/null", O_RDWR, 0);
  std::vector<Descriptor> copies;  // Above the numbers that were just overwritten.
  for (const auto [ours, theirs] : inherited) {
    copies.emplace_back(fcntl(ours, F_DUPFD_CLOEXEC, kFirstClosed));
    posix_spawn_file_actions_adddup2(&actions, copies.back().get(), theirs);
  }
  posix_spawn_file_actions_addclosefrom_np(&actions, kFirstClosed);
  posix_spawn_file_actions_addchdir_np(&actions, "/");

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  pid_t child = 0;
  const int failure = posix_spawn(&child, command.front().c_str(), &actions, &attributes, pointersTo(command).data(),
                                  pointersTo(variables).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) {
    errno = failure;
    failSystem("cannot start " + command.front());
  }
  return child;
}

std::vector<std::string> passedVariables() {
  std::vector<std::string> variables;
  if (const std::string path = environment("LD_LIBRARY_PATH"); !path.empty()) {
    variables.push_back("LD_LIBRARY_PATH=" + path);
  }
  // Made absolute, because the child has another working folder.
  std::string plugins = "SOL_PLUGIN_PATH=";
  const auto folders = pluginFolders();
  for (size_t i = 1; i < folders.size(); ++i) plugins += folders[i].string() + ":";
  variables.push_back(plugins);
  return variables;
}

std::string reap(pid_t child) {
  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) return "ended";
  }
  if (WIFSIGNALED(status)) return fmt::format("died of signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
  return fmt::format("exited with status {}", WEXITSTATUS(status));
}

}  // namespace sol
