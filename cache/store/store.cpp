#include "cache/store/store.h"

#include <algorithm>

#include "sdk/wire.h"
#include "support/text/text.h"

namespace sol::cache {
namespace {

constexpr uint64_t kUsageIndexBytes = 256;  // Roughly what an entry takes beside its record.
constexpr size_t kLongestName = 256;
constexpr size_t kLongestMiss = 1024;

// Where a user who has cleared the cache keeps a new value while others still hold the old one.
std::string ownId(std::string_view id, User user) { return fmt::format("{}.{}", id, user); }

// Returns whether that changed more than the time of use.
bool addOwner(Entry& entry, User user, const Label& label, bool relabel) {
  const Owner owner{user, timestamp(), {clipped(label.name, kLongestName), clipped(label.miss, kLongestMiss)}};
  const auto found = std::ranges::find(entry.owners, user, &Owner::user);
  if (found == entry.owners.end()) {
    entry.owners.push_back(owner);
    return true;
  }
  if (relabel) *found = owner;
  return relabel;
}

}  // namespace

Store::Store(const std::filesystem::path& folder, Quota quota) : quota_(quota), database_(folder) {}

std::string Store::idFor(const Key& key, User user) const {
  return usageIndex_.clearedAt(user) != 0 && usageIndex_.find(ownId(key.id(), user)) ? ownId(key.id(), user) : key.id();
}

std::optional<Record> Store::recordOf(std::string_view id) const {
  const auto bytes = database_.get(std::string(UsageIndex::kRecords).append(id));
  return bytes ? std::optional(readRecord(*Decoded<wire::Record>(*bytes))) : std::nullopt;
}

std::optional<Entry> Store::find(std::string_view id, Scope scope) const {
  for (const std::string& each : {scope ? ownId(id, *scope) : "", std::string(id)}) {
    std::optional<Entry> entry = usageIndex_.find(each);
    if (entry && entry->owner(scope) != nullptr) return entry;
  }
  return std::nullopt;
}

std::optional<Record> Store::read(std::string_view id, Scope scope) const {
  const std::optional<Entry> entry = find(id, scope);
  return entry ? recordOf(entry->id) : std::nullopt;
}

int64_t Store::horizon(User user) const { return std::max(usageIndex_.clearedAt(user), usageIndex_.clearedAt(kOwner)); }

bool Store::hold(std::string_view id, User user, const Label& label, bool relabel) {
  return usageIndex_.edit(id,
                          [&](Entry& entry) { return !entry.owners.empty() && addOwner(entry, user, label, relabel); });
}

std::optional<Hit> Store::get(const Key& key, User user, const Label& label) {
  const std::optional<Entry> entry = usageIndex_.find(idFor(key, user));
  if (!entry) return std::nullopt;
  const Owner* owner = entry->owner(user);
  if (owner == nullptr && entry->made < usageIndex_.clearedAt(user)) return std::nullopt;
  std::optional<Record> record = recordOf(entry->id);
  if (!record) return std::nullopt;
  if (owner != nullptr) {
    const bool hasOwn = usageIndex_.clearedAt(user) != 0;
    for (const std::string& part : record->parts) {
      usageIndex_.touch(part, user);
      if (hasOwn) usageIndex_.touch(ownId(part, user), user);
    }
    usageIndex_.touch(entry->id, user);
  } else {
    for (const std::string& part : record->parts) hold(part, user, {}, false);
    hold(entry->id, user, label, false);
  }
  return Hit{entry->id, std::move(record->value), owner != nullptr ? owner->label : label, entry->seconds,
             std::move(record->recipe)};
}

bool Store::put(const Key& key, std::string_view value, User user, const Details& details) {
  std::string record = encode<wire::Record>(
      [&](auto out) { writeRecord(out, {key.fields(), std::string(value), details.parts, details.recipe}); });
  const uint64_t bytes = record.size() + kUsageIndexBytes;
  if (bytes > (user == kOwner ? quota_.total : std::min(quota_.total, quota_.perUser))) return false;
  for (const std::string& part : details.parts) hold(part, user, {}, false);

  std::string id = idFor(key, user);
  const std::optional<Entry> existing = usageIndex_.find(id);
  const std::optional<Record> stored = existing ? recordOf(id) : std::nullopt;
  const bool same = stored && stored->value == value && (!details.replaces || stored->recipe == details.recipe);
  const bool heldByOthers = stored && existing->owners.size() > (existing->owner(user) != nullptr ? 1 : 0);
  const bool hidden = stored && existing->owner(user) == nullptr && existing->made < usageIndex_.clearedAt(user);
  if (hidden && !same) id = ownId(key.id(), user);
  if (details.replaces && heldByOthers && !hidden) {
    for (const Owner& owner : existing->owners) {
      for (const std::string& part : details.parts) hold(part, owner.user, {}, false);
    }
  }
  const auto replace = [&](Entry& entry) {
    entry = {id, bytes, timestamp(), entry.owners, {}, details.sketch, details.seconds};
    if (key.kind() == Kind::Plan) entry.fields = key.fields();
    return addOwner(entry, user, details.label, true);
  };
  const bool joins = same || (heldByOthers && !hidden && !details.replaces);
  const bool kept = (joins && hold(id, user, details.label, true)) || usageIndex_.edit(id, replace, std::move(record));
  evict();
  return kept;
}

Usage Store::release(Scope scope, int64_t usedBefore, uint64_t keepBytes) {
  struct Use {
    bool precious;  // Tuning records are tiny, and the most expensive to make again.
    int64_t used;
    std::string id;
  };
  usageIndex_.flush();
  std::vector<Use> uses;
  usageIndex_.forEach(std::nullopt, scope, [&](const Entry& entry) {
    const int64_t used = entry.owner(scope)->used;
    uses.push_back({used >= usedBefore && entry.kind() == Kind::Tuning, used, entry.id});
    return true;
  });
  std::ranges::sort(uses, {}, [](const Use& use) { return std::pair(use.precious, use.used); });

  Usage released;
  for (const Use& use : uses) {
    if (use.used >= usedBefore && usageIndex_.usage(scope).bytes <= keepBytes) break;
    usageIndex_.edit(use.id, [&](Entry& entry) {
      if (std::erase_if(entry.owners, [&](const Owner& each) { return !scope || each.user == *scope; }) == 0)
        return false;
      released = {released.entries + 1, released.bytes + entry.bytes};
      return true;
    });
  }
  return released;
}

// Users over their quota lose entries first. Each round evicts down to 90% of the limit, so that rounds are rare.
void Store::evict() {
  const std::unique_lock releasing(releasing_, std::try_to_lock);
  if (!releasing) return;  // The next tend() makes up for it.
  for (const auto& [scope, usage] : usageIndex_.usages()) {
    if (scope && scope != kOwner && usage.bytes > quota_.perUser) release(scope, 0, quota_.perUser / 10 * 9);
  }
  if (usageIndex_.usage(std::nullopt).bytes > quota_.total) release(std::nullopt, 0, quota_.total / 10 * 9);
}

Usage Store::prune(Scope scope, int64_t usedBefore, uint64_t keepBytes) {
  const uint64_t before = usageIndex_.usage(std::nullopt).bytes;
  std::unique_lock releasing(releasing_);
  const Usage released = release(scope, usedBefore, keepBytes);
  releasing.unlock();
  // Compaction rewrites all that is left, so after a small prune it is left to RocksDB.
  if (usageIndex_.usage(std::nullopt).bytes < before / 10 * 9) database_.compact();
  return released;
}

Usage Store::clear(Scope scope) {
  if (scope) {
    usageIndex_.markCleared(*scope);
    return prune(scope, usageIndex_.clearedAt(*scope), UINT64_MAX);
  }
  const Usage all = usageIndex_.usage(scope);
  usageIndex_.recount([&] { database_.wipe(); });
  usageIndex_.markCleared(kOwner);
  return all;
}

Verdict Store::verify(Scope scope) {
  Verdict verdict;
  const auto drop = [&](std::string_view id) {
    return usageIndex_.edit(id, [&](Entry& entry) {
      if (!entry.owners.empty() && recordOf(id)) return false;
      entry.owners.clear();
      return true;
    });
  };
  usageIndex_.forEach(std::nullopt, scope, [&](const Entry& entry) {
    uint64_t& count = recordOf(entry.id) || !drop(entry.id) ? verdict.whole : verdict.damaged;
    ++count;
    return true;
  });
  if (scope) return verdict;
  database_.scan(UsageIndex::kRecords, "", [&](std::string_view id, std::string_view) {
    if (!usageIndex_.find(id) && drop(id)) ++verdict.damaged;
    return true;
  });
  return verdict;
}

bool Store::tend() {
  const bool salvaged = database_.tend();
  if (salvaged) {
    verify(std::nullopt);
    usageIndex_.recount();
  }
  usageIndex_.flush();
  evict();
  return salvaged;
}

}  // namespace sol::cache
