#include "cache/transfer/exported_entry.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>

#include "sdk/schemas/device.capnp.h"
#include "sdk/schemas/plan.capnp.h"
#include "sdk/wire.h"
#include "support/crypto/digest.h"

namespace sol::cache {
namespace {

constexpr int kMostNesting = 16;

bool isDigest(std::string_view text) {
  return text.size() == kDigestDigits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

// Parses a JSON object. Null for anything else, or if it is nested so deeply that printing it could overflow the stack.
nlohmann::json objectIn(std::string_view text) {
  int deepest = 0;
  const auto shallow = [&](int depth, auto, const auto&) {
    return (deepest = std::max(deepest, depth)) <= kMostNesting;
  };
  nlohmann::json json = nlohmann::json::parse(text, shallow, false);
  return json.is_object() && deepest <= kMostNesting ? json : nlohmann::json();
}

// Whether the record can be parsed as an entry of this kind.
bool isWellFormed(Kind kind, const Record& record) {
  switch (kind) {
    case Kind::Request: return isDigest(record.value);
    case Kind::Network: return isDigest(valueOf(record.fields, "network"));
    case Kind::Plan: {
      const Decoded<wire::Executable> plan(record.value);
      plan->totalSize();
      const std::string_view notes = viewOf(plan->getNotes());
      return isDigest(valueOf(record.fields, "network")) && (notes.empty() || objectIn(notes).is_object());
    }
    case Kind::Kernel: Decoded<wire::KernelObject>(record.value)->totalSize(); return true;
    case Kind::Tuning: {
      const nlohmann::json json = objectIn(record.value);
      return json.contains("winner") && json.at("winner").is_string();
    }
  }
  return false;
}

// The bytes that are signed: the entry's key and all of its content. docs/formats.md specifies them.
std::string statementOf(const ExportedEntry& exported) {
  const Details& details = exported.details;
  std::string text = "SOL cache entry 1\n";
  const auto add = [&](std::string_view item) { text += fmt::format("{}:{}", item.size(), item); };
  for (const std::string& item :
       {exported.key.id(), exported.tunedOn, digest(exported.value), digest(details.recipe), details.label.name,
        details.sketch, std::to_string(std::bit_cast<uint64_t>(details.seconds)), std::to_string(exported.made)}) {
    add(item);
  }
  std::ranges::for_each(details.parts, add);
  return text;
}

}  // namespace

bool Keyring::trusts(const PublicKey& key) const {
  return (own && own->publicKey() == key) || std::ranges::find(trusted, key) != trusted.end();
}

std::optional<ExportedEntry> exportedEntryOf(const Store& store, std::string_view id, Scope scope) {
  const std::optional<Entry> entry = store.find(id, scope);
  std::optional<Record> record = store.read(id, scope);
  if (!entry || !record) return std::nullopt;
  return ExportedEntry{Key(entry->kind(), std::move(record->fields)),
                       std::move(record->value),
                       {{entry->owner(scope)->label.name},
                        std::move(record->parts),
                        entry->sketch,
                        entry->seconds,
                        std::move(record->recipe)},
                       entry->made};
}

std::string pack(std::span<const ExportedEntry> exports, const Keyring& keyring) {
  return encode<wire::Exported>([&](auto message) {
    auto list = message.initEntries(exports.size());
    for (unsigned i = 0; const ExportedEntry& exported : exports) {
      auto out = list[i++];
      const Details& details = exported.details;
      out.setKind(static_cast<uint8_t>(exported.key.kind()));
      writeRecord(out.initRecord(), {exported.key.fields(), exported.value, details.parts, details.recipe});
      out.setName(details.label.name);
      out.setSketch(details.sketch);
      out.setSeconds(details.seconds);
      out.setMade(exported.made);
      if (!exported.tunedOn.empty()) out.setTunedOn(exported.tunedOn);
      if (!keyring.own) continue;
      const auto& signer = keyring.own->publicKey().bytes;
      out.setSigner({signer.data(), signer.size()});
      out.setSignature(dataOf(keyring.own->sign(statementOf(exported))));
    }
  });
}

std::vector<ExportedEntry> unpack(std::string_view message) {
  const Decoded<wire::Exported> batch(message);
  // Pointers may overlap, so that a few bytes stand for many.
  if (batch->totalSize().wordCount * sizeof(capnp::word) > message.size()) fail(SOL_INVALID, "the batch is malformed");
  std::vector<ExportedEntry> exports;
  for (const auto entry : batch->getEntries()) {
    const auto kind = static_cast<Kind>(entry.getKind());
    const auto in = entry.getRecord();
    const bool plausible = in.getFields().size() <= 64 && in.getParts().size() <= message.size() / kDigestDigits;
    Record record = plausible ? readRecord(in) : Record();
    const bool timed = entry.getSeconds() >= 0 && entry.getSeconds() < 1e9;
    if (!timed || !isWellFormed(kind, record)) fail(SOL_INVALID, "entry {} of the batch is malformed", exports.size());
    exports.push_back(
        {Key(kind, std::move(record.fields)),
         std::move(record.value),
         {{entry.getName()}, std::move(record.parts), entry.getSketch(), entry.getSeconds(), std::move(record.recipe)},
         entry.getMade(),
         entry.getTunedOn(),
         std::string(viewOf(entry.getSigner())),
         std::string(viewOf(entry.getSignature()))});
  }
  return exports;
}

std::string distrustOf(const ExportedEntry& exported, const Keyring& keyring) {
  PublicKey signer;
  if (exported.signer.size() != signer.bytes.size()) return "is not signed";
  std::ranges::copy(exported.signer, signer.bytes.begin());
  if (!signer.hasSigned(statementOf(exported), exported.signature)) return "has been altered since it was signed";
  return keyring.trusts(signer) ? "" : fmt::format("is signed by {}, which remote.trusted_keys lacks", signer.text());
}

}  // namespace sol::cache
