#include "daemon/messages/json.h"

#include <fmt/chrono.h>
#include <pwd.h>
#include <unistd.h>

namespace sol::daemon {

std::string textOf(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::string dateOf(int64_t timestamp) { return fmt::format("{:%FT%TZ}", fmt::gmtime(timestamp / 1'000'000'000)); }

std::string nameOf(cache::User user) {
  const uid_t uid = user == cache::kOwner ? geteuid() : user;
  passwd account{};
  passwd* found = nullptr;
  std::array<char, 4096> room{};
  getpwuid_r(uid, &account, room.data(), room.size(), &found);
  return found == nullptr ? std::to_string(uid) : account.pw_name;
}

Json headingOf(const cache::Entry& plan, cache::Scope scope) {
  return {{"hash", plan.field("network")},
          {"name", plan.owner(scope)->label.name},
          {"target", plan.field("target")},
          {"threads", std::strtol(plan.field("threads").c_str(), nullptr, 10)}};
}

}  // namespace sol::daemon
