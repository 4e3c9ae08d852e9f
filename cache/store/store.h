#pragma once

#include "cache/store/usage_index.h"

namespace sol::cache {

// In bytes of entries, before compression.
struct Quota {
  uint64_t total = UINT64_MAX;
  uint64_t perUser = UINT64_MAX;
};

// What the store keeps beside a value. All fields but `replaces` are for plans.
struct Details {
  Label label;
  std::vector<std::string> parts;  // Ids of entries that are owned and used along with this one.
  std::string sketch;
  double seconds = 0;
  std::string recipe;
  bool replaces = false;  // Whether the value replaces the current owners' too, as a better tuned one should.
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

// The local cache. One process has it open, and any thread may call it.
//
// A user owns the entries that they have made or used, and an entry lasts for as long as it has an owner. Anybody may
// use any entry, except those made before they last cleared the cache. One user's put() never changes what another
// gets, unless it sets `replaces`.
//
// A damaged entry is a miss. Whatever put() has accepted survives the death of the process, unless the disk is full.
class Store {
 public:
  // Opens the store in `folder`, or makes one. One of a newer format is refused untouched.
  explicit Store(const std::filesystem::path& folder, Quota quota = {});

  // A hit makes the user an owner. `label` applies only if they were not one before.
  std::optional<Hit> get(const Key& key, User user, const Label& label = {});
  // Evicts to make room. False if the value was not kept.
  bool put(const Key& key, std::string_view value, User user, const Details& details = {});

  // Both see only the entries that the scope owns, and do not count as a use.
  std::optional<Entry> find(std::string_view id, Scope scope) const;
  std::optional<Record> read(std::string_view id, Scope scope) const;
  // Entries made before this time count as cleared for the user, in the remote tier too.
  int64_t horizon(User user) const;
  UsageIndex& usageIndex() { return usageIndex_; }
  const UsageIndex& usageIndex() const { return usageIndex_; }

  // Releases all of the scope's entries. Like prune(), it returns how much was released.
  Usage clear(Scope scope);
  // Releases the entries last used before `usedBefore`, and then the least recently used, down to `keepBytes`.
  Usage prune(Scope scope, int64_t usedBefore, uint64_t keepBytes);
  // Reads every entry, and drops those that are damaged.
  Verdict verify(Scope scope);

  // Maintenance, to be called about once a second: saves the times of use, evicts, and recovers from damage or a full
  // disk. True if it has just salvaged a damaged database.
  bool tend();

  const Quota& quota() const { return quota_; }
  const Database& database() const { return database_; }

 private:
  std::string idFor(const Key& key, User user) const;
  std::optional<Record> recordOf(std::string_view id) const;
  bool hold(std::string_view id, User user, const Label& label, bool relabel);
  Usage release(Scope scope, int64_t usedBefore, uint64_t keepBytes);
  void evict();

  const Quota quota_;
  Database database_;
  UsageIndex usageIndex_{database_};
  std::mutex releasing_;
};

}  // namespace sol::cache
