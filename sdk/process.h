#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace sol {

struct Inherited {
  int ours;
  int theirs;
};

struct Command {
  std::vector<std::string> words;
  std::vector<std::string> variables;
  std::vector<Inherited> inherited;
  int program = -1;  // The child's descriptor of the file to run, in place of the first word's.
  bool ownSession = true;
};

// Starts a program with default signal handling, in the root folder and in a process group of its own. Its standard
// streams are /dev/null and its other descriptors closed, but for those inherited.
pid_t spawn(const Command& command);

// The few environment variables that the daemon and its workers get, as NAME=value. A plugin adds those that a file
// beside it lists, whose name ends in .variables.
std::vector<std::string> passedVariables();

// Waits for a child to end, and returns its wait status.
int reap(pid_t child);

// A path that opens this process's descriptor again.
std::string descriptorPath(int fd);

}  // namespace sol
