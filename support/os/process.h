#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <vector>

namespace sol {

struct Inherited {
  int ours;
  int theirs;
};

// How isolated a child is from this process.
enum class Distance : uint8_t {
  None,     // It shares this process's folder, environment and terminal, and is looked up on the PATH.
  Group,    // It starts in the root folder, with only its `variables`, in a process group of its own.
  Session,  // The same, in a session of its own.
};

struct Command {
  std::vector<std::string> words;
  std::vector<std::string> variables;
  std::vector<Inherited> inherited;
  int program = -1;  // A descriptor, as numbered in the child, of the file to run in place of words[0].
  Distance distance = Distance::Session;
  std::string shown;  // How an error names it, in place of the first word.
};

// Starts a program with default signal handling. Apart from those in `inherited`, its standard streams are /dev/null
// and its other descriptors are closed.
pid_t spawn(const Command& command);

// Waits for a child to end, and returns its wait status.
int reap(pid_t child);

// A path that opens this process's descriptor again.
std::string descriptorPath(int fd);

}  // namespace sol
