// An entry on its way from one store to another.
#pragma once

#include <span>

#include "cache/store.h"
#include "sdk/signing.h"

namespace sol::cache {

// Whose entries a daemon takes, and how it signs its own.
struct Keyring {
  std::optional<SigningKey> own;
  std::vector<PublicKey> trusted;

  bool empty() const { return !own && trusted.empty(); }
  bool trusts(const PublicKey& key) const;
};

struct Parcel {
  Key key;
  std::string value;
  Details details;
  int64_t made = 0;
  std::string tunedOn;
  // Of one that has been unpacked.
  std::string signer;
  std::string signature;
};

// Nothing if the scope does not hold the entry.
std::optional<Parcel> parcelOf(const Store& store, std::string_view id, Scope scope);

// An Exported message, with each entry signed if the keyring has a key of its own.
std::string pack(std::span<const Parcel> parcels, const Keyring& keyring);
// Fails if any is malformed.
std::vector<Parcel> unpack(std::string_view message);

// Why the keyring does not vouch for it, as in "is not signed". Empty if it does.
std::string distrustOf(const Parcel& parcel, const Keyring& keyring);

}  // namespace sol::cache
