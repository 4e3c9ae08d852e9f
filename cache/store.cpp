#include "cache/store.h"

#include <algorithm>

#include "cache/format1.h"
#include "sdk/text.h"
#include "sdk/wire.h"

namespace sol::cache {
namespace {

constexpr uint64_t kLedgerBytes = 256;  // Roughly what an entry takes beside its record.
constexpr size_t kLongestName = 256;
constexpr size_t kLongestMiss = 1024;

// Where a user who has cleared the cache keeps a new value while others still hold the old one.
std::string ownId(std::string_view id, User user) { return fmt::format("{}.{}", id, user); }

// Returns whether that changed more than the time of use.
bool addHolder(Entry& entry, User user, const Label& label, bool relabel) {
  const Holder holder{user, timestamp(), {clipped(label.name, kLongestName), clipped(label.miss, kLongestMiss)}};
  const auto found = std::ranges::find(entry.holders, user, &Holder::user);
  if (found == entry.holders.end()) {
    entry.holders.push_back(holder);
    return true;
  }
  if (relabel) *found = holder;
  return relabel;
}

}  // namespace

Store::Store(const std::filesystem::path& folder, Quota quota) : quota_(quota), database_(folder) { migrate(); }

void Store::migrate() {
  for (const auto& kind : kKinds) {
    const std::string prefix(1, static_cast<char>(kind.first));
    database_.scan(prefix, "", [&](std::string_view hash, std::string_view bytes) {
      const OldEntry old = readFormat1(kind.first, bytes);
      return !put(old.key, old.value, kOwner, {.label = {old.name}}) ||
             database_.write({{prefix + std::string(hash), std::nullopt}});
    });
  }
  database_.scan(kFormat1History, "", [&](std::string_view hash, std::string_view) {
    return database_.write({{std::string(kFormat1History).append(hash), std::nullopt}});
  });
}

std::string Store::idFor(const Key& key, User user) const {
  return ledger_.clearedAt(user) != 0 && ledger_.find(ownId(key.id(), user)) ? ownId(key.id(), user) : key.id();
}

std::optional<Record> Store::recordOf(std::string_view id) const {
  const auto bytes = database_.get(std::string(Ledger::kRecords).append(id));
  return bytes ? std::optional(readRecord(*Decoded<wire::Record>(*bytes))) : std::nullopt;
}

std::optional<Entry> Store::find(std::string_view id, Scope scope) const {
  for (const std::string& each : {scope ? ownId(id, *scope) : "", std::string(id)}) {
    std::optional<Entry> entry = ledger_.find(each);
    if (entry && entry->holder(scope) != nullptr) return entry;
  }
  return std::nullopt;
}

std::optional<Record> Store::read(std::string_view id, Scope scope) const {
  const std::optional<Entry> entry = find(id, scope);
  return entry ? recordOf(entry->id) : std::nullopt;
}

int64_t Store::horizon(User user) const { return std::max(ledger_.clearedAt(user), ledger_.clearedAt(kOwner)); }

bool Store::hold(std::string_view id, User user, const Label& label, bool relabel) {
  return ledger_.edit(id,
                      [&](Entry& entry) { return !entry.holders.empty() && addHolder(entry, user, label, relabel); });
}

std::optional<Hit> Store::get(const Key& key, User user, const Label& label) {
  const std::optional<Entry> entry = ledger_.find(idFor(key, user));
  if (!entry) return std::nullopt;
  const Holder* holder = entry->holder(user);
  if (holder == nullptr && entry->made < ledger_.clearedAt(user)) return std::nullopt;
  std::optional<Record> record = recordOf(entry->id);
  if (!record) return std::nullopt;
  if (holder != nullptr) {
    const bool hasOwn = ledger_.clearedAt(user) != 0;
    for (const std::string& part : record->parts) {
      ledger_.touch(part, user);
      if (hasOwn) ledger_.touch(ownId(part, user), user);
    }
    ledger_.touch(entry->id, user);
  } else {
    for (const std::string& part : record->parts) hold(part, user, {}, false);
    hold(entry->id, user, label, false);
  }
  return Hit{entry->id, std::move(record->value), holder != nullptr ? holder->label : label, entry->seconds,
             std::move(record->recipe)};
}

bool Store::put(const Key& key, std::string_view value, User user, const Details& details) {
  std::string record = encode<wire::Record>(
      [&](auto out) { writeRecord(out, {key.fields(), std::string(value), details.parts, details.recipe}); });
  const uint64_t bytes = record.size() + kLedgerBytes;
  if (bytes > (user == kOwner ? quota_.total : std::min(quota_.total, quota_.perUser))) return false;
  for (const std::string& part : details.parts) hold(part, user, {}, false);

  std::string id = idFor(key, user);
  const std::optional<Entry> existing = ledger_.find(id);
  const std::optional<Record> stored = existing ? recordOf(id) : std::nullopt;
  const bool same = stored && stored->value == value && (!details.replaces || stored->recipe == details.recipe);
  const bool heldByOthers = stored && existing->holders.size() > (existing->holder(user) != nullptr ? 1 : 0);
  const bool hidden = stored && existing->holder(user) == nullptr && existing->made < ledger_.clearedAt(user);
  if (hidden && !same) id = ownId(key.id(), user);
  if (details.replaces && heldByOthers && !hidden) {
    for (const Holder& holder : existing->holders) {
      for (const std::string& part : details.parts) hold(part, holder.user, {}, false);
    }
  }
  const auto replace = [&](Entry& entry) {
    entry = {id, bytes, timestamp(), entry.holders, {}, details.sketch, details.seconds};
    if (key.kind() == Kind::Plan) entry.fields = key.fields();
    return addHolder(entry, user, details.label, true);
  };
  const bool joins = same || (heldByOthers && !hidden && !details.replaces);
  const bool kept = (joins && hold(id, user, details.label, true)) || ledger_.edit(id, replace, std::move(record));
  evict();
  return kept;
}

Usage Store::release(Scope scope, int64_t usedBefore, uint64_t keepBytes) {
  struct Use {
    bool precious;  // Tuning records are tiny, and the dearest to make again.
    int64_t used;
    std::string id;
  };
  ledger_.flush();
  std::vector<Use> uses;
  ledger_.forEach(std::nullopt, scope, [&](const Entry& entry) {
    const int64_t used = entry.holder(scope)->used;
    uses.push_back({used >= usedBefore && entry.kind() == Kind::Tuning, used, entry.id});
    return true;
  });
  std::ranges::sort(uses, {}, [](const Use& use) { return std::pair(use.precious, use.used); });

  Usage released;
  for (const Use& use : uses) {
    if (use.used >= usedBefore && ledger_.usage(scope).bytes <= keepBytes) break;
    ledger_.edit(use.id, [&](Entry& entry) {
      if (std::erase_if(entry.holders, [&](const Holder& each) { return !scope || each.user == *scope; }) == 0)
        return false;
      released = {released.entries + 1, released.bytes + entry.bytes};
      return true;
    });
  }
  return released;
}

// Those past their share give way first. Each round frees a tenth more than it must, so that rounds are rare.
void Store::evict() {
  const std::unique_lock releasing(releasing_, std::try_to_lock);
  if (!releasing) return;  // The next tend() makes up for it.
  for (const auto& [scope, usage] : ledger_.usages()) {
    if (scope && scope != kOwner && usage.bytes > quota_.perUser) release(scope, 0, quota_.perUser / 10 * 9);
  }
  if (ledger_.usage(std::nullopt).bytes > quota_.total) release(std::nullopt, 0, quota_.total / 10 * 9);
}

Usage Store::prune(Scope scope, int64_t usedBefore, uint64_t keepBytes) {
  const uint64_t before = ledger_.usage(std::nullopt).bytes;
  std::unique_lock releasing(releasing_);
  const Usage released = release(scope, usedBefore, keepBytes);
  releasing.unlock();
  // Compacting rewrites all that is left, so a little waits until RocksDB comes round to it.
  if (ledger_.usage(std::nullopt).bytes < before / 10 * 9) database_.compact();
  return released;
}

Usage Store::clear(Scope scope) {
  if (scope) {
    ledger_.markCleared(*scope);
    return prune(scope, ledger_.clearedAt(*scope), UINT64_MAX);
  }
  const Usage all = ledger_.usage(scope);
  ledger_.recount([&] { database_.wipe(); });
  ledger_.markCleared(kOwner);
  return all;
}

Verdict Store::verify(Scope scope) {
  Verdict verdict;
  const auto drop = [&](std::string_view id) {
    return ledger_.edit(id, [&](Entry& entry) {
      if (!entry.holders.empty() && recordOf(id)) return false;
      entry.holders.clear();
      return true;
    });
  };
  ledger_.forEach(std::nullopt, scope, [&](const Entry& entry) {
    ++(recordOf(entry.id) || !drop(entry.id) ? verdict.whole : verdict.damaged);
    return true;
  });
  if (scope) return verdict;
  database_.scan(Ledger::kRecords, "", [&](std::string_view id, std::string_view) {
    if (!ledger_.find(id) && drop(id)) ++verdict.damaged;
    return true;
  });
  return verdict;
}

bool Store::tend() {
  const bool salvaged = database_.tend();
  if (salvaged) {
    verify(std::nullopt);
    ledger_.recount();
  }
  ledger_.flush();
  evict();
  return salvaged;
}

}  // namespace sol::cache
