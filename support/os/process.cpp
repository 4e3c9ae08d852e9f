#include "support/os/process.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <csignal>
#include <cstring>

#include "sdk/error.h"
#include "support/os/descriptor.h"

namespace sol {
namespace {

std::vector<char*> pointersTo(const std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (const std::string& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// All that a child needs between vfork and exec, where it shares this process's memory and must not allocate.
// posix_spawn would do, but before glibc 2.34 it can neither close all descriptors nor change the folder.
struct Launch {
  Distance distance;
  std::string file;
  std::vector<char*> words;
  std::vector<char*> variables;
  std::vector<Descriptor> sources;  // The source of each of the child's descriptors, all numbered above the targets.
};

bool closeFrom(int first) {
  const int folder = open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return false;
  alignas(dirent64) std::array<char, 4096> entries{};
  long bytes = 0;
  while ((bytes = syscall(SYS_getdents64, folder, entries.data(), entries.size())) > 0) {
    for (long place = 0; place < bytes;) {
      const auto* entry = reinterpret_cast<const dirent64*>(entries.data() + place);
      const char* const name = static_cast<const char*>(entry->d_name);
      int fd = -1;
      std::from_chars(name, name + std::strlen(name), fd);
      if (fd >= first) fcntl(fd, F_SETFD, FD_CLOEXEC);
      place += entry->d_reclen;
    }
  }
  return bytes == 0;
}

// Returns only if it fails, with errno set. All signals are blocked when it starts.
void become(const Launch& launch) {
  const int count = static_cast<int>(launch.sources.size());
  for (int fd = 0; fd < count; ++fd) {
    if (dup2(launch.sources[fd].get(), fd) < 0) return;
  }
  if (!closeFrom(count)) return;
  if (launch.distance == Distance::Session && setsid() < 0) return;
  if (launch.distance == Distance::Group && setpgid(0, 0) != 0) return;
  if (launch.distance != Distance::None && chdir("/") != 0) return;

  struct sigaction byDefault{};
  byDefault.sa_handler = SIG_DFL;
  for (int signal = 1; signal < NSIG; ++signal) sigaction(signal, &byDefault, nullptr);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  execvpe(launch.file.c_str(), launch.words.data(),
          launch.distance == Distance::None ? environ : launch.variables.data());
}

// Returns the child once it runs its program, or -1 with errno set.
pid_t start(const Launch& launch) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // No handler of this process may run in the child.
  volatile int failure = 0;
  const pid_t made = vfork();  // NOLINT(bugprone-unsafe-functions)
  if (made == 0) {
    become(launch);
    failure = errno;
    _exit(127);
  }
  if (made < 0) failure = errno;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (made > 0 && failure != 0) reap(made);
  errno = failure;
  return failure == 0 ? made : -1;
}

}  // namespace

pid_t spawn(const Command& command) {
  const std::string complaint = "cannot start " + (command.shown.empty() ? command.words.front() : command.shown);
  int count = STDERR_FILENO + 1;
  for (const Inherited& each : command.inherited) count = std::max(count, each.theirs + 1);
  Launch launch{command.distance, command.program < 0 ? command.words.front() : descriptorPath(command.program),
                pointersTo(command.words), pointersTo(command.variables)};
  const Descriptor nothing(open("/dev/null", O_RDWR | O_CLOEXEC));
  if (!nothing) failSystem(complaint);
  for (int fd = 0; fd < count; ++fd) {
    const auto given = std::ranges::find(command.inherited, fd, &Inherited::theirs);
    const int source = given == command.inherited.end() ? nothing.get() : given->ours;
    if (!launch.sources.emplace_back(fcntl(source, F_DUPFD_CLOEXEC, count))) failSystem(complaint);
  }
  const pid_t child = start(launch);
  if (child < 0) failSystem(complaint);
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
