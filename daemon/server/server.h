#pragma once

#include "daemon/compile/retuning.h"
#include "daemon/server/connection.h"
#include "daemon/server/requests.h"
#include "daemon/server/sockets.h"

namespace sol::daemon {

// Accepts clients, enforces the per-user limits, and hands requests to other threads. Quick ones go to the thread pool,
// of which one user gets only a few threads, and slow ones get a thread each. So a cache hit waits neither for a
// compile nor for another user. All of its state belongs to the event loop's thread.
class Server {
 public:
  // With `idleSeconds` above 0, it exits after that long without a client.
  Server(CompileServices& services, const Sockets& sockets, int idleSeconds);

  [[noreturn]] void run();

 private:
  struct Client {
    Client(Caller caller, EventLoop& loop, Descriptor socket, EventLoop::Action ready)
        : caller(caller), connection(loop, std::move(socket), std::move(ready)) {}

    Caller caller;
    Connection connection;
    std::optional<int> revision;  // Set once the client has said hello.
    uint64_t bytes = 0;           // The size of its current message.
    std::stop_source left;
  };

  // One user's current resource use, at one of the two sockets.
  struct Account {
    uint64_t connections = 0;
    uint64_t bytes = 0;
    uint64_t jobs = 0;
    uint64_t lookups = 0;
    std::deque<EventLoop::Action> queuedLookups;
  };

  void accept(const Descriptor& listener, EventLoop::Watch& arrivals, bool admin);
  void serve(uint64_t id);
  void admit(Client& client, uint32_t bytes);
  void greet(Client& client, std::string_view bytes);
  void lookUp(uint64_t id, std::string bytes);
  void startLookups(Caller caller);
  void startJob(uint64_t id, const std::shared_ptr<const Request>& request);
  void finish(uint64_t id, Reply reply, bool fatal = false);
  Error refusal(uint64_t limit, std::string_view what, std::string_view setting);
  void tick();
  // Keeps serving hits, finishes the running jobs, and then exits. Clients whose jobs it has not started will retry.
  void drain(std::string_view why);
  // Exits at once. Nothing needs saving, because every result is stored before it is sent.
  [[noreturn]] void quit(std::string_view why) const;

  CompileServices& services_;
  const Limits& limits_;
  const Sockets& sockets_;
  const int idleSeconds_;
  Requests requests_;
  IdleTuning idleTuning_;
  EventLoop loop_;
  EventLoop::Watch arrivals_;
  std::optional<EventLoop::Watch> adminArrivals_;
  std::map<uint64_t, Client> clients_;
  std::map<Caller, Account> accounts_;
  uint64_t nextClient_ = 0;
  uint64_t jobs_ = 0;
  int ticks_ = 0;
  int quietSeconds_ = 0;
  bool tending_ = false;
  std::optional<Clock::time_point> draining_;
};

}  // namespace sol::daemon
