#include "plugins/devices/cpu/runtime/team.h"

#include <pthread.h>

#include <atomic>
#include <fstream>
#include <sstream>

#include "support/os/cores.h"

namespace sol::cpu {
namespace {

// Asks the kernel, because the fork may have come before this library was loaded.
bool forkedWithoutExec() {
  constexpr unsigned kForkNoExec = 0x40;  // PF_FORKNOEXEC, in the ninth field.
  std::ifstream file("/proc/self/stat");
  std::string line;
  std::getline(file, line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int i = 0; i < 6; ++i) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkNoExec) != 0;
}

bool forked() {
  static std::atomic<bool> flag = [] {
    pthread_atfork(nullptr, nullptr, [] { flag = true; });
    return forkedWithoutExec();
  }();
  return flag;
}

template <class Function>
Function* openMpFunction(const char* name) {
  return reinterpret_cast<Function*>(openMpSymbol(name));
}

struct OpenMp {
  using Parallel = void(void (*)(void*), void*, unsigned, unsigned);
  Parallel* parallel = openMpFunction<Parallel>("GOMP_parallel");
  int (*threadNumber)() = openMpFunction<int()>("omp_get_thread_num");
  int (*teamSize)() = openMpFunction<int()>("omp_get_num_threads");
};

}  // namespace

void runTeam(int threads, SolMember member, void* context) {
  static const OpenMp openMp;
  if (threads <= 1 || forked()) {
    member(context, 0);
  } else if (openMp.parallel != nullptr) {
    struct Team {
      SolMember member;
      void* context;
      std::atomic<int> finished;
    } team{member, context, 0};
    const auto enter = [](void* data) {
      Team& own = *static_cast<Team*>(data);
      own.member(own.context, openMp.threadNumber());
      // OpenMP's own barrier would spin through a whole time slice, if a latecomer needs this core.
      ++own.finished;
      for (int spins = 0, size = openMp.teamSize(); own.finished != size;) sol_spin(&spins);
    };
    openMp.parallel(enter, &team, threads, 0);
  } else {
    sol_pool_run(threads, member, context);
  }
}

}  // namespace sol::cpu
