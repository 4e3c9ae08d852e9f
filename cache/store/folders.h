// The RocksDB folders inside a store's folder.
//
// Each is called db-v<format>-<random>. A name is never reused, because a process whose folder was deleted would go on
// writing into a new one of the same name. The format is in the name so that no damaged file can hide it.
#pragma once

#include <filesystem>
#include <memory>
#include <vector>

namespace rocksdb {
class DB;
class Status;
}  // namespace rocksdb

namespace sol::cache {

inline constexpr int kFormatVersion = 2;
// The first format that was released. Folders of earlier formats are ignored.
inline constexpr int kOldestFormat = 2;

// 0 for a folder that is no database.
int formatOf(const std::filesystem::path& path);
std::vector<std::filesystem::path> databasesIn(const std::filesystem::path& store);
std::filesystem::path newDatabasePath(const std::filesystem::path& store);

// Whether that many bytes may be written. Debian's RocksDB aborts when the disk is full, so some of it is left free.
bool hasRoom(const std::filesystem::path& folder, uint64_t bytes = 0);

enum class Access : uint8_t { Read, Write, Create };

// Whether a failure means that a file is missing or corrupt. Any other may be transient, and must not lose entries.
bool isDamage(const rocksdb::Status& status);

// Null if the database is damaged, and fails for any other cause. Waits a while for another writer to let go of it.
std::shared_ptr<rocksdb::DB> openDatabase(const std::filesystem::path& path, Access access);

// Rebuilds a damaged database's manifest from the files that are left.
void repairDatabase(const std::filesystem::path& path);

}  // namespace sol::cache
