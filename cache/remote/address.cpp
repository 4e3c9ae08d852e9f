#include "cache/remote/address.h"

#include <uriparser/Uri.h>
#include <charconv>
#include <memory>
#include <optional>
#include <regex>

#include "sdk/error.h"
#include "support/text/ascii.h"

namespace sol::cache {
namespace {

std::optional<unsigned> numberIn(std::string_view text) {
  unsigned number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

std::string unescaped(std::string_view text) {
  std::string plain(text);
  if (std::regex_search(plain, std::regex("%(?![0-9A-Fa-f]{2})"))) fail(SOL_INVALID, "a % in a URL is written %25");
  plain.resize(uriUnescapeInPlaceA(plain.data()) - plain.data());
  return plain;
}

// Takes `separator` and all after it off `text`, and returns what came after.
std::optional<std::string_view> split(std::string_view& text, char separator) {
  const size_t at = text.find(separator);
  if (at == std::string_view::npos) return std::nullopt;
  const std::string_view tail = text.substr(at + 1);
  text = text.substr(0, at);
  return tail;
}

unsigned databaseIn(std::string_view text) {
  const std::optional<unsigned> number = text.empty() ? 0 : numberIn(text);
  if (!number) fail(SOL_INVALID, "the URL's database must be a number, as in redis://cache:6379/2");
  return *number;
}

// From "host:port/database".
void readHost(Address& address, std::string_view text) {
  constexpr const char* kBadPort = "the URL's port must be a number from 1 to 65535";
  constexpr const char* kBadHost = "the URL needs one host, as in redis://cache:6379 or redis://[fd00::1]";
  if (const auto path = split(text, '/'); path && !path->empty())
    address.database = databaseIn(path->substr(0, path->find_last_not_of('/') + 1));
  const std::string authority = "//" + lowered(text);
  UriUriA uri;
  if (uriParseSingleUriA(&uri, authority.c_str(), nullptr) != URI_SUCCESS) {
    const size_t colon = text.rfind(':');
    fail(SOL_INVALID, "{}", colon != std::string_view::npos && !text.ends_with(']') ? kBadPort : kBadHost);
  }
  const std::unique_ptr<UriUriA, void (*)(UriUriA*)> owner(&uri, uriFreeUriMembersA);
  address.host.assign(uri.hostText.first, uri.hostText.afterLast);
  if (address.host.empty() || uri.fragment.first != nullptr ||
      address.host.find_first_of("!$%&'()*+,;=~") != std::string::npos)
    fail(SOL_INVALID, "{}", kBadHost);
  if (uri.portText.first == nullptr) return;
  const unsigned port = numberIn({uri.portText.first, uri.portText.afterLast}).value_or(0);
  if (port < 1 || port > UINT16_MAX) fail(SOL_INVALID, "{}", kBadPort);
  address.port = std::to_string(port);
}

}  // namespace

std::string Address::text() const {
  if (!socket.empty()) return database == 0 ? "unix://" + socket : fmt::format("unix://{}?db={}", socket, database);
  return fmt::format("{}://{}:{}/{}", tls ? "rediss" : "redis",
                     host.find(':') == std::string::npos ? host : "[" + host + "]", port, database);
}

void Address::readUrl(std::string_view url) {
  url = trimmed(url);
  const size_t end = url.find("://");
  const std::string scheme = end == std::string_view::npos ? "" : lowered(url.substr(0, end));
  tls = scheme == "rediss" || scheme == "valkeys";
  if (!tls && scheme != "redis" && scheme != "valkey" && scheme != "unix")
    fail(SOL_INVALID, "it takes a URL in quotes that starts with redis://, rediss:// or unix://");
  url.remove_prefix(end + 3);
  if (url.find("${") != std::string_view::npos) fail(SOL_INVALID, "variables are not expanded; there is password_file");
  if (std::regex_search(url.begin(), url.end(), std::regex("[?&,;]pass[a-z]{0,4}=", std::regex::icase)))
    fail(SOL_INVALID, "a password stands before the host, as in redis://:password@cache");
  // Splits at the last @, so that a password may contain any character unescaped.
  if (const size_t at = url.rfind('@'); at != std::string_view::npos && (scheme != "unix" || !url.starts_with('/'))) {
    std::string_view name = url.substr(0, at);
    const auto secret = split(name, ':');
    password = unescaped(secret.value_or(name));  // As in redis-cli, a lone name is the password.
    loneName = !secret;
    user = secret ? unescaped(name) : "";
    url.remove_prefix(at + 1);
  }
  if (const auto query = split(url, '?')) {
    if (!query->starts_with("db=")) fail(SOL_INVALID, "the only option of a URL is ?db=; the others are settings");
    database = databaseIn(query->substr(3));
    if (scheme != "unix" && url.find('/') < url.size() - 1) fail(SOL_INVALID, "the URL names its database twice");
  }
  if (scheme != "unix") return readHost(*this, url);
  socket = unescaped(url);
  if (!socket.starts_with('/')) fail(SOL_INVALID, "a socket's path starts at the root, as in unix:///run/redis.sock");
}

}  // namespace sol::cache
