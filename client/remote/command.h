// A user's command, whose standard streams lead to another machine.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "support/os/channel.h"

namespace sol::client {

// Any failure ends the command and throws the cause. Every later call throws the same.
class RemoteCommand {
 public:
  // `shown` is how messages name it.
  RemoteCommand(const std::vector<std::string>& words, std::string shown);
  RemoteCommand(const RemoteCommand&) = delete;
  RemoteCommand& operator=(const RemoteCommand&) = delete;
  ~RemoteCommand();

  void write(std::string_view bytes);
  void read(std::span<char> bytes);
  // Returns the rest of the first line with this prefix. It skips login banners, and leaves time to type a password.
  std::string awaitLine(std::string_view start, const Waiting& waiting);

  // False in a forked child too.
  bool isAlive() const;
  [[noreturn]] void abandon(const std::string& why);

 private:
  void await(short events, std::chrono::seconds limit, const Waiting& waiting);
  size_t readSome(std::span<char> bytes, std::chrono::seconds limit, const Waiting& waiting);
  // Returns its wait status, or nothing if it had to be killed.
  std::optional<int> end();

  std::string shown_;
  Descriptor socket_;
  Descriptor complaints_;
  pid_t owner_;
  pid_t pid_ = 0;
  std::string failure_;
};

// Splits a command as a shell would, without command substitution.
std::vector<std::string> wordsOf(const std::string& command);

struct Launched {
  std::unique_ptr<RemoteCommand> command;  // The runner has greeted.
  std::string system;
};

// Starts sol-runner at the other end of a user's command.
//
// A command that names sol-runner is run as it is, and a qemu command gets this installation's runner appended. Any
// other gets `sh` appended, through which the runner is copied into a temporary folder for as long as it runs.
Launched launchRunner(const std::string& via, const std::string& runtime, const Waiting& waiting);

}  // namespace sol::client
