#include "cache/remote/stream.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <future>
#include <thread>

namespace sol::cache {
namespace {

using Clock = std::chrono::steady_clock;

// OpenSSL's own places go unused, for these and for its settings: in a wheel they are folders of whoever built it.
constexpr std::array kSystemAuthorities{"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                                        "/etc/ssl/ca-bundle.pem"};

void await(const Descriptor& socket, short events, Deadline deadline) {
  for (pollfd ready{socket.get(), events, 0};;) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    if (left <= 0) throw TimedOut();
    if (poll(&ready, 1, static_cast<int>(std::min<int64_t>(left, 60'000))) > 0) return;
  }
}

// Nothing, with errno set, if it is refused.
Descriptor connected(const sockaddr* place, socklen_t size, Deadline deadline) {
  Descriptor socket(::socket(place->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  int cause = socket && connect(socket.get(), place, size) == 0 ? 0 : errno;
  if (socklen_t length = sizeof cause; cause == EINPROGRESS) {
    await(socket, POLLOUT, deadline);
    getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &cause, &length);
  }
  if (cause != 0) socket = {};
  errno = cause;
  return socket;
}

// getaddrinfo has no timeout, so a thread that can be left behind calls it.
std::shared_ptr<addrinfo> resolve(const Address& address, Deadline deadline) {
  using Answer = std::pair<int, std::shared_ptr<addrinfo>>;
  std::packaged_task<Answer()> lookup([host = address.host, port = address.port] {
    const addrinfo hints{.ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    const int status = getaddrinfo(host.c_str(), port.c_str(), &hints, &found);
    return Answer(status, status == 0 ? std::shared_ptr<addrinfo>(found, freeaddrinfo) : nullptr);
  });
  std::future<Answer> answer = lookup.get_future();
  std::thread(std::move(lookup)).detach();
  if (answer.wait_until(deadline) != std::future_status::ready) throw TimedOut();
  const auto [status, places] = answer.get();
  if (status != 0) fail(SOL_UNAVAILABLE, "cannot look its name up: {}", gai_strerror(status));
  return places;
}

Descriptor overNetwork(const Address& address, Deadline deadline) {
  const std::shared_ptr<addrinfo> places = resolve(address, deadline);
  for (const addrinfo* place = places.get();; place = place->ai_next) {
    const bool last = place->ai_next == nullptr;
    try {
      // An address that swallows packets leaves time for the next.
      Descriptor socket =
          connected(place->ai_addr, place->ai_addrlen, last ? deadline : deadline - (deadline - Clock::now()) / 2);
      if (!socket) failSystem("cannot connect");
      const int on = 1;
      setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
      return socket;
    } catch (const Error&) {
      if (last) throw;
    }
  }
}

Descriptor onThisMachine(const std::string& path, Deadline deadline) {
  sockaddr_un place{.sun_family = AF_UNIX};
  if (path.size() >= sizeof place.sun_path)
    fail(SOL_UNAVAILABLE, "a socket's path has {} bytes at most", sizeof place.sun_path - 1);
  path.copy(place.sun_path, path.size());
  Descriptor socket = connected(reinterpret_cast<const sockaddr*>(&place), sizeof place, deadline);
  if (!socket) failSystem("cannot connect");
  return socket;
}

[[noreturn]] void failTls(std::string_view action) {
  const auto code = ERR_get_error();
  const char* reason = ERR_reason_error_string(code);
  ERR_clear_error();
  if (ERR_SYSTEM_ERROR(code))
    fail(SOL_UNAVAILABLE, "{}: {}", action, std::generic_category().message(ERR_GET_REASON(code)));
  fail(SOL_UNAVAILABLE, "{}: {}", action, reason == nullptr ? "the server hung up" : reason);
}

// Read for each connection, so that renewed certificates need no restart.
std::shared_ptr<SSL_CTX> contextFor(const Address& address) {
  OPENSSL_init_ssl(OPENSSL_INIT_NO_LOAD_CONFIG, nullptr);
  const std::shared_ptr<SSL_CTX> owner(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  SSL_CTX* context = owner.get();
  if (context == nullptr) failTls("cannot start TLS");
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return 0; });
  if (address.authorities.empty()) {
    const auto loads = [&](const char* file) { return SSL_CTX_load_verify_file(context, file) == 1; };
    if (std::ranges::none_of(kSystemAuthorities, loads))
      fail(SOL_UNAVAILABLE, "this system lists no certificate authorities, so it needs remote.ca_file");
    ERR_clear_error();
  } else if (SSL_CTX_load_verify_file(context, address.authorities.c_str()) != 1) {
    failTls("cannot read remote.ca_file");
  }
  if (address.certificate.empty()) return owner;
  const std::string& key = address.certificateKey.empty() ? address.certificate : address.certificateKey;
  if (SSL_CTX_use_certificate_chain_file(context, address.certificate.c_str()) != 1)
    failTls("cannot read remote.certificate");
  if (SSL_CTX_use_PrivateKey_file(context, key.c_str(), SSL_FILETYPE_PEM) != 1)
    failTls("cannot read remote.certificate_key");
  return owner;
}

}  // namespace

Stream::Stream(const Address& address, Deadline deadline)
    : socket_(address.socket.empty() ? overNetwork(address, deadline) : onThisMachine(address.socket, deadline)) {
  if (address.tls) secure(address, deadline);
}

void Stream::secure(const Address& address, Deadline deadline) {
  tls_.reset(SSL_new(contextFor(address).get()), SSL_free);
  SSL* tls = tls_.get();
  if (tls == nullptr || SSL_set_fd(tls, socket_.get()) != 1) failTls("cannot start TLS");
  if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(tls), address.host.c_str()) != 1) {
    if (SSL_set1_host(tls, address.host.c_str()) != 1) failTls("cannot start TLS");
    SSL_set_tlsext_host_name(tls, address.host.c_str());
  }
  try {
    persist(POLLOUT, [&] { return SSL_connect(tls); }, deadline);
  } catch (const Error&) {
    const auto verdict = SSL_get_verify_result(tls);
    if (verdict == X509_V_OK) throw;
    fail(SOL_UNAVAILABLE, "its certificate is not believed: {}", X509_verify_cert_error_string(verdict));
  }
}

size_t Stream::persist(short events, const std::function<ssize_t()>& call, Deadline deadline) {
  for (;; await(socket_, events, deadline)) {
    if (Clock::now() > deadline) throw TimedOut();
    if (tls_) ERR_clear_error();
    const ssize_t count = call();
    if (count > 0) return count;
    if (tls_) {
      const int wish = SSL_get_error(tls_.get(), static_cast<int>(count));
      if (wish != SSL_ERROR_WANT_READ && wish != SSL_ERROR_WANT_WRITE) failTls("TLS failed");
      events = wish == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT;
    } else if (count == 0) {
      fail(SOL_UNAVAILABLE, "the server hung up");
    } else if (errno != EAGAIN && errno != EINTR) {
      failSystem("the connection failed");
    }
  }
}

void Stream::write(std::string_view bytes, Deadline deadline) {
  const auto some = [&]() -> ssize_t {
    const size_t size = std::min<size_t>(bytes.size(), 1U << 20U);
    return tls_ ? SSL_write(tls_.get(), bytes.data(), static_cast<int>(size))
                : send(socket_.get(), bytes.data(), size, MSG_NOSIGNAL);
  };
  while (!bytes.empty()) bytes.remove_prefix(persist(POLLOUT, some, deadline));
}

size_t Stream::read(std::span<char> buffer, Deadline deadline) {
  const auto some = [&]() -> ssize_t {
    return tls_ ? SSL_read(tls_.get(), buffer.data(), static_cast<int>(buffer.size()))
                : recv(socket_.get(), buffer.data(), buffer.size(), 0);
  };
  return persist(POLLIN, some, deadline);
}

}  // namespace sol::cache
