#include "cache/folders.h"

#include <rocksdb/db.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/table.h>

#include <algorithm>
#include <chrono>
#include <random>
#include <thread>

#include "sdk/error.h"

namespace sol::cache {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr uint64_t kFreeSpaceFloor = 64U << 20U;

rocksdb::Options databaseOptions() {
  rocksdb::Options options;
  options.wal_recovery_mode = rocksdb::WALRecoveryMode::kSkipAnyCorruptedRecords;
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
  // Without a filter, looking for a name reads its large neighbour in every level.
  rocksdb::BlockBasedTableOptions table;
  table.format_version = 5;  // The newest that RocksDB 7 reads, whichever release this build has.
  table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));
  table.block_cache = rocksdb::NewLRUCache(8U << 20U, 0);
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  return options;
}

}  // namespace

int formatOf(const fs::path& path) {
  const std::string name = path.filename();
  return name.starts_with("db-v") ? static_cast<int>(std::strtol(name.c_str() + 4, nullptr, 10)) : 0;
}

std::vector<fs::path> databasesIn(const fs::path& store) {
  std::vector<fs::path> found;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(store, ignored)) {
    if (formatOf(entry.path()) > 0) found.push_back(entry.path());
  }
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
    const std::string cause = status.ToString();
    const bool held = cause.find("While lock file") != std::string::npos;
    const bool missing = cause.find("No such file") != std::string::npos;
    if (access != Access::Create && (!status.IsIOError() || missing)) return nullptr;
    if (!held || std::chrono::steady_clock::now() > deadline) fail(SOL_UNAVAILABLE, "cannot open the store: {}", cause);
    std::this_thread::sleep_for(20ms);
  }
}

void repairDatabase(const fs::path& path) {
  rocksdb::RepairDB(path, databaseOptions()).PermitUncheckedError();
  std::error_code ignored;
  fs::remove_all(path / "lost", ignored);
}

}  // namespace sol::cache
