#pragma once

#include "cache/ledger.h"

namespace sol::cache {

// In bytes of entries, before compression.
struct Quota {
  uint64_t total = UINT64_MAX;
  uint64_t perUser = UINT64_MAX;
};

// What goes into the store beside a value. All but the last is for plans.
struct Details {
  Label label;
  std::vector<std::string> parts;  // Whoever holds or uses the entry holds or uses these too.
  std::string sketch;
  double seconds = 0;
  std::string recipe;
  bool replaces = false;  // Whether those who hold the entry get this value, as they should a better tuned one.
};

struct Hit {
  std::string id;
  std::string value;
  Label label;
  double seconds;
  std::string recipe;
};

struct Verdict {
  uint64_t whole = 0;
  uint64_t damaged = 0;
};

// The cache. One process has it open, and any thread may call it.
//
// A user holds the entries that they have made or used, and an entry lasts for as long as it is held. Anybody may use
// any entry, but for those made before they last cleared the cache. No user's put() changes another's hit, unless it
// `replaces`.
//
// A damaged entry is a miss. Whatever put() has accepted survives the death of the process, unless the disk is full.
class Store {
 public:
  // Opens the store in `folder`, or makes one. An older format is migrated, and a newer one refused untouched.
  explicit Store(const std::filesystem::path& folder, Quota quota = {});

  // `label` is for an entry that the user did not hold before.
  std::optional<Hit> get(const Key& key, User user, const Label& label = {});
  // Evicts to make room. False if the value was not kept.
  bool put(const Key& key, std::string_view value, User user, const Details& details = {});

  // Only what is held, and without counting as a use.
  std::optional<Entry> find(std::string_view id, Scope scope) const;
  std::optional<Record> read(std::string_view id, Scope scope) const;
  // What was made before this time has been cleared for the user, wherever it is now.
  int64_t horizon(User user) const;
  Ledger& ledger() { return ledger_; }
  const Ledger& ledger() const { return ledger_; }

  // These two return what the scope has let go of.
  Usage clear(Scope scope);
  // Lets go of what was last used before a time, and then of the least recently used, down to `keepBytes`.
  Usage prune(Scope scope, int64_t usedBefore, uint64_t keepBytes);
  // Reads every entry, and drops those that are damaged.
  Verdict verify(Scope scope);

  // Upkeep, for every second or so: saves the times of use, evicts, and recovers from damage or a full disk. True
  // if it has just left damage behind.
  bool tend();

  const Quota& quota() const { return quota_; }
  const Database& database() const { return database_; }

 private:
  std::string idFor(const Key& key, User user) const;
  std::optional<Record> recordOf(std::string_view id) const;
  bool hold(std::string_view id, User user, const Label& label, bool relabel);
  Usage release(Scope scope, int64_t usedBefore, uint64_t keepBytes);
  void evict();
  void migrate();

  const Quota quota_;
  Database database_;
  Ledger ledger_{database_};
  std::mutex releasing_;
};

}  // namespace sol::cache
