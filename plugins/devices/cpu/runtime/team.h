#pragma once

#include <sched.h>

#include <functional>

namespace sol::cpu {

// Calls `member` on up to `threads` threads at once, each with its own number from 0, and waits for all. Fewer may take
// part, down to the caller alone, so members must share out the work among themselves.
//
// The threads are the framework's if it has loaded an OpenMP runtime, because two pools that spin on the same cores
// halve each other's speed. In a forked child, where a pool has lost its threads, the caller works alone.
void runTeam(int threads, const std::function<void(int)>& member);

// After some microseconds it offers its core to other threads, one of which may be what it waits for.
template <class Condition>
void spinUntil(const Condition& holds) {
  constexpr int kPatience = 500;
  for (int spins = 0; !holds();) {
    if (spins == kPatience) {
      sched_yield();
      continue;
    }
    ++spins;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

}  // namespace sol::cpu
