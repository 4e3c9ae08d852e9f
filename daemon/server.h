#pragma once

#include "daemon/connection.h"
#include "daemon/requests.h"
#include "daemon/retuning.h"
#include "daemon/sockets.h"

namespace sol::daemon {

// Accepts clients, holds each user to the limits, and hands requests to other threads: what is quick to the thread
// pool, of which one user gets only a few threads, and the rest to a thread each. So a hit waits neither for a compile
// nor for another user. All of its state belongs to the loop's thread.
class Server {
 public:
  // With `idleSeconds` above 0, it exits after that long without a client.
  Server(Services& services, const Sockets& sockets, int idleSeconds);

  [[noreturn]] void run();

 private:
  struct Client {
    Client(Caller caller, EventLoop& loop, Descriptor socket, EventLoop::Action ready)
        : caller(caller), connection(loop, std::move(socket), std::move(ready)) {}

    Caller caller;
    Connection connection;
    std::optional<int> revision;  // Once it has said hello.
    uint64_t bytes = 0;           // Of the message in hand.
    std::stop_source left;
  };

  // What one user has in hand, at one of the two sockets.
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
  // Goes on with hits and with the jobs in hand, and then exits. Clients whose requests it has not started ask again.
  void drain(std::string_view why);
  // Nothing is left to save: the store has had every answer before its client did.
  [[noreturn]] void quit(std::string_view why) const;

  Services& services_;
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
