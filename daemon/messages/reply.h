#pragma once

#include "sdk/refusals.h"
#include "sdk/schemas/protocol.capnp.h"
#include "sdk/wire.h"
#include "support/os/descriptor.h"
#include "support/text/text.h"

namespace sol::daemon {

// A DaemonMessage, and the file that goes with it.
struct Reply {
  std::string message;
  Descriptor attachment;
};

template <class Fill>
Reply replyWith(Fill&& fill) {
  return {encode<wire::DaemonMessage>(fill)};
}

inline Reply failureReply(const Error& error) {
  return replyWith([&](auto out) {
    out.initFailure().setStatus(error.status());
    out.getFailure().setMessage(clipped(error.what(), 4096));
    writeRefusals(out.getFailure(), error.refusals());
  });
}

}  // namespace sol::daemon
