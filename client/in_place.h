// Runs a plan on tensors that a framework has on the device, in the framework's stream and with its memory.
#pragma once

#include "client/executable.h"

namespace sol::client {

// Several threads may use it. Each holds the device only while it hands over its launches.
class InPlace : public Executable {
 public:
  InPlace(std::string_view bytes, uint32_t device) : Executable(bytes, device) { lent_ = true; }

  using Executable::bytesToLend;

  // As Executable's, with a name for the value of each input. It waits for the stream.
  Prepared prepareIn(void* stream, const Sizes& sizes, std::span<void* const> inputs, std::vector<std::string> names,
                     Shelf& shelf) const;
  // As runStage(). Work that the stream gets later may use the arena again.
  bool runIn(void* stream, size_t stage, const Sizes& sizes, std::span<void* const> addresses, void* arena,
             std::vector<Timing>* timings = nullptr, const Prepared* prepared = nullptr) const;
};

}  // namespace sol::client
