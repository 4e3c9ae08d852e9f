#include "daemon/config/config.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "daemon/config/setting.h"
#include "support/text/ascii.h"
#include "support/text/text.h"

namespace sol::daemon {
namespace {

namespace fs = std::filesystem;
using setting::Setting;

constexpr uint64_t kKiB = 1U << 10U;
constexpr uint64_t kMiB = 1U << 20U;

// Errors do not quote the name, because a name that is no file may be the password itself.
std::string passwordIn(const fs::path& file) {
  std::error_code error;
  if (!fs::exists(file, error)) {
    fail(SOL_INVALID, "it takes the name of a file that holds the password: {}",
         error ? error.message() : "there is no such file");
  }
  return readSecret(file);
}

// Relative paths are resolved against `base`.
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
          uuids("never_tune_on", config.excludedGpus),
          flag("allow_unconfined_workers", config.allowUnconfinedWorkers),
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
          path("remote.ca_file", remote.address.caFile, base),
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

std::string_view leafOf(std::string_view key) { return key.substr(key.rfind('.') + 1); }

// The key that was most likely meant.
std::string advice(const std::vector<Setting>& settings, std::string_view typed) {
  typed = typed.substr(0, 100);
  std::vector<std::string_view> keys;
  std::ranges::transform(settings, std::back_inserter(keys), &Setting::key);
  const auto prefer = [&](const auto& fits) {
    if (std::ranges::any_of(keys, fits)) std::erase_if(keys, std::not_fn(fits));
  };
  const std::string_view name = leafOf(typed);
  const auto table = std::ranges::find_if(keys, [&](auto key) { return key.starts_with(std::string(typed) + "."); });
  if (table != keys.end()) keys = {*table};
  prefer([&](std::string_view key) { return leafOf(key) == name; });
  prefer([&](std::string_view key) { return key.starts_with(typed.substr(0, typed.find('.') + 1)); });
  prefer([&](std::string_view key) { return leafOf(key).find(name) != std::string_view::npos; });
  std::vector<std::string_view> leaves;
  std::ranges::transform(keys, std::back_inserter(leaves), leafOf);
  prefer([nearest = nearestWord(name, leaves)](std::string_view key) { return leafOf(key) == nearest; });
  const std::string_view key = name == typed ? keys.front() : nearestWord(typed, keys);
  return leafOf(key) == key ? fmt::format("{}, above the first table", key)
                            : fmt::format("{} in [{}]", leafOf(key), key.substr(0, key.find('.')));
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

std::string_view causeOf(const toml::parse_error& error, std::string_view line) {
  const auto holds = [](std::string_view text, std::string_view part) {
    return text.find(part) != std::string_view::npos;
  };
  if (holds(error.description(), "utf-8")) return "it has another encoding: save the file as UTF-8";
  if (holds(error.description(), "cannot redefine")) return "it stands in the file twice";
  if (holds(line, "=") && !holds(line, "\"") && !holds(line, "'"))
    return R"(that is not TOML, in which a size, a time or a path needs straight quotes, as in "10 GiB")";
  if (holds(line, "\\")) return R"(that is not TOML, whose form is key = "text", with each backslash doubled)";
  return R"(that is not TOML, whose forms are key = "text" and [table])";
}

// Any line may hold a secret, and the parser's description may quote it. So only a setting's own name is shown.
[[noreturn]] void failSyntax(const toml::parse_error& error, std::string_view text,
                             const std::vector<Setting>& settings, const fs::path& file) {
  const toml::source_position place = error.source().begin;
  for (size_t line = 1; line < place.line; ++line) text.remove_prefix(text.find('\n') + 1);
  const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
  const std::string_view name = leafOf(trimmed(line.substr(0, line.find_first_of("=:"))));
  const bool known = std::ranges::any_of(settings, [&](const Setting& each) { return leafOf(each.key) == name; });
  fail(SOL_INVALID, "{}, line {}, column {}: {}{}", file.string(), place.line, place.column,
       known ? fmt::format("{}: ", name) : "", causeOf(error, line));
}

}  // namespace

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

std::string Config::exposedSecret() const {
  const auto isPublic = [](const std::string& path) {
    struct stat status{};
    return stat(path.c_str(), &status) == 0 && (status.st_mode & S_IROTH) != 0;
  };
  const cache::Address& address = remote.address;
  if (!address.password.empty() && passwordFile.empty() && isPublic(file))
    return fmt::format("every user can read the password in {}: move it to a remote.password_file, and change it",
                       file);
  const std::string& key = address.certificateKey.empty() ? address.certificate : address.certificateKey;
  return isPublic(key) ? fmt::format("every user can read the certificate's key in {}: run chmod o-r on it", key) : "";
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
  const std::vector<Setting> settings = settingsOf(config, fs::absolute(file).parent_path());
  try {
    readTable(toml::parse(text), "", settings, file);
  } catch (const toml::parse_error& error) {
    failSyntax(error, text, settings, file);
  }
  config.file = fs::absolute(file);
  cache::Address& address = config.remote.address;
  if (!config.passwordFile.empty()) {
    // With the password elsewhere, a lone name in the URL is the user's.
    if (address.loneName) address.user = address.password;
    address.password = passwordIn(config.passwordFile);
  }
  if (!address.empty() && !address.tls && !(address.caFile + address.certificate).empty())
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
