#include "cache/store/siblings.h"

#include <algorithm>
#include <regex>

#include "sdk/wire.h"

namespace sol::cache {
namespace {

namespace fs = std::filesystem;

constexpr auto kUnusedFor = std::chrono::days(30);
// Reading them delays the daemon's start, and a cluster has many. Each has already imported the older ones' records.
constexpr size_t kMostRead = 16;

struct Sibling {
  fs::path folder;
  std::string host;
  fs::file_time_type used;
};

std::optional<std::string> hostOf(const fs::path& folder) {
  const std::string name = folder.filename();
  std::smatch parts;
  return std::regex_match(name, parts, std::regex("sol-(.*)-[0-9a-f]{8}")) ? std::optional(parts.str(1)) : std::nullopt;
}

// Nothing for a folder without a database, and for one that cannot be read, as another user's.
std::optional<fs::file_time_type> lastWriteIn(const fs::path& folder) try {
  std::optional<fs::file_time_type> latest;
  for (const fs::path& database : databasesIn(folder)) {
    latest = std::max(latest, std::optional(fs::last_write_time(database)));
    for (const auto& file : fs::directory_iterator(database))
      latest = std::max(latest, std::optional(file.last_write_time()));
  }
  return latest;
} catch (const std::exception&) {
  return std::nullopt;
}

// The most recently used come first.
std::vector<Sibling> siblingsOf(const fs::path& folder) {
  std::vector<Sibling> siblings;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder.parent_path(), ignored)) {
    const auto host = hostOf(entry.path());
    if (!host || entry.path() == folder) continue;
    if (const auto used = lastWriteIn(entry.path())) siblings.push_back({entry.path(), *host, *used});
  }
  std::ranges::sort(siblings, std::greater(), &Sibling::used);
  return siblings;
}

// Whether `store` now has each record of the other, or one that is as good.
bool adoptTuningRecords(Store& store, const fs::path& other, const Supersedes& supersedes) try {
  bool kept = true;
  const auto adopt = [&](const Key& key, std::string_view value) {
    const std::optional<Record> known = store.read(key.id(), std::nullopt);
    if (!known || supersedes(value, known->value)) kept = store.put(key, value, kOwner, {.replaces = true});
    return kept;
  };
  const auto adoptRecord = [&](std::string_view, std::string_view bytes) {
    const Record record = readRecord(*Decoded<wire::Record>(bytes));
    return adopt(Key(Kind::Tuning, record.fields), record.value);
  };
  const std::string letter(1, static_cast<char>(Kind::Tuning));
  return Database::scanOther(other, std::string(UsageIndex::kRecords) + letter, adoptRecord) && kept;
} catch (const Error&) {
  return false;
}

}  // namespace

void tendSiblings(Store& store, const fs::path& folder, const Supersedes& supersedes) {
  const std::optional<std::string> host = hostOf(folder);
  if (!host) return;
  size_t read = 0;
  for (const Sibling& sibling : siblingsOf(folder)) {
    const bool abandoned = sibling.host == host && sibling.used < fs::file_time_type::clock::now() - kUnusedFor;
    const bool informs = store.database().isNew() && ++read <= kMostRead;
    if (!abandoned && !informs) continue;
    const bool adopted = adoptTuningRecords(store, sibling.folder, supersedes);
    if (std::error_code ignored; abandoned && adopted && store.database().sync())
      fs::remove_all(sibling.folder, ignored);
  }
}

}  // namespace sol::cache
