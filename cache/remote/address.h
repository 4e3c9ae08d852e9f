#pragma once

#include <string>
#include <string_view>

namespace sol::cache {

// Where a Redis or Valkey server is, and how to be let in.
struct Address {
  std::string host;
  std::string port = "6379";
  std::string socket;  // In place of those two.
  bool tls = false;
  unsigned database = 0;
  std::string user;
  std::string password;
  bool loneName = false;  // Whether the URL has no colon before its @.
  // For TLS. Without the first, the system's authorities are believed.
  std::string authorities;
  std::string certificate;
  std::string certificateKey;

  bool empty() const { return host.empty() && socket.empty(); }
  // Its URL, without the user and the password.
  std::string text() const;

  // Sets what a URL says. A failure quotes none of it, since any part may be a password that has slipped.
  void readUrl(std::string_view url);
};

}  // namespace sol::cache
