#include "plugins/devices/cpu/runtime/team.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <fstream>
#include <mutex>
#include <sstream>
#include <thread>

#include "sdk/cores.h"

namespace sol::cpu {
namespace {

using Member = std::function<void(int)>;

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

// Spins briefly first: the next kernel is usually microseconds away.
template <class T>
void awaitChange(const std::atomic<T>& value, T old) {
  const auto until = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
  spinUntil([&] { return value != old || std::chrono::steady_clock::now() > until; });
  value.wait(old);
}

// For processes without OpenMP. Its threads last as long as the process.
class Pool {
 public:
  void run(int threads, const Member& member) {
    const std::unique_lock lock(busy_, std::try_to_lock);
    if (!lock) {
      member(0);
      return;
    }
    for (; helpers_ < threads - 1; ++helpers_) std::thread(&Pool::help, this, helpers_ + 1, round_.load()).detach();
    member_ = &member;
    threads_ = threads;
    pending_ = helpers_;
    ++round_;
    round_.notify_all();
    member(0);
    while (const int left = pending_) awaitChange(pending_, left);
  }

 private:
  void help(int number, unsigned seen) {
    for (;; ++seen) {
      awaitChange(round_, seen);
      if (number < threads_) (*member_)(number);
      --pending_;
      pending_.notify_one();
    }
  }

  std::mutex busy_;
  int helpers_ = 0;
  int threads_ = 0;
  const Member* member_ = nullptr;
  std::atomic<unsigned> round_ = 0;
  std::atomic<int> pending_ = 0;
};

}  // namespace

void runTeam(int threads, const Member& member) {
  static const OpenMp openMp;
  if (threads <= 1 || forked()) {
    member(0);
  } else if (openMp.parallel != nullptr) {
    struct Team {
      const Member& member;
      std::atomic<int> finished;
    } team{member, 0};
    const auto enter = [](void* data) {
      Team& own = *static_cast<Team*>(data);
      own.member(openMp.threadNumber());
      // OpenMP's own barrier would spin through a whole time slice, if a latecomer needs this core.
      ++own.finished;
      spinUntil([&, size = openMp.teamSize()] { return own.finished == size; });
    };
    openMp.parallel(enter, &team, threads, 0);
  } else {
    static Pool& pool = *new Pool;  // Never destroyed, because its threads never stop.
    pool.run(threads, member);
  }
}

}  // namespace sol::cpu
