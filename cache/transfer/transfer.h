// Exports a store's entries and imports them into another, a batch at a time.
#pragma once

#include "cache/transfer/exported_entry.h"

namespace sol::cache {

struct Batch {
  std::string entries;  // An Exported message; empty after the last.
  unsigned count = 0;
  std::string last;  // The `after` for the next batch.
};

Batch exportBatch(const Store& store, Scope scope, std::string_view after, const Keyring& keyring = {});

struct Imported {
  uint64_t added = 0;
  uint64_t present = 0;  // These stay as they were.
  uint64_t tooLarge = 0;
};

// Rejects the whole batch if it is malformed, or has an entry that the keyring does not trust. An empty keyring accepts
// unsigned entries, and `unverified` accepts any. Entries are machine code, so their source must then be trusted.
Imported importBatch(Store& store, std::string_view entries, const Keyring& keyring = {}, bool unverified = false);

}  // namespace sol::cache
