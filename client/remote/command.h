// A user's command, whose standard streams lead to another machine.
#pragma once

#include <span>
#include <vector>

#include "sdk/channel.h"

namespace sol::client {

// Each failure ends the command, and says what became of it. So does every later call.
class RemoteCommand {
 public:
  // `shown` is how messages name it.
  RemoteCommand(const std::vector<std::string>& words, std::string shown);
  RemoteCommand(const RemoteCommand&) = delete;
  RemoteCommand& operator=(const RemoteCommand&) = delete;
  ~RemoteCommand();

  void write(std::string_view bytes);
  void read(std::span<char> bytes);
  // The rest of the first line that starts so. It passes over what a login prints, and waits long enough for a
  // password.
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

// As a shell would split it. It runs no other command to do so.
std::vector<std::string> wordsOf(const std::string& command);

}  // namespace sol::client
