#include "daemon/server/server.h"

#include <malloc.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>

#include "support/host/installation.h"

namespace sol::daemon {
namespace {

constexpr uint64_t kLookupsPerUser = 2;
constexpr uint32_t kLargestHello = 4096;
constexpr int kHeartbeatSeconds = 5;

}  // namespace

Server::Server(CompileServices& services, const Sockets& sockets, int idleSeconds)
    : services_(services),
      limits_(services.config.limits),
      sockets_(sockets),
      idleSeconds_(idleSeconds),
      requests_(services),
      idleTuning_(services),
      arrivals_(loop_, sockets.clients.get(), [this] { accept(sockets_.clients, arrivals_, false); }) {
  if (!sockets.administrators) return;
  adminArrivals_.emplace(loop_, sockets.administrators.get(), [this] {
    if (adminArrivals_) accept(sockets_.administrators, *adminArrivals_, true);
  });
}

void Server::run() {
  loop_.onSignal(SIGINT, [this] { quit("it was interrupted"); });
  loop_.onSignal(SIGTERM, [this] {
    if (draining_) quit("a second signal asked for it");
    drain("a signal asked for it");
  });
  loop_.every(1000, [this] { tick(); });
  tick();
  spdlog::info("SOL {} listens on {}", version(), services_.config.socket);
  loop_.run();
  quit("the event loop ended");
}

void Server::quit(std::string_view why) const {
  spdlog::info("exiting: {}", why);
  sockets_.remove();
  _exit(0);
}

void Server::drain(std::string_view why) {
  if (!draining_) draining_ = Clock::now();
  try {
    services_.store.usageIndex().flush();
  } catch (const Error& error) {
    spdlog::warn("the times of use are not saved: {}", error.what());
  }
  if (jobs_ == 0) quit(why);
  spdlog::info("finishing {} requests before it exits: {}", jobs_, why);
}

void Server::tick() {
  arrivals_.await(UV_READABLE);
  if (adminArrivals_) adminArrivals_->await(UV_READABLE);
  quietSeconds_ = clients_.empty() ? quietSeconds_ + 1 : 0;
  if (idleSeconds_ > 0 && quietSeconds_ > idleSeconds_) quit("it has been idle");
  if (draining_ && secondsSince(*draining_) > services_.config.drainSeconds) quit("drain_time is over");

  idleTuning_.tick(jobs_ > 0 || draining_);

  const bool beat = ++ticks_ % kHeartbeatSeconds == 0;
  const std::string alive = replyWith([](auto out) { out.setAlive(); }).message;
  for (auto next = clients_.begin(); next != clients_.end();) {
    auto& [id, client] = *next++;
    if (client.connection.stalled(limits_.stallSeconds)) client.connection.end();
    if (beat && client.connection.busy()) client.connection.inform(alive);
    serve(id);
  }

  if (std::exchange(tending_, true)) return;
  loop_.offload([this, trim = quietSeconds_ == 2] {
    if (!services_.store.database().exists() || !sockets_.exist()) quit("its store or its socket was deleted");
    try {
      services_.workers.dismissIdle();
      if (services_.store.tend()) spdlog::warn("the store was damaged, and goes on with what was whole");
    } catch (...) {
      spdlog::warn("the store's upkeep failed: {}", currentError().what());
    }
    if (trim) malloc_trim(0);
    loop_.post([this] { tending_ = false; });
  });
}

Error Server::refusal(uint64_t limit, std::string_view what, std::string_view setting) {
  services_.activity.update([](Activity::Totals& totals) { ++totals.refused; });
  return {SOL_UNAVAILABLE, fmt::format("this user is at the limit of {} {} (limits.{})", limit, what, setting)};
}

void Server::accept(const Descriptor& listener, EventLoop::Watch& arrivals, bool admin) {
  Descriptor socket(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket) {
    if (errno == EMFILE || errno == ENFILE) arrivals.await(0);  // Until the next tick.
    return;
  }
  try {
    const uid_t uid = peerOf(socket).uid;
    const bool shared = services_.config.shared;
    if (!shared && uid != geteuid() && uid != 0) fail(SOL_INVALID, "user {} does not own this daemon", uid);
    const Caller caller{shared ? uid : cache::kOwner, admin || !shared};
    Account& account = accounts_[caller];
    if (!admin && account.connections >= limits_.connections) {
      throw refusal(limits_.connections, "connections", "connections_per_user");
    }
    const uint64_t id = nextClient_++;
    clients_.try_emplace(id, caller, loop_, std::move(socket), [this, id] { serve(id); });
    ++account.connections;
    quietSeconds_ = 0;
    serve(id);
  } catch (...) {
    sendSome(socket.get(), frame(failureReply(currentError()).message), -1);
  }
}

void Server::admit(Client& client, uint32_t bytes) {
  if (bytes > limits_.messageBytes) {
    fail(SOL_INVALID, "a message of {} is past the limit of {} (limits.message_size)", bytesText(bytes),
         bytesText(limits_.messageBytes));
  }
  if (!client.revision && bytes > kLargestHello) fail(SOL_INVALID, "malformed message: a client says hello first");
  Account& account = accounts_.at(client.caller);
  if (bytes > kLargestHello && account.bytes + bytes > limits_.requestBytes) {
    throw refusal(limits_.requestBytes, "bytes in requests", "request_memory_per_user");
  }
  account.bytes += client.bytes = bytes;
}

void Server::serve(uint64_t id) {
  Client& client = clients_.at(id);
  Account& account = accounts_.at(client.caller);
  if (client.connection.betweenMessages()) account.bytes -= std::exchange(client.bytes, 0);
  try {
    auto message = client.connection.exchange([&](uint32_t bytes) { admit(client, bytes); });
    if (message && !client.revision) {
      greet(client, *message);
      return serve(id);
    }
    if (message) lookUp(id, std::move(*message));
  } catch (...) {
    client.connection.answer(requests_.failure(currentError()));
    client.connection.end();
  }
  if (client.connection.ended()) client.left.request_stop();
  if (!client.connection.finished()) return;
  account.bytes -= client.bytes;
  if (--account.connections == 0) accounts_.erase(client.caller);
  clients_.erase(id);
}

void Server::greet(Client& client, std::string_view bytes) {
  const Decoded<wire::ClientMessage> message(bytes);
  if (!message->isHello()) fail(SOL_INVALID, "malformed message: a client says hello first");
  if (message->getHello() != wire::PROTOCOL_VERSION) {
    fail(SOL_UNAVAILABLE, "the client speaks protocol {}, and the daemon {}", message->getHello(),
         wire::PROTOCOL_VERSION);
  }
  client.revision = message->getRevision();
  client.connection.answer(requests_.greeting(client.caller));
}

void Server::lookUp(uint64_t id, std::string bytes) {
  const Client& client = clients_.at(id);
  const Caller caller = client.caller;
  const RequestContext context{caller.user, client.left.get_token(), limits_.compileSeconds};
  accounts_.at(caller).queuedLookups.emplace_back(
      [this, id, caller, context, bytes = std::move(bytes), connections = clients_.size(), revision = client.revision] {
        // The client starts a new daemon, with a new store, and asks again.
        if (!services_.store.database().exists()) quit("its store was deleted");
        std::shared_ptr<const Request> request;
        auto reply = std::make_shared<std::optional<Reply>>();
        try {
          request = std::make_shared<const Request>(bytes, caller, context);
          if (request->message->isCompile() && revision < wire::OLDEST_CLIENT)
            fail(SOL_UNAVAILABLE, "the daemon is SOL {}, whose plans this client is too old to run", version());
          *reply = requests_.answerAtOnce(*request, connections);
        } catch (...) {
          *reply = requests_.failure(currentError());
        }
        loop_.post([this, id, caller, request, reply] {
          --accounts_.at(caller).lookups;
          startLookups(caller);
          // Even a hit means that a model is about to run, so idle tuning stops. Reports do not count.
          if (request && !request->message->isReport()) idleTuning_.yield();
          if (*reply) return finish(id, std::move(**reply), !request);
          startJob(id, request);
        });
      });
  startLookups(caller);
}

void Server::startLookups(Caller caller) {
  Account& account = accounts_.at(caller);
  for (; account.lookups < kLookupsPerUser && !account.queuedLookups.empty(); ++account.lookups) {
    loop_.offload(std::move(account.queuedLookups.front()));
    account.queuedLookups.pop_front();
  }
}

void Server::startJob(uint64_t id, const std::shared_ptr<const Request>& request) {
  if (request->message->isStop()) drain("an administrator asked for it");
  if (draining_) return;
  Account& account = accounts_.at(request->caller);
  const auto work = [this, id, request] {
    const Listener listener = [this, id](const std::string& news) {
      loop_.post([this, id, news, waits = Decoded<wire::DaemonMessage>(news)->isTrial()] {
        clients_.at(id).connection.inform(news, waits);
        serve(id);
      });
    };
    auto reply = std::make_shared<Reply>();
    try {
      *reply = requests_.answerInTime(*request, listener);
    } catch (...) {
      *reply = requests_.failure(currentError(), request.get());
    }
    loop_.post([this, id, reply, caller = request->caller] {
      --accounts_.at(caller).jobs;
      finish(id, std::move(*reply));
      if (--jobs_ == 0 && draining_) drain("its requests are finished");
    });
  };
  try {
    if (account.jobs >= limits_.requests) throw refusal(limits_.requests, "requests in hand", "requests_per_user");
    std::thread(work).detach();
    ++account.jobs;
    ++jobs_;
  } catch (...) {
    finish(id, failureReply(currentError()));
  }
}

void Server::finish(uint64_t id, Reply reply, bool fatal) {
  Connection& connection = clients_.at(id).connection;
  connection.answer(std::move(reply));
  if (fatal) connection.end();
  serve(id);
}

}  // namespace sol::daemon
