#include "runtime/host/thread_pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime/host/clock.h"

typedef struct Signal {
  atomic_uint value;
  atomic_int sleepers;
} Signal;

static struct {
  atomic_int user;  // The pid while the pool is in use, else 0. A forked child thus sees it as free.
  int owner;        // The pid of the process that has the helper threads.
  int helpers;
  atomic_int numbered;
  unsigned first_round;  // The round at which new helpers start.
  int threads;
  SolMember member;
  void* context;
  Signal round;
  Signal pending;
} pool;

// Spins for a millisecond first: the next kernel is usually microseconds away.
static void await_change(Signal* signal, unsigned old) {
  const int64_t until = sol_nanoseconds(CLOCK_MONOTONIC) + 1000000;
  for (int spins = 0; signal->value == old && sol_nanoseconds(CLOCK_MONOTONIC) < until;) sol_spin(&spins);
  while (signal->value == old) {
    ++signal->sleepers;
    syscall(SYS_futex, &signal->value, FUTEX_WAIT_PRIVATE, old, NULL);
    --signal->sleepers;
  }
}

static void change(Signal* signal, int step) {
  signal->value += step;
  if (signal->sleepers > 0) syscall(SYS_futex, &signal->value, FUTEX_WAKE_PRIVATE, INT_MAX);
}

static void* help(void* unused) {
  const int number = ++pool.numbered;
  for (unsigned seen = pool.first_round;; ++seen) {
    await_change(&pool.round, seen);
    if (number < pool.threads) pool.member(pool.context, number);
    change(&pool.pending, -1);
  }
  return unused;
}

// Starts helper threads with all signals blocked. If one cannot be created, the others do its work.
static void hire(int helpers) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pool.first_round = pool.round.value;
  for (pthread_t thread; pool.helpers < helpers && pthread_create(&thread, NULL, help, NULL) == 0; ++pool.helpers)
    pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void sol_pool_run(int threads, SolMember member, void* context) {
  const int self = threads > 1 ? getpid() : 0;
  if (threads <= 1 || atomic_exchange(&pool.user, self) == self) {
    member(context, 0);
    return;
  }
  if (pool.owner != self) {
    pool.owner = self;
    pool.helpers = pool.numbered = pool.round.sleepers = pool.pending.sleepers = 0;
  }
  if (pool.helpers < threads - 1) hire(threads - 1);
  pool.member = member;
  pool.context = context;
  pool.threads = threads;
  pool.pending.value = pool.helpers;
  change(&pool.round, 1);
  member(context, 0);
  for (unsigned left = pool.pending.value; left > 0; left = pool.pending.value) await_change(&pool.pending, left);
  pool.user = 0;
}
