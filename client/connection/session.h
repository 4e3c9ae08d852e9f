#pragma once

#include "sdk/schemas/protocol.capnp.h"
#include "sdk/wire.h"
#include "support/os/channel.h"

namespace sol::client {

using Answer = Decoded<wire::DaemonMessage>;
using Question = std::function<void(wire::ClientMessage::Builder)>;

// Thrown when the daemon hangs up.
struct Lost {};

// Thrown when the daemon speaks another protocol.
class Mismatch : public Error {
 public:
  using Error::Error;
};

// One connection to a daemon, after the exchange of hellos.
class Session {
 public:
  Session(Descriptor socket, std::string path, Waiting waiting);

  void send(const Question& question);
  // Throws the daemon's failures, and fails if it falls silent.
  Answer receive();
  Answer ask(const Question& question);

  // Empty for a daemon before revision 1.
  wire::Greeting::Reader greeting() const { return hello_ ? (*hello_)->getGreeting() : wire::Greeting::Reader(); }
  Channel& channel() { return channel_; }
  const std::string& path() const { return path_; }

  std::function<void(wire::Trial::Reader)> onTrial;

 private:
  Waiting patience() const;

  Channel channel_;
  std::string path_;
  Waiting waiting_;
  std::optional<Answer> hello_;
};

}  // namespace sol::client
