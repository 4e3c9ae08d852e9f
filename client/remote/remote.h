// A device of another machine, behind a runner: see runtime/runner/runner.h.
#pragma once

#include <sol/plugin.h>

#include <array>
#include <mutex>

#include "client/remote/command.h"
#include "sdk/schemas/protocol.capnp.h"

namespace sol::client {

// It lasts as long as the process. Several threads may use it.
class Remote {
 public:
  struct Choice {
    std::string via;
    std::string device;  // A name. For a processor, an architecture may follow.
    uint32_t index = 0;
    uint32_t threads = 0;  // 0 for one thread per core.

    friend bool operator==(const Choice&, const Choice&) = default;
  };
  using Arguments = std::array<uint64_t, 4>;

  // Connects, or reuses a live connection with the same choice.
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

  // Sends an order that gets no answer. It may be buffered until the next ask().
  void tell(uint64_t kind, Arguments arguments, std::string_view payload = {});
  // Returns the answer's value. Its payload must be as long as `room`.
  uint64_t ask(uint64_t kind, Arguments arguments, std::string_view payload = {}, std::span<char> room = {});

 private:
  Remote(const Choice& choice, const Waiting& waiting);

  void enqueue(uint64_t kind, Arguments arguments, std::string_view payload, bool flushes);
  // Skips heartbeats, and returns the next answer's value and payload length. The payload is still to be read.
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
  std::array<uint16_t, 2> textureExtents_{};
  std::mutex mutex_;
  std::string unsent_;
};

// Passes each call on to the runner. Its device indices are the remotes' numbers.
const SolRuntimePlugin& remoteRuntime();

// Returns a Measurement.
std::string runTrial(Remote& remote, wire::Trial::Reader trial);

}  // namespace sol::client
