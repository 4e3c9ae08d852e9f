#include "daemon/server.h"

#include <spdlog/spdlog.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "daemon/explanations.h"
#include "sdk/channel.h"

namespace sol::daemon {
namespace {

bool isSocket(const std::string& path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0 && S_ISSOCK(status.st_mode);
}

Descriptor listenOn(const std::string& path) {
  const sockaddr_un address = socketAddress(path);
  Descriptor listener(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (isSocket(path)) unlink(path.c_str());
  if (!listener || bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    failSystem("cannot listen on " + path);
  }
  return listener;
}

template <class Fill>
Reply replyWith(Fill&& fill) {
  return {encode<wire::DaemonMessage>(fill)};
}

Reply failure(const Error& error) {
  spdlog::warn("a request failed: {}", error.what());
  return replyWith([&](auto out) {
    out.initFailure().setStatus(error.status());
    out.getFailure().setMessage(error.what());
  });
}

}  // namespace

Server::Server(Services& services, ServerOptions options)
    : services_(services),
      options_(std::move(options)),
      listener_(listenOn(options_.socket)),
      arrivals_(loop_, listener_.get(), [this] { accept(); }) {}

void Server::run() {
  arrivals_.await(true, false);
  loop_.every(1000, [this] { tick(); });
  for (const int signal : {SIGINT, SIGTERM}) loop_.onSignal(signal, [this] { quit("a signal asked for it"); });
  loop_.run();
  quit("the event loop ended");
}

void Server::quit(std::string_view why) const {
  spdlog::info("exiting: {}", why);
  unlink(options_.socket.c_str());
  _exit(0);
}

void Server::tick() {
  arrivals_.await(true, false);
  quietSeconds_ = connections_.empty() && jobs_ == 0 ? quietSeconds_ + 1 : 0;
  if (options_.idleSeconds > 0 && quietSeconds_ > options_.idleSeconds) quit("it has been idle");
  loop_.offload([this] {
    if (!services_.store.exists() || !isSocket(options_.socket)) quit("its store or its socket was deleted");
    services_.parsers.dismissIdle();
    services_.compilers.dismissIdle();
  });
}

void Server::accept() {
  Descriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket) {
    if (errno == EMFILE || errno == ENFILE) arrivals_.await(false, false);  // Until the next tick.
    return;
  }
  try {
    if (const uid_t uid = peerOf(socket).uid; uid != geteuid() && uid != 0)
      fail(SOL_INVALID, "user {} does not own this daemon", uid);
    const uint64_t client = nextClient_++;
    connections_.try_emplace(client, loop_, std::move(socket), [this, client] { serve(client); });
    quietSeconds_ = 0;
  } catch (...) {
    spdlog::warn("refused a connection: {}", currentError().what());
  }
}

void Server::serve(uint64_t client) {
  Connection& connection = connections_.at(client);
  try {
    if (connection.exchange()) {
      if (const auto bytes = connection.takeMessage()) {
        dispatch(client, connection, std::make_shared<const Decoded<wire::ClientMessage>>(*bytes));
      }
      return;
    }
  } catch (...) {
    connection.queue(failure(currentError()), true);
  }
  connections_.erase(client);
}

void Server::dispatch(uint64_t client, Connection& connection, const Message& message) {
  const wire::ClientMessage::Reader request = **message;
  request.totalSize();  // Follows every pointer, so that a malformed message fails here.
  if (request.isHello() == connection.greeted)
    fail(SOL_INVALID, "malformed message: a client says hello first, and once");
  if (request.which() > wire::ClientMessage::SOURCE) fail(SOL_INVALID, "malformed message: unknown request");
  if (request.isStop()) quit("a client asked for it");
  if (request.isHello()) {
    if (request.getHello() != wire::PROTOCOL_VERSION) {
      fail(SOL_UNAVAILABLE, "the client speaks protocol {}, and the daemon {}", request.getHello(),
           wire::PROTOCOL_VERSION);
    }
    connection.greeted = true;
    connection.queue(replyWith([](auto out) { out.setHello(wire::PROTOCOL_VERSION); }), true);
    return;
  }
  loop_.offload([this, client, message, status = Status{options_.socket, options_.store, connections_.size(), jobs_}] {
    try {
      if (auto reply = answer(client, message, status)) send(client, std::move(*reply), true);
    } catch (...) {
      send(client, failure(currentError()), true);
    }
  });
}

std::optional<Reply> Server::answer(uint64_t client, const Message& message, const Status& status) {
  // The client starts a new daemon, with a new store, and asks again.
  if (!services_.store.exists()) quit("its store was deleted");
  const wire::ClientMessage::Reader request = **message;
  if (request.isReport())
    return replyWith([&](auto out) { out.setReport(report(request.getReport(), services_, status)); });
  if (request.isExplain() || request.isSource()) {
    const std::string text = request.isExplain() ? explainNetwork(services_.store, viewOf(request.getExplain()))
                                                 : kernelSource(services_.store, viewOf(request.getSource()));
    return replyWith([&](auto out) { out.setReport(text); });
  }
  if (request.isClearCache()) {
    clearCache(request.getClearCache());
    return replyWith([](auto out) { out.setDone(); });
  }
  if (auto reply = answerFromStore(services_, request.getCompile())) return reply;
  std::thread([this, client, message] {
    ++jobs_;
    const Listener listener = [this, client](const std::string& progress) { send(client, {progress}, false); };
    try {
      send(client, answerByCompiling(services_, (*message)->getCompile(), listener), true);
    } catch (...) {
      send(client, failure(currentError()), true);
    }
    --jobs_;
  }).detach();
  return std::nullopt;
}

void Server::clearCache(const std::string& job) {
  const std::scoped_lock lock(clearing_);
  if (job.empty() || clearedFor_.insert(job).second) services_.store.clear();
}

void Server::send(uint64_t client, Reply reply, bool last) {
  loop_.post([this, client, last, shared = std::make_shared<Reply>(std::move(reply))] {
    const auto found = connections_.find(client);
    if (found == connections_.end()) return;
    try {
      found->second.queue(std::move(*shared), last);
    } catch (...) {
      found->second.queue(failure(currentError()), true);
    }
  });
}

}  // namespace sol::daemon
