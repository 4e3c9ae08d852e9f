#pragma once

#include <atomic>
#include <set>

#include "daemon/connection.h"
#include "daemon/reports.h"
#include "sdk/wire.h"

namespace sol::daemon {

struct ServerOptions {
  std::string socket;
  std::string store;
  int idleSeconds = 0;  // 0 for no limit.
};

// Accepts clients and hands their requests to other threads: what only reads the store to the thread pool, and each
// compile to a thread of its own, so that a hit never waits behind one.
class Server {
 public:
  // Listens from here on. The caller holds the socket's lock.
  Server(Services& services, ServerOptions options);

  [[noreturn]] void run();

 private:
  using Message = std::shared_ptr<const Decoded<wire::ClientMessage>>;

  void accept();
  void serve(uint64_t client);
  void dispatch(uint64_t client, Connection& connection, const Message& message);
  // On the thread pool. Nothing if another thread will answer.
  std::optional<Reply> answer(uint64_t client, const Message& message, const Status& status);
  void clearCache(const std::string& job);
  // From any thread.
  void send(uint64_t client, Reply reply, bool last);
  void tick();
  // Nothing is left to save: the store has had every answer before its client did.
  [[noreturn]] void quit(std::string_view why) const;

  Services& services_;
  ServerOptions options_;
  EventLoop loop_;
  Descriptor listener_;
  EventLoop::Watch arrivals_;
  std::map<uint64_t, Connection> connections_;
  uint64_t nextClient_ = 0;
  int quietSeconds_ = 0;
  std::atomic<size_t> jobs_ = 0;
  std::mutex clearing_;
  std::set<std::string> clearedFor_;
};

}  // namespace sol::daemon
