#include "daemon/worker/confinement.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <sstream>

#include "daemon/worker/descriptors.h"
#include "daemon/worker/landlock.h"
#include "sdk/error.h"
#include "support/host/installation.h"
#include "support/os/descriptor.h"

namespace sol::worker {
namespace {

namespace fs = std::filesystem;

// On a busy machine that is a tenth of a core. With less, a compile could outlast the job that waits for it.
constexpr int kNiceness = 10;

// The system calls that every worker may make. They go by name, because some exist on one architecture only.
constexpr const char* kFreeCalls =
    "read write readv writev pread64 pwrite64 lseek close dup dup2 dup3 ftruncate memfd_create recvmsg sendmsg "
    "poll ppoll stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat "
    "getdents64 getcwd brk mmap munmap mremap mprotect madvise futex membarrier rseq set_robust_list "
    "sched_yield sched_getaffinity getcpu "
    "rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall pause nanosleep clock_nanosleep "
    "clock_gettime clock_getres gettimeofday time getrusage getrandom sysinfo uname "
    "getpid gettid getuid geteuid getgid getegid exit exit_group";

// Drivers talk to the kernel, keep files and run linkers. Landlock says which files.
constexpr const char* kDriverCalls =
    "open openat ioctl fcntl flock fsync fdatasync fallocate fchmod umask mkdir mkdirat rmdir unlink unlinkat rename "
    "renameat renameat2 link linkat pipe pipe2 eventfd2 epoll_create1 epoll_ctl epoll_wait epoll_pwait select pselect6 "
    "clone fork vfork execve wait4 waitid arch_prctl set_tid_address prctl getppid times sched_setaffinity "
    "sched_getscheduler sched_getparam sched_get_priority_min sched_get_priority_max getpriority get_mempolicy "
    "set_mempolicy mbind mlock munlock mincore bind listen setsockopt getsockopt getsockname shutdown";

void limit(int resource, rlim_t most) {
  rlimit now{};
  getrlimit(resource, &now);
  now.rlim_cur = now.rlim_max = std::min(most, now.rlim_max);
  setrlimit(resource, &now);
}

// The kernel sends SIGKILL when the lifeline closes, so this works even if the worker is stopped or hangs.
void dieWithTheDaemon() {
  fcntl(kLifeline, F_SETOWN, getpid());
  fcntl(kLifeline, F_SETSIG, SIGKILL);
  fcntl(kLifeline, F_SETFL, O_ASYNC);
  if (pollfd closed{kLifeline, 0, 0}; poll(&closed, 1, 0) != 0) _exit(0);
}

// Lowers the priority. From Linux 6.12 on, the short time slice lets a worker delay a cache hit by one tick at most.
void giveWay() {
  struct {
    uint32_t size;
    uint32_t policy;
    uint64_t flags;
    int32_t niceness;
    uint32_t priority;
    uint64_t sliceNanoseconds;
    uint64_t deadline;
    uint64_t period;
  } wish{sizeof wish, SCHED_BATCH, 0, std::max(kNiceness, getpriority(PRIO_PROCESS, 0)), 0, 100'000};
  if (syscall(SYS_sched_setattr, 0, &wish, 0) != 0) setpriority(PRIO_PROCESS, 0, wish.niceness);
}

bool liesIn(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(path, folder).in2 == folder.end();
}

// Landlock has no deny rules. So if a folder contains a hidden path, this allows the folder's other entries one by one.
void allow(const Descriptor& rules, const fs::path& asked, const std::vector<fs::path>& hidden, uint64_t access) {
  std::error_code error;
  const fs::path path = fs::canonical(asked, error);
  if (error || std::ranges::any_of(hidden, [&](const fs::path& each) { return liesIn(path, each); })) return;
  if (std::ranges::any_of(hidden, [&](const fs::path& each) { return liesIn(each, path); })) {
    for (const auto& entry : fs::directory_iterator(path, error)) {
      if (!entry.is_symlink(error)) allow(rules, entry.path(), hidden, access);
    }
    return;
  }
  const Descriptor place(open(path.c_str(), O_PATH | O_CLOEXEC));
  const uint64_t listing = fs::is_directory(path, error) ? landlock::kListFolder : 0;
  landlock::allowBeneath(rules.get(), place.get(), access | listing);
}

// Returns an errno or 0, as the two seccomp functions below do.
int hideFiles(wire::Setup::Reader setup) {
  const landlock::Rights offered = landlock::offered();
  const Descriptor rules(landlock::createRuleset(offered));
  if (!rules) return errno;
  std::vector<fs::path> readable{"/usr",  "/lib", "/lib64",    "/opt",        "/etc",
                                 "/proc", "/sys", "/dev/null", "/dev/urandom"};
  if (setup.hasPlugin()) readable.push_back(fs::path(setup.getPlugin().cStr()).parent_path());
  std::istringstream libraries(environment("LD_LIBRARY_PATH"));
  for (std::string folder; std::getline(libraries, folder, ':');) readable.emplace_back(folder);
  std::vector<fs::path> hidden;
  for (const auto path : setup.getHidden()) hidden.emplace_back(path.cStr());
  for (const fs::path& path : readable) allow(rules, path, hidden, landlock::kReadFile);
  if (setup.getDriverHome().size() > 0) {
    // A driver's libraries may lie anywhere.
    allow(rules, "/", hidden, landlock::kReadFile | landlock::kExecute);
    allow(rules, "/dev", hidden, offered.files & (landlock::kWriteFile | landlock::kControlDevice));
    // Some fail if they cannot name their threads.
    allow(rules, "/proc/self/task", hidden, offered.files & (landlock::kWriteFile | landlock::kTruncate));
    allow(rules, setup.getDriverHome().cStr(), hidden, offered.files);
  }
  return landlock::restrictSelf(rules.get()) == 0 ? 0 : errno;
}

// A seccomp filter, for all of the process's threads.
class Filter {
 public:
  explicit Filter(uint32_t otherwise) : rules_(seccomp_init(otherwise), seccomp_release) {}

  void add(uint32_t action, const std::string& call, const std::vector<scmp_arg_cmp>& conditions) {
    seccomp_rule_add_array(rules_.get(), action, seccomp_syscall_resolve_name(call.c_str()), conditions.size(),
                           conditions.data());
  }

  int load() {
    seccomp_attr_set(rules_.get(), SCMP_FLTATR_CTL_TSYNC, 1);
    seccomp_attr_set(rules_.get(), SCMP_FLTATR_API_SYSRAWRC, 1);
    return -seccomp_load(rules_.get());
  }

 private:
  std::unique_ptr<void, void (*)(void*)> rules_;
};

// Two things that a driver's calls could do, and that Landlock stops only from Linux 6.2 and 6.12 on: emptying a file
// that may only be read, and having the kernel signal another process about a descriptor.
int denyMisuseOfDriverCalls() {
  constexpr uint32_t kDeny = SCMP_ACT_ERRNO(EPERM);
  Filter filter(SCMP_ACT_ALLOW);
  for (const scmp_datum_t withoutWriting : {O_RDONLY, O_ACCMODE}) {
    filter.add(kDeny, "open", {{1, SCMP_CMP_MASKED_EQ, O_ACCMODE | O_TRUNC, withoutWriting | O_TRUNC}});
    filter.add(kDeny, "openat", {{2, SCMP_CMP_MASKED_EQ, O_ACCMODE | O_TRUNC, withoutWriting | O_TRUNC}});
  }
  // The kernel reads only the lower half of a command.
  for (const scmp_datum_t command : {F_SETOWN, F_SETOWN_EX})
    filter.add(kDeny, "fcntl", {{1, SCMP_CMP_MASKED_EQ, UINT32_MAX, command}});
  for (const scmp_datum_t command : {FIOSETOWN, SIOCSPGRP})
    filter.add(kDeny, "ioctl", {{1, SCMP_CMP_MASKED_EQ, UINT32_MAX, command}});
  return filter.load();
}

// CUDA does not start unless it can listen on a Unix socket of its own. These kinds carry nothing without connect or
// accept, which stay denied, so they lead to no other process.
void allowIdleSockets(Filter& filter) {
  constexpr scmp_datum_t kKindBits = 0xf;
  for (const scmp_datum_t kind : {SOCK_STREAM, SOCK_SEQPACKET}) {
    for (const char* call : {"socket", "socketpair"})
      filter.add(SCMP_ACT_ALLOW, call, {{0, SCMP_CMP_EQ, AF_UNIX}, {1, SCMP_CMP_MASKED_EQ, kKindBits, kind}});
  }
  filter.add(SCMP_ACT_ERRNO(ENOENT), "connect", {});  // As if the driver's optional services were not running.
}

int filterCalls(bool forDriver) {
  if (const int error = forDriver ? denyMisuseOfDriverCalls() : 0) return error;
  Filter filter(SCMP_ACT_ERRNO(EPERM));
  std::istringstream free(fmt::format("{} {}", kFreeCalls, forDriver ? kDriverCalls : ""));
  for (std::string name; free >> name;) filter.add(SCMP_ACT_ALLOW, name, {});
  if (forDriver) allowIdleSockets(filter);
  constexpr scmp_datum_t kWriting = O_ACCMODE | O_CREAT | O_TRUNC;
  filter.add(SCMP_ACT_ALLOW, "open", {{1, SCMP_CMP_MASKED_EQ, kWriting, O_RDONLY}});
  filter.add(SCMP_ACT_ALLOW, "openat", {{2, SCMP_CMP_MASKED_EQ, kWriting, O_RDONLY}});
  for (const scmp_datum_t command : {F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_ADD_SEALS, F_GET_SEALS}) {
    filter.add(SCMP_ACT_ALLOW, "fcntl", {{1, SCMP_CMP_EQ, command}});
  }
  filter.add(SCMP_ACT_ALLOW, "clone", {{0, SCMP_CMP_MASKED_EQ, CLONE_THREAD, CLONE_THREAD}});
  // seccomp cannot read clone3's flags. After ENOSYS, the C library falls back to clone.
  filter.add(SCMP_ACT_ERRNO(ENOSYS), "clone3", {});
  filter.add(SCMP_ACT_ALLOW, "tgkill", {{0, SCMP_CMP_EQ, static_cast<scmp_datum_t>(getpid())}});
  filter.add(SCMP_ACT_ALLOW, "prlimit64", {{2, SCMP_CMP_EQ, 0}});
  return filter.load();
}

}  // namespace

void restrain(wire::Setup::Reader setup) {
  dieWithTheDaemon();
  prctl(PR_SET_NAME, "sol-worker");
  std::ofstream("/proc/self/oom_score_adj") << 800;
  limit(RLIMIT_DATA, setup.getMemoryBytes());
  limit(RLIMIT_FSIZE, setup.getMemoryBytes());
  limit(RLIMIT_NOFILE, 256);
  limit(RLIMIT_CORE, 0);
  if (setup.getRole() != wire::Setup::Role::TIMER) giveWay();
  if (setup.getShared()) prctl(PR_SET_DUMPABLE, 0);
}

std::string confine(wire::Setup::Reader setup) {
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  std::vector<std::string> gaps;
  const auto note = [&](int error, const char* means, const char* consequence) {
    if (error == 0) return;
    gaps.push_back(
        fmt::format("the kernel refuses {} ({}), so {}", means, std::generic_category().message(error), consequence));
  };
  note(hideFiles(setup), "Landlock",
       "workers can read the store and the keys, and those that run a driver can write to them");
  note(filterCalls(setup.getDriverHome().size() > 0), "seccomp", "workers can make any system call");
  return fmt::format("{}", fmt::join(gaps, "; "));
}

}  // namespace sol::worker
