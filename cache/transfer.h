// Entries out of one store and into another, a batch at a time.
#pragma once

#include "cache/parcel.h"

namespace sol::cache {

struct Batch {
  std::string entries;  // An Exported message; empty after the last.
  unsigned count = 0;
  std::string last;  // Where the next batch goes on.
};

Batch exportBatch(const Store& store, Scope scope, std::string_view after, const Keyring& keyring = {});

struct Imported {
  uint64_t added = 0;
  uint64_t present = 0;  // These stay as they were.
  uint64_t tooLarge = 0;
};

// Takes nothing of a batch that is malformed, or that has an entry which the keyring does not vouch for. An empty
// keyring takes what is not signed, and `unverified` anything: that is machine code, so its source must be trusted.
Imported importBatch(Store& store, std::string_view entries, const Keyring& keyring = {}, bool unverified = false);

}  // namespace sol::cache
