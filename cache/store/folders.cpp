#include "cache/store/folders.h"

#include <rocksdb/db.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/table.h>

#include <algorithm>
#include <chrono>
#include <random>
#include <thread>
#include <utility>

#include "sdk/error.h"

namespace sol::cache {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr uint64_t kFreeSpaceFloor = 64U << 20U;

rocksdb::Options databaseOptions() {
  rocksdb::Options options;
  options.wal_recovery_mode = rocksdb::WALRecoveryMode::kTolerateCorruptedTailRecords;
  options.write_buffer_size = 4U << 20U;
  // Small steps, which fit into the space that is left free and soon give back what was evicted.
  options.target_file_size_base = 4U << 20U;
  options.max_bytes_for_level_base = 16U << 20U;
  options.max_compaction_bytes = kFreeSpaceFloor / 2;
  options.level_compaction_dynamic_level_bytes = true;
  options.allow_fallocate = false;
  options.info_log_level = rocksdb::ERROR_LEVEL;
  options.keep_log_file_num = 1;
  options.stats_dump_period_sec = 0;
  options.stats_persist_period_sec = 0;
  options.max_open_files = 256;
  options.max_file_opening_threads = 1;
  // Without a Bloom filter, a lookup reads the name's large neighbour in every level.
  rocksdb::BlockBasedTableOptions table;
  table.format_version = 5;  // The newest that RocksDB 7 reads, whichever release this build has.
  table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));
  table.block_cache = rocksdb::NewLRUCache(8U << 20U, 0);
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  return options;
}

}  // namespace

// RocksDB also says "Corruption" of an index whose files it could not read, and then quotes the system's error.
bool isDamage(const rocksdb::Status& status) {
  const std::string cause = status.ToString();
  const auto says = [&](const char* words) { return cause.find(words) != std::string::npos; };
  const bool fileIsMissing = says("No such file") || says("does not exist");
  return fileIsMissing || (status.IsCorruption() && !says("IO error"));
}

int formatOf(const fs::path& path) {
  const std::string name = path.filename();
  return name.starts_with("db-v") ? static_cast<int>(std::strtol(name.c_str() + 4, nullptr, 10)) : 0;
}

std::vector<fs::path> databasesIn(const fs::path& store) {
  std::vector<fs::path> found;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(store, error)) {
    if (formatOf(entry.path()) >= kOldestFormat) found.push_back(entry.path());
  }
  if (error && error != std::errc::no_such_file_or_directory)
    fail(SOL_UNAVAILABLE, "cannot list the store {}: {}", store.string(), error.message());
  std::ranges::sort(found);
  return found;
}

fs::path newDatabasePath(const fs::path& store) {
  std::random_device random;
  return store / fmt::format("db-v{}-{:08x}{:08x}", kFormatVersion, random(), random());
}

bool hasRoom(const fs::path& folder, uint64_t bytes) {
  std::error_code error;
  const uint64_t available = fs::space(folder, error).available;
  return !error && available > kFreeSpaceFloor + bytes;
}

std::shared_ptr<rocksdb::DB> openDatabase(const fs::path& path, Access access) {
  rocksdb::Options options = databaseOptions();
  options.create_if_missing = access == Access::Create;
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  for (;;) {
    rocksdb::DB* db = nullptr;
    const rocksdb::Status status = access == Access::Read ? rocksdb::DB::OpenForReadOnly(options, path, &db)
                                                          : rocksdb::DB::Open(options, path, &db);
    if (status.ok()) return std::shared_ptr<rocksdb::DB>(db);
    // Corrupt records are skipped only on a retry. Otherwise a transient error could lose good ones.
    constexpr auto kSkipping = rocksdb::WALRecoveryMode::kSkipAnyCorruptedRecords;
    if (isDamage(status) && std::exchange(options.wal_recovery_mode, kSkipping) != kSkipping) continue;
    if (access != Access::Create && isDamage(status)) return nullptr;
    const std::string cause = status.ToString();
    const bool held = cause.find("While lock file") != std::string::npos;
    if (!held || std::chrono::steady_clock::now() > deadline) fail(SOL_UNAVAILABLE, "cannot open the store: {}", cause);
    std::this_thread::sleep_for(20ms);
  }
}

void repairDatabase(const fs::path& path) {
  if (const rocksdb::Status status = rocksdb::RepairDB(path, databaseOptions()); !status.ok() && !isDamage(status))
    fail(SOL_UNAVAILABLE, "cannot repair the store: {}", status.ToString());
}

}  // namespace sol::cache
