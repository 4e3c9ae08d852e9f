// A device of another machine, behind a runner: see kit/runner.h.
#pragma once

#include <sol/plugin.h>

#include <array>
#include <mutex>

#include "client/remote/launching.h"
#include "sdk/schemas/protocol.capnp.h"

namespace sol::client {

// It lasts as long as the process. Several threads may use it.
class Remote {
 public:
  struct Choice {
    std::string via;
    std::string device;  // A name. For a processor, an architecture may follow.
    uint32_t index = 0;
    uint32_t threads = 0;  // 0 for one on each of its cores.

    friend bool operator==(const Choice&, const Choice&) = default;
  };
  using Arguments = std::array<uint64_t, 4>;

  // The one that is connected already, if it is still alive.
  static Remote& reach(const Choice& choice, const Waiting& waiting);
  static Remote& numbered(uint32_t number);

  uint32_t number() const { return number_; }
  const std::string& target() const { return target_; }  // As "arm64:neon".
  const std::string& system() const { return launched_.system; }
  uint32_t index() const { return choice_.index; }
  uint32_t cores() const { return cores_; }
  uint32_t threads() const { return threads_; }
  void describe(wire::Remote::Builder out) const;
  bool isAlive();

  // It may wait here until the next question.
  void tell(uint64_t kind, Arguments arguments, std::string_view payload = {});
  // Returns the answer's value. Its payload must be as long as `room`.
  uint64_t ask(uint64_t kind, Arguments arguments, std::string_view payload = {}, std::span<char> room = {});

 private:
  Remote(const Choice& choice, const Waiting& waiting);

  void enqueue(uint64_t kind, Arguments arguments, std::string_view payload, bool flushes);
  // Of the next answer that is one, with its payload still to be read.
  std::pair<uint64_t, uint64_t> awaitAnswer();
  std::string readText(uint64_t bytes);
  void identifyProcessor(const std::string& lines);
  void identifyDevice(const std::string& survey);

  Choice choice_;
  Launched launched_;
  uint32_t number_ = 0;
  uint32_t cores_ = 1;
  uint32_t threads_ = 1;
  std::string target_;
  std::string model_;
  std::string extensions_;
  std::array<uint16_t, 2> imageExtents_{};
  std::mutex mutex_;
  std::string unsent_;
};

// Passes each call on to the runner. Its device indices are the remotes' numbers.
const SolRuntimePlugin& remoteRuntime();

// Returns a Measurement.
std::string runTrial(Remote& remote, wire::Trial::Reader trial);

}  // namespace sol::client
