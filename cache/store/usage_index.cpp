#include "cache/store/usage_index.h"

#include <algorithm>
#include <utility>

namespace sol::cache {
namespace {

constexpr std::string_view kEntries = "L";
constexpr std::string_view kClearings = "U";

std::string nameOf(std::string_view prefix, std::string_view rest) { return std::string(prefix).append(rest); }

void add(std::map<Scope, Usage>& usages, const Entry& entry, int sign) {
  const auto addTo = [&](Scope scope) {
    Usage& usage = usages[scope];
    usage = {usage.entries + sign, usage.bytes + sign * entry.bytes};
    if (usage.entries == 0) usages.erase(scope);
  };
  if (!entry.owners.empty()) addTo(std::nullopt);
  for (const Owner& owner : entry.owners) addTo(owner.user);
}

}  // namespace

UsageIndex::UsageIndex(Database& database) : database_(database) { recount(); }

void UsageIndex::recount(const std::function<void()>& before) {
  const std::scoped_lock editing(editing_);
  if (before) before();
  std::map<Scope, Usage> usages;
  forEach(std::nullopt, std::nullopt, [&](const Entry& entry) {
    add(usages, entry, 1);
    return true;
  });
  std::map<User, int64_t> cleared;
  database_.scan(kClearings, "", [&](std::string_view user, std::string_view time) {
    cleared[std::stoul(std::string(user))] = std::stoll(std::string(time));
    return true;
  });
  const std::scoped_lock lock(mutex_);
  usages_ = std::move(usages);
  cleared_ = std::move(cleared);
}

std::optional<Entry> UsageIndex::find(std::string_view id) const {
  const auto bytes = database_.get(nameOf(kEntries, id));
  return bytes ? std::optional(readEntry(id, *bytes)) : std::nullopt;
}

void UsageIndex::forEach(std::optional<Kind> kind, Scope scope, const std::function<bool(const Entry&)>& visit,
                         std::string_view after) const {
  const std::string letter(kind ? 1 : 0, static_cast<char>(kind.value_or(Kind::Plan)));
  after.remove_prefix(std::min(after.size(), letter.size()));
  database_.scan(nameOf(kEntries, letter), after, [&](std::string_view rest, std::string_view bytes) {
    const Entry entry = readEntry(nameOf(letter, rest), bytes);
    return entry.owner(scope) == nullptr || visit(entry);
  });
}

bool UsageIndex::edit(std::string_view id, const std::function<bool(Entry&)>& change,
                      std::optional<std::string> record) {
  const std::scoped_lock editing(editing_);
  const Entry before = find(id).value_or(Entry{std::string(id)});
  Entry after = before;
  if (!change(after)) return false;
  const bool held = !after.owners.empty();
  std::vector<Database::Change> changes{{nameOf(kEntries, id), held ? std::optional(toBytes(after)) : std::nullopt}};
  if (record || !held) changes.push_back({nameOf(kRecords, id), held ? std::move(record) : std::nullopt});
  if (!database_.write(changes)) return false;
  const std::scoped_lock lock(mutex_);
  add(usages_, before, -1);
  add(usages_, after, 1);
  return true;
}

void UsageIndex::touch(const std::string& id, User user) {
  const std::scoped_lock lock(mutex_);
  touched_[{id, user}] = timestamp();
}

void UsageIndex::flush() {
  std::unique_lock lock(mutex_);
  const auto touched = std::exchange(touched_, {});
  lock.unlock();
  for (const auto& use : touched) {
    edit(use.first.first, [&](Entry& entry) {
      const auto owner = std::ranges::find(entry.owners, use.first.second, &Owner::user);
      if (owner == entry.owners.end()) return false;
      owner->used = std::max(owner->used, use.second);
      return true;
    });
  }
}

int64_t UsageIndex::clearedAt(User user) const {
  const std::scoped_lock lock(mutex_);
  const auto found = cleared_.find(user);
  return found == cleared_.end() ? 0 : found->second;
}

void UsageIndex::markCleared(User user) {
  const std::scoped_lock editing(editing_);
  const int64_t now = timestamp();
  database_.write({{nameOf(kClearings, std::to_string(user)), std::to_string(now)}});
  const std::scoped_lock lock(mutex_);
  cleared_[user] = now;
}

Usage UsageIndex::usage(Scope scope) const {
  const std::scoped_lock lock(mutex_);
  const auto found = usages_.find(scope);
  return found == usages_.end() ? Usage() : found->second;
}

std::map<Scope, Usage> UsageIndex::usages() const {
  const std::scoped_lock lock(mutex_);
  return usages_;
}

}  // namespace sol::cache
