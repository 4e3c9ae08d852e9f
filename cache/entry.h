// What the store knows of an entry, and how it writes that down.
#pragma once

#include <cstdint>
#include <optional>

#include "cache/key.h"
#include "cache/records.capnp.h"

namespace sol::cache {

// A uid, or kOwner.
using User = uint32_t;
// The one user of a private store. In a shared one it holds what was imported, and has no share to keep to.
inline constexpr User kOwner = UINT32_MAX;

// One user's entries, or without one, everybody's.
using Scope = std::optional<User>;

// Nanoseconds since 1970. Each call returns a later time than the one before.
int64_t timestamp();

// One user's words for a plan, which no other user sees.
struct Label {
  std::string name;
  std::string miss;
};

struct Holder {
  User user;
  int64_t used;
  Label label;
};

// An entry without its value. It lasts for as long as it has a holder.
struct Entry {
  std::string id;
  uint64_t bytes = 0;
  int64_t made = 0;
  std::vector<Holder> holders;
  // Of a plan: its key's, something to compare it with others by, and the time that it took to make.
  Fields fields;
  std::string sketch;
  double seconds = 0;

  Kind kind() const { return static_cast<Kind>(id.front()); }
  std::string field(std::string_view label) const { return valueOf(fields, label); }
  // For everybody, the one who used it last. Null if there is none.
  const Holder* holder(Scope scope) const;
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
