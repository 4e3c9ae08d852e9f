#include "daemon/config.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <regex>
#include <thread>

#include "daemon/setting.h"
#include "sdk/error.h"
#include "sdk/text.h"

namespace sol::daemon {
namespace {

namespace fs = std::filesystem;
using setting::Setting;

constexpr uint64_t kKiB = 1U << 10U;
constexpr uint64_t kMiB = 1U << 20U;

// A name that leads to no file may be the password itself.
std::string passwordIn(const fs::path& file) {
  std::error_code error;
  if (!fs::exists(file, error)) {
    fail(SOL_INVALID, "it takes the name of a file that holds the password: {}",
         error ? error.message() : "there is no such file");
  }
  return readSecret(file);
}

// Paths count from `base`.
std::vector<Setting> settingsOf(Config& config, const fs::path& base) {
  using namespace setting;
  Limits& limits = config.limits;
  cache::RemoteSettings& remote = config.remote;
  return {path("socket", config.socket, base),
          path("admin_socket", config.adminSocket, base),
          paths("plugin_path", config.pluginPath, base),
          count("workers", config.workers, 1024),
          seconds("drain_time", config.drainSeconds, 0),
          seconds("tune_when_idle_for", config.idleTuningSeconds, 0),
          uuids("never_tune_on", config.excludedCards),
          path("store.path", config.store, base),
          bytes("store.max_size", config.storeBytes, 16 * kKiB),
          share("store.user_share", config.shareBytes, config.sharePercent, [&] { return config.userShare(); }),
          bytes("limits.message_size", limits.messageBytes, 4 * kKiB, kMaxFrameBytes),
          count("limits.nodes", limits.nodes, ir::kMaxNodes),
          seconds("limits.compile_time", limits.compileSeconds, 1),
          seconds("limits.task_time", limits.taskSeconds, 1),
          bytes("limits.worker_memory", limits.workerBytes, 64 * kMiB),
          seconds("limits.stall_time", limits.stallSeconds, 1),
          count("limits.connections_per_user", limits.connections, 65536),
          count("limits.requests_per_user", limits.requests, 4096),
          bytes("limits.request_memory_per_user", limits.requestBytes, 64 * kKiB),
          url("remote.url", remote.address),
          secret("remote.password_file", config.passwordFile, base, [&] { passwordIn(config.passwordFile); }),
          path("remote.ca_file", remote.address.authorities, base),
          path("remote.certificate", remote.address.certificate, base),
          path("remote.certificate_key", remote.address.certificateKey, base),
          secret("remote.signing_key", config.signingKeyFile, base,
                 [&] { config.keyring.own = SigningKey::read(config.signingKeyFile); }),
          publicKeys("remote.trusted_keys", config.keyring.trusted),
          flag("remote.read_only", remote.readOnly),
          seconds("remote.timeout", remote.timeoutSeconds, 0.01),
          seconds("remote.retry_after", remote.retrySeconds, 0),
          seconds("remote.lease_time", remote.leaseSeconds, 1),
          seconds("remote.longest_wait", remote.longestWaitSeconds, 0),
          path("log.file", config.logFile, base),
          bytes("log.max_size", config.logBytes, kKiB),
          count("log.files", config.logFiles, 1000)};
}

// The key that was most likely meant. Its own name counts before its table's.
std::string advice(std::vector<Setting> settings, std::string_view typed) {
  if (typed.starts_with("remote."))
    std::erase_if(settings, [](const Setting& each) { return !each.key.starts_with("remote."); });
  typed = typed.substr(0, 100);
  const auto leaf = [](std::string_view key) { return key.substr(key.rfind('.') + 1); };
  std::vector<std::string_view> leaves;
  std::ranges::transform(settings, std::back_inserter(leaves), leaf, &Setting::key);
  const auto table = std::ranges::find_if(
      settings, [&](const Setting& each) { return each.key.starts_with(std::string(typed) + "."); });
  std::vector<std::string_view> alike;
  for (const Setting& setting : settings) {
    if (leaf(setting.key) == nearestWord(leaf(typed), leaves)) alike.push_back(setting.key);
  }
  const std::string_view key = table != settings.end() ? table->key
                               : leaf(typed) == typed  ? alike.front()
                                                       : nearestWord(typed, alike);
  return leaf(key) == key ? fmt::format("{}, above the first table", key)
                          : fmt::format("{} in [{}]", leaf(key), key.substr(0, key.find('.')));
}

void readTable(const toml::table& table, const std::string& prefix, const std::vector<Setting>& settings,
               const fs::path& file) {
  for (const auto& [name, value] : table) {
    const std::string key = prefix + std::string(name.str());
    const auto setting = std::ranges::find(settings, key, &Setting::key);
    if (setting == settings.end() && value.is_table()) {
      readTable(*value.as_table(), key + ".", settings, file);
      continue;
    }
    try {
      if (setting == settings.end())
        fail(SOL_INVALID, "there is no such setting; the nearest is {}", advice(settings, key));
      setting->read(value);
    } catch (const Error& error) {
      fail(SOL_INVALID, "{}, line {}: {}: {}", file.string(), name.source().begin.line, key, error.what());
    }
  }
}

[[noreturn]] void failSyntax(const toml::parse_error& error, std::string_view text, const fs::path& file) {
  const size_t number = error.source().begin.line;
  const std::string_view whole = text;
  for (size_t line = 1; line < number; ++line) text.remove_prefix(text.find('\n') + 1);
  const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
  const bool bare = line.find('=') != std::string_view::npos && line.find_first_of("\"'") == std::string_view::npos;
  // The parser's description may quote the line too.
  const std::string_view upTo = whole.substr(0, line.end() - whole.begin());
  const size_t table = upTo.rfind("\n[");
  const bool isRemotes = upTo.substr(table == std::string_view::npos ? 0 : table + 1).starts_with("[remote");
  if (isRemotes || holdsSecretKey(line) ||
      std::regex_search(std::string(line.substr(0, 1000)), std::regex("://|@|pass|remote", std::regex::icase))) {
    fail(SOL_INVALID, R"({}, line {}, column {}: that is not TOML, whose form is key = "text". {})", file.string(),
         number, error.source().begin.column, "The line may hold a secret, and is not shown");
  }
  fail(SOL_INVALID, "{}, line {}: cannot read `{}`: {}{}", file.string(), number, clipped(line, 80),
       error.description(), bare ? R"(. A size, a time or a path needs straight quotes, as in "10 GiB")" : "");
}

}  // namespace

uint64_t defaultWorkers() { return std::clamp(std::thread::hardware_concurrency(), 1U, 16U); }

uint64_t Config::userShare() const {
  const auto part = static_cast<uint64_t>(static_cast<double>(storeBytes) * sharePercent / 100);
  return std::min(storeBytes, shareBytes > 0 ? shareBytes : part);
}

std::vector<std::string> Config::privatePaths() const {
  const cache::Address& address = remote.address;
  std::vector<std::string> paths{store};
  for (const std::string& path : {signingKeyFile, passwordFile, address.certificate, address.certificateKey,
                                  address.password.empty() ? "" : file}) {
    if (std::error_code ignored; !path.empty()) paths.push_back(fs::weakly_canonical(path, ignored));
  }
  std::erase(paths, "");
  return paths;
}

Config readConfig(const fs::path& file) {
  const Descriptor source(open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (!source || fstat(source.get(), &status) != 0) failSystem("cannot read " + file.string());
  if ((!S_ISREG(status.st_mode) && file != "/dev/null") || status.st_size > static_cast<off_t>(kMiB)) {
    fail(SOL_INVALID, "{} is not a config file: it must be a plain file of 1 MiB at most", file.string());
  }
  const std::string text = readWhole(source);
  if (text.find('\0') != std::string::npos) {
    fail(SOL_INVALID, "{}, line 1: it is UTF-16, or no text at all: save it as UTF-8", file.string());
  }
  Config config;
  try {
    readTable(toml::parse(text), "", settingsOf(config, fs::absolute(file).parent_path()), file);
  } catch (const toml::parse_error& error) {
    failSyntax(error, text, file);
  }
  config.file = fs::absolute(file);
  cache::Address& address = config.remote.address;
  if (!config.passwordFile.empty()) {
    // With the password elsewhere, a lone name in the URL is the user's.
    if (address.loneName) address.user = address.password;
    address.password = passwordIn(config.passwordFile);
  }
  if (!address.empty() && !address.tls && !(address.authorities + address.certificate).empty())
    fail(SOL_INVALID, "{}: remote.ca_file and remote.certificate are for TLS, which needs rediss://", file.string());
  return config;
}

std::string toText(const Config& config) {
  Config copy = config;
  std::string text;
  for (const Setting& setting : settingsOf(copy, {}))
    text += fmt::format("{:32}{}\n", setting.key, printable(setting.text()));
  return text;
}

}  // namespace sol::daemon
