// A cache entry's metadata, and its serialization.
#pragma once

#include <cstdint>
#include <optional>

#include "cache/store/key.h"
#include "cache/store/records.capnp.h"

namespace sol::cache {

// A uid, or kOwner.
using User = uint32_t;
// The only user of a private store. In a shared store it owns the imported entries, and has no per-user quota.
inline constexpr User kOwner = UINT32_MAX;

// Selects one user's entries, or everybody's if it is nullopt.
using Scope = std::optional<User>;

// Nanoseconds since 1970. Each call returns a later time than the one before.
int64_t timestamp();

// One user's name for a plan, and why it missed the cache. No other user sees them.
struct Label {
  std::string name;
  std::string miss;
};

struct Owner {
  User user;
  int64_t used;
  Label label;
};

// An entry without its value. It lasts for as long as it has an owner.
struct Entry {
  std::string id;
  uint64_t bytes = 0;
  int64_t made = 0;
  std::vector<Owner> owners;
  // Only for plans: the key's fields, a fingerprint for finding similar plans, and the time that it took to make.
  Fields fields;
  std::string sketch;
  double seconds = 0;

  Kind kind() const { return static_cast<Kind>(id.front()); }
  std::string field(std::string_view label) const { return valueOf(fields, label); }
  // The scope's owner, or in the scope of all users the most recent one. Null if there is none.
  const Owner* owner(Scope scope) const;
};

struct Record {
  Fields fields;
  std::string value;
  std::vector<std::string> parts;  // The ids of the entries that it was made from.
  std::string recipe;
};

std::string toBytes(const Entry& entry);
Entry readEntry(std::string_view id, std::string_view bytes);

void writeRecord(wire::Record::Builder out, const Record& record);
Record readRecord(wire::Record::Reader in);

}  // namespace sol::cache
