// Cache entries in the signed form that travels between stores.
#pragma once

#include <span>

#include "cache/store/store.h"
#include "support/crypto/signing.h"

namespace sol::cache {

// The key that a daemon signs its entries with, and the keys whose entries it accepts.
struct Keyring {
  std::optional<SigningKey> own;
  std::vector<PublicKey> trusted;

  bool empty() const { return !own && trusted.empty(); }
  bool trusts(const PublicKey& key) const;
};

struct ExportedEntry {
  Key key;
  std::string value;
  Details details;
  int64_t made = 0;
  std::string tunedOn;
  // Only unpack() sets the signer and the signature.
  std::string signer;
  std::string signature;
};

// Nothing if the scope does not own the entry.
std::optional<ExportedEntry> exportedEntryOf(const Store& store, std::string_view id, Scope scope);

// An Exported message, with each entry signed if the keyring has a key of its own.
std::string pack(std::span<const ExportedEntry> exports, const Keyring& keyring);
// Fails if any is malformed.
std::vector<ExportedEntry> unpack(std::string_view message);

// Why the keyring does not trust the entry, such as "is not signed". Empty if it does.
std::string distrustOf(const ExportedEntry& exported, const Keyring& keyring);

}  // namespace sol::cache
