#include "sdk/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "sdk/descriptor.h"
#include "sdk/error.h"

namespace sol {
namespace {

std::vector<char*> pointersTo(const std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (const std::string& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

pid_t spawn(const Command& command) {
  int firstClosed = STDERR_FILENO + 1;
  for (const Inherited& each : command.inherited) firstClosed = std::max(firstClosed, each.theirs + 1);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int fd = 0; fd < firstClosed; ++fd) posix_spawn_file_actions_addopen(&actions, fd, "/dev/null", O_RDWR, 0);
  std::vector<Descriptor> copies;  // Above the numbers that were just overwritten.
  for (const auto [ours, theirs] : command.inherited) {
    copies.emplace_back(fcntl(ours, F_DUPFD_CLOEXEC, firstClosed));
    posix_spawn_file_actions_adddup2(&actions, copies.back().get(), theirs);
  }
  posix_spawn_file_actions_addclosefrom_np(&actions, firstClosed);
  const bool near = command.distance == Distance::None;
  if (!near) posix_spawn_file_actions_addchdir_np(&actions, "/");

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  const int apart = near ? 0 : command.distance == Distance::Session ? POSIX_SPAWN_SETSID : POSIX_SPAWN_SETPGROUP;
  posix_spawnattr_setflags(&attributes, static_cast<short>(apart | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF));

  pid_t child = 0;
  const std::string file = command.program < 0 ? command.words.front() : descriptorPath(command.program);
  const int failure = posix_spawnp(&child, file.c_str(), &actions, &attributes, pointersTo(command.words).data(),
                                   near ? environ : pointersTo(command.variables).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) {
    errno = failure;
    failSystem("cannot start " + (command.shown.empty() ? command.words.front() : command.shown));
  }
  return child;
}

int reap(pid_t child) {
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

std::string descriptorPath(int fd) { return fmt::format("/proc/self/fd/{}", fd); }

}  // namespace sol
