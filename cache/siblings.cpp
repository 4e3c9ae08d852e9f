#include "cache/siblings.h"

#include <algorithm>

#include "cache/format1.h"
#include "sdk/wire.h"

namespace sol::cache {
namespace {

namespace fs = std::filesystem;

constexpr auto kUnusedFor = std::chrono::days(30);
constexpr size_t kBuildDigits = 8;

void adoptTuningRecords(Store& store, const fs::path& other) {
  const std::string letter(1, static_cast<char>(Kind::Tuning));
  Database::scanOther(other, letter, [&](std::string_view, std::string_view bytes) {
    const OldEntry old = readFormat1(Kind::Tuning, bytes);
    return store.put(old.key, old.value, kOwner);
  });
  Database::scanOther(other, std::string(Ledger::kRecords) + letter, [&](std::string_view, std::string_view bytes) {
    const Record record = readRecord(*Decoded<wire::Record>(bytes));
    return store.put(Key(Kind::Tuning, record.fields), record.value, kOwner);
  });
}

}  // namespace

void tendSiblings(Store& store, const fs::path& folder, std::string_view prefix) {
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder.parent_path(), error)) {
    const std::string name = entry.path().filename();
    if (entry.path() == folder || !name.starts_with(prefix) || name.size() != prefix.size() + kBuildDigits) continue;
    try {
      if (store.database().isNew()) adoptTuningRecords(store, entry.path());
    } catch (const Error&) {  // It may be another user's.
      continue;
    }
    // Opening a database makes files in its folder, which marks the folder as changed.
    const std::vector<fs::path> databases = databasesIn(entry.path());
    const bool unused = std::ranges::all_of(databases, [&](const fs::path& path) {
      return formatOf(path) <= kFormatVersion &&
             fs::last_write_time(path, error) < fs::file_time_type::clock::now() - kUnusedFor && !error;
    });
    if (unused && !databases.empty()) fs::remove_all(entry.path(), error);
  }
}

}  // namespace sol::cache
