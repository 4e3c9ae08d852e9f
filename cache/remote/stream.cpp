#include "cache/remote/stream.h"

#include <asio.hpp>
#include <asio/ssl.hpp>
#include <optional>
#include <thread>

namespace sol::cache {
namespace {

using Socket = asio::generic::stream_protocol::socket;

void require(const asio::error_code& error, std::string_view action) {
  if (!error) return;
  if (error == asio::error::eof || error == asio::ssl::error::stream_truncated)
    fail(SOL_UNAVAILABLE, "{}: the server hung up", action);
  // OpenSSL wraps the system's errors, such as that of a missing file, in codes that Asio has no text for.
  const auto code = static_cast<uint32_t>(error.value());
  const bool wrapped = error.category() == asio::error::get_ssl_category() && ERR_SYSTEM_ERROR(code);
  fail(SOL_UNAVAILABLE, "{}: {}", action,
       wrapped ? std::generic_category().message(ERR_GET_REASON(code)) : error.message());
}

// Read for each connection, so that renewed certificates need no restart.
asio::ssl::context contextFor(const Address& address) {
  OPENSSL_init_ssl(OPENSSL_INIT_NO_LOAD_CONFIG, nullptr);
  asio::ssl::context context(asio::ssl::context::tls_client);
  SSL_CTX_set_min_proto_version(context.native_handle(), TLS1_2_VERSION);
  context.set_verify_mode(asio::ssl::verify_peer);
  context.set_password_callback([](size_t, asio::ssl::context::password_purpose) { return std::string(); });
  asio::error_code error;
  if (address.caFile.empty()) context.set_default_verify_paths();
  if (!address.caFile.empty()) require(context.load_verify_file(address.caFile, error), "cannot read remote.ca_file");
  if (address.certificate.empty()) return context;
  const std::string& key = address.certificateKey.empty() ? address.certificate : address.certificateKey;
  require(context.use_certificate_chain_file(address.certificate, error), "cannot read remote.certificate");
  require(context.use_private_key_file(key, asio::ssl::context::pem, error), "cannot read remote.certificate_key");
  return context;
}

}  // namespace

struct Stream::Connection {
  // Runs one operation, which `start` begins with the handler that it is given, and returns the handler's error.
  // After a timeout the context never runs again, so the handler is never called.
  template <class Start, class... Results>
  asio::error_code await(Deadline deadline, const Start& start, Results&... results) {
    std::optional<asio::error_code> outcome;
    start([&](const asio::error_code& error, Results... values) {
      outcome = error;
      std::tie(results...) = std::tie(values...);
    });
    io->restart();
    io->run_until(deadline);
    if (!outcome) throw TimedOut();
    return *outcome;
  }

  asio::ip::tcp::resolver::results_type resolve(const Address& address, Deadline deadline) {
    asio::ip::tcp::resolver resolver(*io);
    asio::ip::tcp::resolver::results_type places;
    try {
      const auto start = [&](auto done) { resolver.async_resolve(address.host, address.port, done); };
      require(await(deadline, start, places), "cannot look its name up");
    } catch (const TimedOut&) {
      abandoned = true;
      throw;
    }
    return places;
  }

  void connect(const Socket::endpoint_type& place, Deadline deadline) {
    require(await(deadline, [&](auto done) { socket->async_connect(place, done); }), "cannot connect");
  }

  void connectToHost(const Address& address, Deadline deadline) {
    const auto places = resolve(address, deadline);
    for (auto place = places.begin();;) {
      const asio::ip::tcp::endpoint endpoint = *place;
      const bool last = ++place == places.end();
      try {
        // An address gets half of the remaining time, so one that drops packets leaves time for the next.
        connect(endpoint, last ? deadline : deadline - (deadline - Deadline::clock::now()) / 2);
        return socket->set_option(asio::ip::tcp::no_delay(true));
      } catch (const Error&) {
        if (last) throw;
        socket.reset();
        io = std::make_unique<asio::io_context>();
        socket = std::make_unique<Socket>(*io);
      }
    }
  }

  void secure(const Address& address, Deadline deadline) {
    asio::ssl::context context = contextFor(address);
    // The context's callbacks die with it, and the handshake needs none.
    tls = std::make_unique<asio::ssl::stream<Socket&>>(*socket, context);
    SSL* const ssl = tls->native_handle();
    if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(ssl), address.host.c_str()) != 1) {
      if (SSL_set1_host(ssl, address.host.c_str()) != 1) fail(SOL_UNAVAILABLE, "cannot start TLS");
      SSL_set_tlsext_host_name(ssl, address.host.c_str());
    }
    const auto error = await(deadline, [&](auto done) { tls->async_handshake(asio::ssl::stream_base::client, done); });
    if (const auto verdict = SSL_get_verify_result(ssl); verdict != X509_V_OK)
      fail(SOL_UNAVAILABLE, "its certificate is not believed: {}", X509_verify_cert_error_string(verdict));
    require(error, "TLS failed");
  }

  // `start` gets the stream to use, and the handler.
  template <class Start>
  size_t transfer(Deadline deadline, const Start& start) {
    size_t count = 0;
    const auto onStream = [&](auto done) {
      if (tls) return start(*tls, done);
      start(*socket, done);
    };
    require(await(deadline, onStream, count), tls ? "TLS failed" : "the connection failed");
    return count;
  }

  Connection() = default;
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  // Destroying an io_context waits for getaddrinfo, which has no timeout. So a detached thread destroys it.
  ~Connection() {
    tls.reset();
    socket.reset();
    if (abandoned) std::thread([io = std::move(io)] {}).detach();
  }

  std::unique_ptr<asio::io_context> io = std::make_unique<asio::io_context>();
  std::unique_ptr<Socket> socket = std::make_unique<Socket>(*io);
  std::unique_ptr<asio::ssl::stream<Socket&>> tls;
  bool abandoned = false;
};

Stream::Stream(const Address& address, Deadline deadline) try : connection_(std::make_shared<Connection>()) {
  if (address.socket.empty()) connection_->connectToHost(address, deadline);
  if (!address.socket.empty()) connection_->connect(asio::local::stream_protocol::endpoint(address.socket), deadline);
  if (address.tls) connection_->secure(address, deadline);
} catch (const asio::system_error& error) {
  require(error.code(), "cannot connect");
}

void Stream::write(std::string_view bytes, Deadline deadline) {
  connection_->transfer(deadline,
                        [&](auto& stream, auto done) { asio::async_write(stream, asio::buffer(bytes), done); });
}

size_t Stream::read(std::span<char> buffer, Deadline deadline) {
  return connection_->transfer(deadline, [&](auto& stream, auto done) {
    stream.async_read_some(asio::buffer(buffer.data(), buffer.size()), done);
  });
}

}  // namespace sol::cache
