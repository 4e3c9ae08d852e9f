#pragma once

#include <deque>

#include "daemon/compile/compile_services.h"
#include "daemon/messages/reply.h"

namespace sol::daemon {

// Who is asking. Both fields come from the socket, and never from what the client sends.
struct Caller {
  cache::User user;
  bool admin;

  friend auto operator<=>(const Caller&, const Caller&) = default;
};

struct Request {
  // Fails for a malformed message, and for a hello.
  Request(std::string_view bytes, Caller caller, RequestContext context);

  Decoded<wire::ClientMessage> message;
  Caller caller;
  RequestContext context;
};

// Decides what a caller may ask for, and answers it. Any thread may call it.
class Requests {
 public:
  explicit Requests(CompileServices& services) : services_(services) {}

  Reply greeting(const Caller& caller) const;

  // Answers a quick request, and returns nothing for a slow one. Fails if the caller may not make the request.
  std::optional<Reply> answerAtOnce(const Request& request, size_t connections);
  // Answers a slow request other than `stop`. It blocks.
  Reply answerInTime(const Request& request, const Listener& listener);

  // Logs and counts a failure, and makes its reply.
  Reply failure(const Error& error, const Request* request = nullptr);

 private:
  cache::Scope scopeOf(const Request& request) const;
  std::string upkeepReport(const Request& request);
  void clearCache(const Request& request);

  CompileServices& services_;
  FairQueue chores_{1, 1};  // Serializes the requests that scan the whole store.
  std::mutex mutex_;
  std::map<cache::User, std::deque<std::string>> clearedFor_;  // The latest jobs' tokens.
};

}  // namespace sol::daemon
