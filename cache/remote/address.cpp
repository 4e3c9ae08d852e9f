#include "cache/remote/address.h"

#include <charconv>
#include <optional>
#include <regex>

#include "sdk/ascii.h"
#include "sdk/error.h"

namespace sol::cache {
namespace {

constexpr std::string_view kHostLetters = "0123456789abcdefghijklmnopqrstuvwxyz.-_";
constexpr std::string_view kIpv6Letters = "0123456789abcdef.:";

std::optional<unsigned> numberIn(std::string_view text, int base = 10) {
  unsigned number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number, base);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

std::string unescaped(std::string_view text) {
  std::string plain;
  for (size_t at = 0; at < text.size(); ++at) {
    const auto code = text[at] == '%' && at + 2 < text.size() ? numberIn(text.substr(at + 1, 2), 16) : std::nullopt;
    if (text[at] == '%' && !code) fail(SOL_INVALID, "a % in a URL is written %25");
    plain += code ? static_cast<char>(*code) : text[at];
    at += code ? 2 : 0;
  }
  return plain;
}

// Takes `separator` and all after it off `text`, and returns what came after.
std::optional<std::string_view> split(std::string_view& text, char separator, size_t from = 0) {
  const size_t at = text.find(separator, from);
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

void readHost(Address& address, std::string_view text) {
  if (const auto path = split(text, '/'); path && !path->empty())
    address.database = databaseIn(path->substr(0, path->find_last_not_of('/') + 1));
  const bool bracketed = text.starts_with('[');
  if (const auto port = split(text, ':', bracketed ? text.find(']') : 0)) {
    const unsigned number = numberIn(*port).value_or(0);
    if (number < 1 || number > UINT16_MAX) fail(SOL_INVALID, "the URL's port must be a number from 1 to 65535");
    address.port = std::to_string(number);
  }
  address.host = lowered(bracketed && text.ends_with(']') ? text.substr(1, text.size() - 2) : text);
  if (address.host.empty() ||
      address.host.find_first_not_of(bracketed ? kIpv6Letters : kHostLetters) != std::string::npos)
    fail(SOL_INVALID, "the URL needs one host, as in redis://cache:6379 or redis://[fd00::1]");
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
  // By the last @, so that a password may hold any other sign as it is.
  if (const size_t at = url.rfind('@'); at != std::string_view::npos && (scheme != "unix" || !url.starts_with('/'))) {
    std::string_view name = url.substr(0, at);
    const auto secret = split(name, ':');
    password = unescaped(secret.value_or(name));  // As redis-cli has it.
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
