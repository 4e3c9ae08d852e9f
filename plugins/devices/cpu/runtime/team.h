#pragma once

#include "runtime/host/thread_pool.h"

namespace sol::cpu {

// Runs `member` on a team of threads, as sol_pool_run in runtime/host/thread_pool.h does.
//
// The threads are the framework's if it has loaded an OpenMP runtime, because two pools that spin on the same cores
// halve each other's speed. In a forked child, where a pool has lost its threads, the caller works alone.
void runTeam(int threads, SolMember member, void* context);

template <class Member>
void runTeam(int threads, Member member) {
  runTeam(threads, [](void* own, int thread) { (*static_cast<Member*>(own))(thread); }, &member);
}

}  // namespace sol::cpu
