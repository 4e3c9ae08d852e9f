#pragma once

#include "cache/store/database.h"
#include "cache/store/entry.h"

namespace sol::cache {

struct Usage {
  uint64_t entries = 0;
  uint64_t bytes = 0;
};

// Who owns which entry, and the totals per user. The index is in the database and only the totals are in memory, so
// memory use does not grow with the store. Thread-safe.
class UsageIndex {
 public:
  // The name of an entry's Record in the database is this prefix and the entry's id.
  static constexpr std::string_view kRecords = "E";

  explicit UsageIndex(Database& database);

  std::optional<Entry> find(std::string_view id) const;
  // In the order of their ids, until `visit` returns false.
  void forEach(std::optional<Kind> kind, Scope scope, const std::function<bool(const Entry&)>& visit,
               std::string_view after = {}) const;

  // Calls `change` on an entry, which has no owners if it is new, and saves it if that returns true. An entry that is
  // left without owners is deleted. Edits are serialized. Returns whether the entry was saved.
  bool edit(std::string_view id, const std::function<bool(Entry&)>& change,
            std::optional<std::string> record = std::nullopt);

  // Notes a use without writing to the disk, until flush().
  void touch(const std::string& id, User user);
  void flush();

  // When the user last cleared the cache; 0 if never.
  int64_t clearedAt(User user) const;
  void markCleared(User user);

  // A shared entry counts in full towards each of its owners.
  Usage usage(Scope scope) const;
  std::map<Scope, Usage> usages() const;
  // Recomputes the totals from the database. `before` runs first, with edits locked out.
  void recount(const std::function<void()>& before = {});

 private:
  Database& database_;
  std::mutex editing_;
  mutable std::mutex mutex_;
  std::map<Scope, Usage> usages_;
  std::map<User, int64_t> cleared_;
  std::map<std::pair<std::string, User>, int64_t> touched_;
};

}  // namespace sol::cache
