#pragma once

#include <deque>

#include "daemon/reply.h"
#include "daemon/services.h"

namespace sol::daemon {

// Both come from the socket, and from nothing that the client says.
struct Caller {
  cache::User user;
  bool admin;

  friend auto operator<=>(const Caller&, const Caller&) = default;
};

struct Request {
  // Fails for a malformed message, and for a hello.
  Request(std::string_view bytes, Caller caller, Ticket ticket);

  Decoded<wire::ClientMessage> message;
  Caller caller;
  Ticket ticket;
};

// Decides what a caller may ask for, and answers it. Any thread may call it.
class Requests {
 public:
  explicit Requests(Services& services) : services_(services) {}

  Reply greeting(const Caller& caller) const;

  // Fails if the request is not the caller's to make. Nothing if it cannot be answered at once.
  std::optional<Reply> answerAtOnce(const Request& request, size_t connections);
  // For those, but for `stop`.
  Reply answerInTime(const Request& request, const Listener& listener);

  // Logs and counts it.
  Reply failure(const Error& error, const Request* request = nullptr);

 private:
  cache::Scope scopeOf(const Request& request) const;
  std::string upkeepReport(const Request& request);
  void clearCache(const Request& request);

  Services& services_;
  std::mutex mutex_;
  std::map<cache::User, std::deque<std::string>> clearedFor_;  // The latest jobs' tokens.
};

}  // namespace sol::daemon
