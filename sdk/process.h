#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace sol {

struct Inherited {
  int ours;
  int theirs;
};

// Starts a program with default signal handling, in the root folder. Its standard streams are /dev/null and its other
// descriptors closed, but for `inherited`, whose numbers in the child must be at most 3.
pid_t spawn(const std::vector<std::string>& command, const std::vector<std::string>& variables,
            const std::vector<Inherited>& inherited);

// The few environment variables that the daemon and its workers get, as NAME=value.
std::vector<std::string> passedVariables();

// Waits for a child to end, and says how it did.
std::string reap(pid_t child);

}  // namespace sol
