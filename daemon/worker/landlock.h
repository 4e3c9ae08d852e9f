// Landlock's system calls, which the kernel headers of the oldest Linux that SOL is built for do not have yet.
// The numbers are the same on every architecture. Each call returns -1 and sets errno if it fails.
#pragma once

#include <unistd.h>

#include <cstdint>

#include "support/os/descriptor.h"

namespace sol::worker::landlock {

// Rights to files.
inline constexpr uint64_t kExecute = 1U << 0U;
inline constexpr uint64_t kWriteFile = 1U << 1U;
inline constexpr uint64_t kReadFile = 1U << 2U;
inline constexpr uint64_t kListFolder = 1U << 3U;
inline constexpr uint64_t kTruncate = 1U << 14U;
inline constexpr uint64_t kControlDevice = 1U << 15U;

// What a ruleset denies, wherever no rule allows it. It is the kernel's landlock_ruleset_attr.
struct Rights {
  uint64_t files = 0;
  uint64_t network = 0;
  uint64_t scopes = 0;
};

// The rights that SOL restricts. Files: those above, plus making, removing and moving files, and connecting to socket
// files. Network: TCP and UDP. Scopes: abstract sockets and signals. Drivers may need any newer rights.
inline constexpr Rights kKnown{(1U << 17U) - 1, (1U << 4U) - 1, (1U << 2U) - 1};

inline constexpr long kCreateRuleset = 444;
inline constexpr long kAddRule = 445;
inline constexpr long kRestrictSelf = 446;

// Returns a descriptor.
inline int createRuleset(const Rights& denied) {
  return static_cast<int>(syscall(kCreateRuleset, &denied, sizeof denied, 0));
}

// The known rights that this kernel supports. It rejects a ruleset with any other.
inline Rights offered() {
  Rights all;
  for (uint64_t Rights::* const kind : {&Rights::files, &Rights::network, &Rights::scopes}) {
    for (uint64_t right = 1; right <= kKnown.*kind; right <<= 1U) {
      Rights one;
      one.*kind = right;
      if (Descriptor(createRuleset(one))) all.*kind |= right;
    }
  }
  return all;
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
