#include "cache/transfer.h"

#include "sdk/error.h"

namespace sol::cache {
namespace {

constexpr uint64_t kBatchBytes = 1U << 20U;

}  // namespace

Batch exportBatch(const Store& store, Scope scope, std::string_view after, const Keyring& keyring) {
  std::vector<Parcel> found;
  std::string last;
  uint64_t bytes = 0;
  const auto collect = [&](const Entry& entry) {
    if (!found.empty() && bytes + entry.bytes > kBatchBytes) return false;
    if (std::optional<Parcel> parcel = parcelOf(store, entry.id, scope)) found.push_back(std::move(*parcel));
    last = entry.id;
    bytes += entry.bytes;
    return true;
  };
  store.ledger().forEach(std::nullopt, scope, collect, after);
  if (found.empty()) return {};
  return {pack(found, keyring), static_cast<unsigned>(found.size()), last};
}

Imported importBatch(Store& store, std::string_view entries, const Keyring& keyring, bool unverified) {
  std::vector<Parcel> parcels = unpack(entries);
  for (const Parcel& parcel : parcels) {
    if (unverified || (keyring.empty() && parcel.signer.empty())) continue;
    if (const std::string cause = distrustOf(parcel, keyring); !cause.empty())
      fail(SOL_INVALID, "an entry {}; --unverified takes a file that you trust all the same", cause);
  }
  Imported imported;
  for (Parcel& parcel : parcels) {
    parcel.details.label.miss = "it was imported";
    ++(store.read(parcel.key.id(), std::nullopt)                     ? imported.present
       : store.put(parcel.key, parcel.value, kOwner, parcel.details) ? imported.added
                                                                     : imported.tooLarge);
  }
  return imported;
}

}  // namespace sol::cache
