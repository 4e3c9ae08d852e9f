#pragma once

#include <string>
#include <string_view>

namespace sol::cache {

// The address and credentials of a Redis or Valkey server.
struct Address {
  std::string host;
  std::string port = "6379";
  std::string socket;  // A Unix socket's path, in place of the host and port.
  bool tls = false;
  unsigned database = 0;
  std::string user;
  std::string password;
  bool loneName = false;  // Whether the URL has no colon before its @.
  // For TLS. If `caFile` is empty, certificate authorities come from SSL_CERT_FILE, SSL_CERT_DIR or the system.
  std::string caFile;
  std::string certificate;
  std::string certificateKey;

  bool empty() const { return host.empty() && socket.empty(); }
  // Its URL, without the user and the password.
  std::string text() const;

  // Fills in the fields from a URL. Errors quote no part of it, since any part may be a misplaced password.
  void readUrl(std::string_view url);
};

}  // namespace sol::cache
