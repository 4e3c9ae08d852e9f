// Parsers and printers for each type of value in the config file. Relative paths are resolved against `base`.
#pragma once

#include <toml++/toml.h>

#include <filesystem>
#include <functional>

#include "cache/remote/address.h"
#include "support/crypto/signing.h"

namespace sol::daemon::setting {

// One key, bound to its field in a Config.
struct Setting {
  std::string_view key;
  std::function<void(const toml::node&)> read;
  std::function<std::string()> text;
};

Setting count(std::string_view key, uint64_t& place, uint64_t most);
Setting bytes(std::string_view key, uint64_t& place, uint64_t least, uint64_t most = UINT64_MAX);
Setting seconds(std::string_view key, double& place, double least);
Setting path(std::string_view key, std::string& place, const std::filesystem::path& base);
Setting paths(std::string_view key, std::vector<std::string>& place, const std::filesystem::path& base);
Setting uuids(std::string_view key, std::vector<std::string>& place);
Setting flag(std::string_view key, bool& place);
Setting url(std::string_view key, cache::Address& place);
// The path of a secret. `load` is called as soon as the path has been read.
Setting secret(std::string_view key, std::string& place, const std::filesystem::path& base,
               const std::function<void()>& load);
Setting publicKeys(std::string_view key, std::vector<PublicKey>& place);
Setting share(std::string_view key, uint64_t& bytes, double& portion, const std::function<uint64_t()>& result);

}  // namespace sol::daemon::setting
