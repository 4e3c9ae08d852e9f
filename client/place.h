// Where plans are compiled for, and run.
#pragma once

#include "client/daemon.h"
#include "client/offload.h"
#include "sdk/channel.h"

namespace sol::client {

struct Place {
  // `device` is a name, or a target that need not be here. `via` is a command that leads to another machine's. With
  // `threads` at 0, a processor gets one for each core.
  static Place find(const std::string& device, unsigned index, unsigned threads, const std::string& via,
                    const Waiting& waiting = {});

  void writeTo(CompileRequest& request) const;
  std::shared_ptr<Offload> load(const Compiled& compiled, std::vector<uint32_t> frozen) const;

  std::string device = "cpu";  // These four are as in a CompileRequest.
  unsigned threads = 1;
  std::string card;
  std::optional<uint32_t> remote;
  unsigned index = 0;
};

}  // namespace sol::client
