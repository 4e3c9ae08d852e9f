#include "daemon/config/setting.h"

#include <algorithm>
#include <charconv>

#include "sdk/error.h"
#include "support/text/ascii.h"
#include "support/text/quantity.h"

namespace sol::daemon::setting {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kLeastShare = 16U << 10U;

// Accepts both strings and bare numbers, so that quotes are optional around a number.
std::string scalarText(const toml::node& value) {
  if (const auto* text = value.as_string()) return text->get();
  if (const auto* integer = value.as_integer()) return std::to_string(integer->get());
  if (const auto* real = value.as_floating_point()) return fmt::format("{}", real->get());
  fail(SOL_INVALID, "it takes a number or a text in quotes");
}

template <class T, class Show>
T within(T value, T least, T most, Show show) {
  if (value < least) fail(SOL_INVALID, "{} is too little: it must be at least {}", show(value), show(least));
  if (value > most) fail(SOL_INVALID, "{} is too much: it must be at most {}", show(value), show(most));
  return value;
}

std::string pathOf(const toml::node& value, const fs::path& base) {
  const std::string text = value.value_exact<std::string>().value_or("");
  if (text.empty() || text.find('\0') != std::string::npos) fail(SOL_INVALID, "it takes a path in quotes");
  if (holdsSecretKey(text)) fail(SOL_INVALID, "it takes the name of a file, and not the key itself");
  if (text.starts_with('~') || text.starts_with('$'))
    fail(SOL_INVALID, "{} is not expanded: write the path out", text[0]);
  return (base / text).lexically_normal();
}

// Accepts a single value in place of a list.
auto eachOf(const std::function<void(const toml::node&)>& add) {
  return [add](const toml::node& value) {
    if (!value.is_array()) return add(value);
    for (const toml::node& item : *value.as_array()) add(item);
  };
}

}  // namespace

Setting count(std::string_view key, uint64_t& place, uint64_t most) {
  const auto read = [&place, most](const toml::node& value) {
    const std::string text = scalarText(value);
    uint64_t number = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (error != std::errc() || *end != '\0') fail(SOL_INVALID, "\"{}\" is not a positive whole number", text);
    place = within<uint64_t>(number, 1, most, std::identity());
  };
  return {key, read, [&place] { return std::to_string(place); }};
}

Setting bytes(std::string_view key, uint64_t& place, uint64_t least, uint64_t most) {
  return {
      key,
      [=, &place](const toml::node& value) { place = within(parseBytes(scalarText(value)), least, most, bytesText); },
      [&place] { return bytesText(place); }};
}

Setting seconds(std::string_view key, double& place, double least) {
  return {key,
          [=, &place](const toml::node& value) {
            place = within(parseSeconds(scalarText(value)), least, 1e8, secondsText);
          },
          [&place] { return secondsText(place); }};
}

Setting path(std::string_view key, std::string& place, const fs::path& base) {
  return {key, [&place, base](const toml::node& value) { place = pathOf(value, base); }, [&place] { return place; }};
}

Setting paths(std::string_view key, std::vector<std::string>& place, const fs::path& base) {
  const auto read = [&place, base](const toml::node& value) {
    if (value.value_or(std::string()).find(':') != std::string::npos)
      fail(SOL_INVALID, R"(it takes a list, such as ["/a", "/b"])");
    eachOf([&](const toml::node& item) { place.push_back(pathOf(item, base)); })(value);
  };
  return {key, read, [&place] { return fmt::format("{}", fmt::join(place, ":")); }};
}

Setting uuids(std::string_view key, std::vector<std::string>& place) {
  const auto add = [&place](const toml::node& value) {
    const std::string text = lowered(value.value_exact<std::string>().value_or(""));
    if (text.size() < 8 || text.find_first_not_of("0123456789abcdefgimpu-:.") != std::string::npos)
      fail(SOL_INVALID, "it takes a list of UUIDs in quotes, as `solctl devices` shows them");
    place.push_back(text);
  };
  return {key, eachOf(add), [&place] { return fmt::format("{}", fmt::join(place, " ")); }};
}

Setting flag(std::string_view key, bool& place) {
  const auto read = [&place](const toml::node& value) {
    const std::string text = value.value_exact<std::string>().value_or("");
    if (!value.is_boolean() && text != "true" && text != "false") fail(SOL_INVALID, "it takes true or false");
    place = value.value_exact<bool>().value_or(text == "true");
  };
  return {key, read, [&place] { return place ? "true" : "false"; }};
}

Setting url(std::string_view key, cache::Address& place) {
  const auto read = [&place](const toml::node& value) {
    const std::string text = value.value_exact<std::string>().value_or("?");
    if (!text.empty()) place.readUrl(text);
  };
  return {key, read, [&place] { return place.empty() ? "" : place.text(); }};
}

Setting secret(std::string_view key, std::string& place, const fs::path& base, const std::function<void()>& load) {
  Setting setting = path(key, place, base);
  setting.read = [read = setting.read, load](const toml::node& value) {
    read(value);
    load();
  };
  return setting;
}

Setting publicKeys(std::string_view key, std::vector<PublicKey>& place) {
  const auto add = [&place](const toml::node& value) {
    place.push_back(PublicKey::parse(value.value_or(std::string())));
  };
  const auto text = [&place] {
    std::vector<std::string> keys;
    std::ranges::transform(place, std::back_inserter(keys), &PublicKey::text);
    return fmt::format("{}", fmt::join(keys, " "));
  };
  return {key, eachOf(add), text};
}

Setting share(std::string_view key, uint64_t& bytes, double& portion, const std::function<uint64_t()>& result) {
  const auto read = [&bytes, &portion](const toml::node& value) {
    const std::string text = scalarText(value);
    char* end = nullptr;
    const double percent = std::strtod(text.c_str(), &end);
    std::string rest = end;
    std::erase(rest, ' ');
    if (rest == "%" && percent > 0 && percent <= 100) {
      portion = percent;
    } else if (text.find('%') != std::string::npos || (rest.empty() && percent <= 100)) {
      fail(SOL_INVALID, R"(it takes a size, such as "2 GiB", or up to "100%", and not "{}")", text);
    } else {
      bytes = within<uint64_t>(parseBytes(text), kLeastShare, UINT64_MAX, bytesText);
    }
  };
  return {key, read, [result] { return bytesText(result()); }};
}

}  // namespace sol::daemon::setting
