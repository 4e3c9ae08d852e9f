#include "cache/transfer.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "sdk/digest.h"
#include "sdk/schemas/device.capnp.h"
#include "sdk/schemas/plan.capnp.h"
#include "sdk/wire.h"

namespace sol::cache {
namespace {

constexpr uint64_t kBatchBytes = 1U << 20U;
constexpr int kMostNesting = 16;

bool isDigest(std::string_view text) {
  return text.size() == kDigestDigits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

// Null for anything else, and for what is nested so deeply that printing it could overflow the stack.
nlohmann::json objectIn(std::string_view text) {
  int deepest = 0;
  const auto shallow = [&](int depth, auto, const auto&) {
    return (deepest = std::max(deepest, depth)) <= kMostNesting;
  };
  nlohmann::json json = nlohmann::json::parse(text, shallow, false);
  return json.is_object() && deepest <= kMostNesting ? json : nlohmann::json();
}

// Whether the code that reads an entry of this kind can.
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

}  // namespace

Batch exportBatch(const Store& store, Scope scope, std::string_view after) {
  std::vector<std::pair<Entry, Record>> found;
  uint64_t bytes = 0;
  const auto collect = [&](const Entry& entry) {
    if (!found.empty() && bytes + entry.bytes > kBatchBytes) return false;
    if (std::optional<Record> record = store.read(entry.id, scope)) found.emplace_back(entry, std::move(*record));
    bytes += entry.bytes;
    return true;
  };
  store.ledger().forEach(std::nullopt, scope, collect, after);
  if (found.empty()) return {};
  std::string entries = encode<wire::Exported>([&](auto out) {
    auto list = out.initEntries(found.size());
    for (unsigned i = 0; i < found.size(); ++i) {
      const auto& [entry, record] = found[i];
      list[i].setKind(static_cast<uint8_t>(entry.kind()));
      writeRecord(list[i].initRecord(), record);
      list[i].setName(entry.holder(scope)->label.name);
      list[i].setSketch(entry.sketch);
      list[i].setSeconds(entry.seconds);
    }
  });
  return {std::move(entries), static_cast<unsigned>(found.size()), found.back().first.id};
}

Imported importBatch(Store& store, std::string_view entries) {
  struct Arrival {
    Key key;
    std::string value;
    Details details;
  };
  const Decoded<wire::Exported> batch(entries);
  // Pointers may overlap, so that a few bytes stand for many.
  if (batch->totalSize().wordCount * sizeof(capnp::word) > entries.size()) fail(SOL_INVALID, "the batch is malformed");
  std::vector<Arrival> arrivals;
  for (const auto entry : batch->getEntries()) {
    const auto kind = static_cast<Kind>(entry.getKind());
    const auto in = entry.getRecord();
    const bool plausible = in.getFields().size() <= 64 && in.getParts().size() <= entries.size() / kDigestDigits;
    Record record = plausible ? readRecord(in) : Record();
    const bool timed = entry.getSeconds() >= 0 && entry.getSeconds() < 1e9;
    if (!timed || !isWellFormed(kind, record)) {
      fail(SOL_INVALID, "entry {} of the batch is malformed", arrivals.size());
    }
    arrivals.push_back({Key(kind, std::move(record.fields)),
                        std::move(record.value),
                        {{entry.getName(), "it was imported"},
                         std::move(record.parts),
                         entry.getSketch(),
                         entry.getSeconds(),
                         std::move(record.recipe)}});
  }
  Imported imported;
  for (const auto& [key, value, details] : arrivals) {
    ++(store.read(key.id(), std::nullopt)       ? imported.present
       : store.put(key, value, kOwner, details) ? imported.added
                                                : imported.tooLarge);
  }
  return imported;
}

}  // namespace sol::cache
