// Landlock's system calls, which the kernel headers of the oldest Linux that SOL is built for do not have yet.
// The numbers are the same on every architecture. Each function returns -1 and sets errno if it fails.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

namespace sol::worker::landlock {

// Rights to files.
inline constexpr uint64_t kExecute = 1U << 0U;
inline constexpr uint64_t kWriteFile = 1U << 1U;
inline constexpr uint64_t kReadFile = 1U << 2U;
inline constexpr uint64_t kListFolder = 1U << 3U;
// Those, and the rights to make and remove each kind of file.
inline constexpr uint64_t kAllOfVersion1 = (1U << 13U) - 1;
// From version 2, in Linux 5.19, on. Before, no file can move to another folder.
inline constexpr uint64_t kMoveFile = 1U << 13U;

inline constexpr long kCreateRuleset = 444;
inline constexpr long kAddRule = 445;
inline constexpr long kRestrictSelf = 446;

inline long version() {
  constexpr uint32_t kAskForVersion = 1;
  return syscall(kCreateRuleset, nullptr, 0, kAskForVersion);
}

// A descriptor of rules that deny these rights wherever they are not allowed.
inline int createRuleset(uint64_t handled) {
  return static_cast<int>(syscall(kCreateRuleset, &handled, sizeof handled, 0));
}

inline long allowBeneath(int ruleset, int place, uint64_t rights) {
  constexpr int kPathBeneath = 1;
  const struct __attribute__((packed)) {
    uint64_t rights;
    int32_t place;
  } rule{rights, place};
  return syscall(kAddRule, ruleset, kPathBeneath, &rule, 0);
}

inline long restrictSelf(int ruleset) { return syscall(kRestrictSelf, ruleset, 0); }

}  // namespace sol::worker::landlock
