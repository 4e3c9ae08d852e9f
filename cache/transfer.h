// Entries out of one store and into another, a batch at a time.
#pragma once

#include "cache/store.h"

namespace sol::cache {

struct Batch {
  std::string entries;  // An Exported message; empty after the last.
  unsigned count = 0;
  std::string last;  // Where the next batch goes on.
};

Batch exportBatch(const Store& store, Scope scope, std::string_view after);

struct Imported {
  uint64_t added = 0;
  uint64_t present = 0;  // These stay as they were.
  uint64_t tooLarge = 0;
};

// Takes nothing of a malformed batch. What it takes is machine code, so its source must be trusted.
Imported importBatch(Store& store, std::string_view entries);

}  // namespace sol::cache
