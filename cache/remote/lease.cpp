#include "cache/remote/lease.h"

#include <condition_variable>
#include <random>

namespace sol::cache {
namespace {

// A lease outlasts two renewals that fail.
constexpr double kRenewalsInTerm = 3.5;

std::string termOf(const RemoteTier& tier) { return fmt::format("{:.0f}", 1000 * tier.settings().leaseSeconds); }

// A token starts with its owner's public key.
bool isOfTrustedKey(std::string_view token, const Keyring& keyring) {
  try {
    return keyring.trusts(PublicKey::parse(token.substr(0, token.find(' '))));
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

// The check and the deletion are two commands, and not a script, so that the server's ACL need not allow scripts.
Lease::~Lease() {
  if (!held()) return;
  renewing_ = {};
  std::string ignored;
  const auto answers = tier_.ask({{"GET", name_}}, ignored, true);
  if (answers && answers->front().value == token_) tier_.ask({{"DEL", name_}}, ignored, true);
}

Link::Command Lease::taking() const { return {"SET", name_, token_, "NX", "PX", termOf(tier_)}; }

std::optional<std::string> Lease::claim(std::string& trouble) {
  std::vector<Link::Command> commands{{"GET", name_}};
  if (const auto& own = tier_.keyring().own; own && tier_.writes()) {
    std::random_device random;
    token_ = fmt::format("{} {:08x}{:08x}", own->publicKey().text(), random(), random());
    commands.insert(commands.begin(), taking());
  }
  const auto answers = tier_.ask(commands, trouble);
  if (!answers) return std::nullopt;
  const std::optional<std::string>& owner = answers->back().value;
  if (tier_.writes() && (answers->front().value || owner == token_)) {
    renewing_ = std::jthread([this](const std::stop_token& stop) { renew(stop); });
    return std::nullopt;
  }
  return owner && isOfTrustedKey(*owner, tier_.keyring()) ? owner : std::nullopt;
}

bool Lease::isWith(const std::string& token, std::string& trouble) const {
  const auto answers = tier_.ask({{"GET", name_}}, trouble);
  return answers && answers->front().value == token;
}

void Lease::renew(const std::stop_token& stop) const {
  const std::chrono::duration<double> pause(tier_.settings().leaseSeconds / kRenewalsInTerm);
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any never;
  while (!never.wait_for(lock, stop, pause, [&] { return stop.stop_requested(); })) {
    // If the server has evicted it, or has been restarted, it is taken again.
    std::string ignored;
    const auto answers = tier_.ask({taking(), {"GET", name_}}, ignored, true);
    if (answers && answers->back().value == token_) tier_.ask({{"PEXPIRE", name_, termOf(tier_)}}, ignored, true);
  }
}

}  // namespace sol::cache
