#include "client/connection/session.h"

#include "sdk/refusals.h"

namespace sol::client {
namespace {

// Longer than a daemon takes to drain and restart.
constexpr std::chrono::seconds kLongestSilence(90);

}  // namespace

Session::Session(Descriptor socket, std::string path, Waiting waiting)
    : channel_(std::move(socket)), path_(std::move(path)), waiting_(std::move(waiting)) {
  try {
    hello_ = ask([](auto out) {
      out.setHello(wire::PROTOCOL_VERSION);
      out.setRevision(wire::REVISION);
    });
  } catch (const Error& error) {
    if (std::string_view(error.what()).starts_with("the client speaks protocol"))
      throw Mismatch(error.status(), error.what());
    throw;
  }
  if (!(*hello_)->isHello()) fail(SOL_UNAVAILABLE, "the program at {} is not SOL's daemon", path_);
}

// The timeout counts polls instead of reading a clock, so that time while this process is suspended does not count.
Waiting Session::patience() const {
  return [this, left = kLongestSilence / kWaitingPeriod]() mutable {
    if (waiting_) waiting_();
    if (--left < 0) fail(SOL_UNAVAILABLE, "the daemon at {} does not answer", path_);
  };
}

void Session::send(const Question& question) {
  if (channel_.send(encode<wire::ClientMessage>(question), patience())) return;
  receive();  // The daemon may have said why it stopped reading.
  throw Lost{};
}

Answer Session::receive() {
  for (;;) {
    const std::optional<std::string> bytes = channel_.receive(patience());
    if (!bytes) throw Lost{};
    Answer answer(*bytes);
    if (answer->isFailure()) {
      const auto failure = answer->getFailure();
      throw Error(static_cast<SolStatus>(failure.getStatus()), failure.getMessage(),
                  readRefusals(failure.getRefusals()));
    }
    if (answer->isTrial() && onTrial) onTrial(answer->getTrial());
    if (!answer->isAlive() && !answer->isTrial()) return answer;
  }
}

Answer Session::ask(const Question& question) {
  send(question);
  for (;;) {
    if (Answer answer = receive(); !answer->isProgress()) return answer;
  }
}

}  // namespace sol::client
