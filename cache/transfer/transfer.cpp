#include "cache/transfer/transfer.h"

#include "sdk/error.h"

namespace sol::cache {

Batch exportBatch(const Store& store, Scope scope, std::string_view after, const Keyring& keyring) {
  constexpr uint64_t kBatchBytes = 1U << 20U;
  std::vector<ExportedEntry> found;
  std::string last;
  uint64_t bytes = 0;
  const auto collect = [&](const Entry& entry) {
    if (!found.empty() && bytes + entry.bytes > kBatchBytes) return false;
    if (std::optional<ExportedEntry> exported = exportedEntryOf(store, entry.id, scope))
      found.push_back(std::move(*exported));
    last = entry.id;
    bytes += entry.bytes;
    return true;
  };
  store.usageIndex().forEach(std::nullopt, scope, collect, after);
  if (found.empty()) return {};
  return {pack(found, keyring), static_cast<unsigned>(found.size()), last};
}

Imported importBatch(Store& store, std::string_view entries, const Keyring& keyring, bool unverified) {
  std::vector<ExportedEntry> exports = unpack(entries);
  for (const ExportedEntry& exported : exports) {
    if (unverified || (keyring.empty() && exported.signer.empty())) continue;
    if (const std::string cause = distrustOf(exported, keyring); !cause.empty())
      fail(SOL_INVALID, "an entry {}; --unverified takes a file that you trust all the same", cause);
  }
  Imported imported;
  for (ExportedEntry& exported : exports) {
    exported.details.label.miss = "it was imported";
    if (store.read(exported.key.id(), std::nullopt)) {
      ++imported.present;
    } else if (store.put(exported.key, exported.value, kOwner, exported.details)) {
      ++imported.added;
    } else {
      ++imported.tooLarge;
    }
  }
  return imported;
}

}  // namespace sol::cache
