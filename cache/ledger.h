#pragma once

#include "cache/database.h"
#include "cache/entry.h"

namespace sol::cache {

struct Usage {
  uint64_t entries = 0;
  uint64_t bytes = 0;
};

// Who holds which entry, and what that adds up to. It lives in the database, and only the sums are in memory, so a
// large store costs no more than a small one. Any thread may call it.
class Ledger {
 public:
  // An entry's record is the database's value of this name and the id.
  static constexpr std::string_view kRecords = "E";

  explicit Ledger(Database& database);

  std::optional<Entry> find(std::string_view id) const;
  // In the order of their ids, until `visit` returns false.
  void forEach(std::optional<Kind> kind, Scope scope, const std::function<bool(const Entry&)>& visit,
               std::string_view after = {}) const;

  // Has `change` edit an entry, which has no holders if it is new, and saves it unless that returns false. An entry
  // that is left without holders is deleted. Edits take turns. Returns whether it was saved.
  bool edit(std::string_view id, const std::function<bool(Entry&)>& change,
            std::optional<std::string> record = std::nullopt);

  // Notes a use without writing to the disk, until flush().
  void touch(const std::string& id, User user);
  void flush();

  // When the user last cleared the cache; 0 if never.
  int64_t clearedAt(User user) const;
  void markCleared(User user);

  // Each holder counts the whole of an entry.
  Usage usage(Scope scope) const;
  std::map<Scope, Usage> usages() const;
  // Reads the sums from the database again, after `before` has had it to itself.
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
