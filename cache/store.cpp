#include "cache/store.h"

#include <rocksdb/db.h>

#include <chrono>
#include <nlohmann/json.hpp>
#include <random>
#include <thread>

#include "sdk/digest.h"
#include "sdk/error.h"

namespace sol::cache {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr size_t kChecksumDigits = 64;
// Debian's RocksDB aborts when the disk is full.
constexpr uintmax_t kFreeSpaceFloor = 64U << 20U;
constexpr auto kUnusedFor = std::chrono::days(30);
constexpr size_t kBuildDigits = 8;

rocksdb::Options databaseOptions() {
  rocksdb::Options options;
  options.wal_recovery_mode = rocksdb::WALRecoveryMode::kSkipAnyCorruptedRecords;
  options.write_buffer_size = 8U << 20U;
  options.allow_fallocate = false;
  options.info_log_level = rocksdb::ERROR_LEVEL;
  options.keep_log_file_num = 1;
  options.stats_dump_period_sec = 0;
  options.stats_persist_period_sec = 0;
  options.max_open_files = 128;
  return options;
}

// A database's folder is called db-v<format>-<random>. The name is never used again, because a process whose folder was
// deleted would go on writing into a new one of the same name. The format stands where no damage to a file can reach.
int formatOf(const fs::path& path) {
  const std::string name = path.filename();
  return name.starts_with("db-v") ? static_cast<int>(std::strtol(name.c_str() + 4, nullptr, 10)) : 0;
}

std::vector<fs::path> databasesIn(const fs::path& folder) {
  std::vector<fs::path> found;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    if (formatOf(entry.path()) > 0) found.push_back(entry.path());
  }
  return found;
}

// Null if the database is damaged.
std::unique_ptr<rocksdb::DB> openExisting(const fs::path& path) {
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  for (;;) {
    rocksdb::DB* db = nullptr;
    const rocksdb::Status status = rocksdb::DB::Open(databaseOptions(), path, &db);
    if (status.ok()) return std::unique_ptr<rocksdb::DB>(db);
    const std::string cause = status.ToString();
    const bool held = cause.find("While lock file") != std::string::npos;
    const bool missing = cause.find("No such file") != std::string::npos;
    if (!status.IsIOError() || missing) return nullptr;
    if (!held || std::chrono::steady_clock::now() > deadline) fail(SOL_UNAVAILABLE, "cannot open the store: {}", cause);
    std::this_thread::sleep_for(20ms);
  }
}

std::string nameOf(const Key& key) { return static_cast<char>(key.kind()) + key.hash(); }

// A record is a checksum of the name and the rest, the fields as one line of JSON, and the value.
struct Record {
  std::string_view fields;
  std::string_view value;
};

std::optional<Record> unpack(std::string_view name, std::string_view record) {
  if (record.size() < kChecksumDigits) return std::nullopt;
  const std::string_view rest = record.substr(kChecksumDigits);
  if (!record.starts_with(digest(std::string(name).append(rest)))) return std::nullopt;
  return Record{rest.substr(0, rest.find('\n')), rest.substr(rest.find('\n') + 1)};
}

void scan(rocksdb::DB& db, Kind kind, const std::function<void(std::string_view, std::string_view)>& visit) {
  const std::string prefix(1, static_cast<char>(kind));
  const std::unique_ptr<rocksdb::Iterator> at(db.NewIterator({}));
  for (at->Seek(prefix); at->Valid() && at->key().starts_with(prefix); at->Next()) {
    visit(at->key().ToStringView(), at->value().ToStringView());
  }
}

}  // namespace

Store::Store(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) fail(SOL_UNAVAILABLE, "cannot make the store's folder {}: {}", folder.string(), error.message());
  const std::vector<fs::path> existing = databasesIn(folder);
  for (const fs::path& path : existing) {
    if (formatOf(path) > kFormatVersion) {
      fail(SOL_UNAVAILABLE, "the store {} has format {}, and this release reads {}: upgrade SOL, or use another folder",
           folder.string(), formatOf(path), kFormatVersion);
    }
  }
  for (const fs::path& path : existing) {
    path_ = path;
    db_ = openExisting(path);
    if (db_) return;
    fs::remove_all(path, error);
  }

  std::random_device random;
  path_ = folder / fmt::format("db-v{}-{:08x}{:08x}", kFormatVersion, random(), random());
  if (fs::space(folder, error).available < kFreeSpaceFloor) {
    fail(SOL_UNAVAILABLE, "cannot make the store {}: its disk is full", folder.string());
  }
  rocksdb::Options options = databaseOptions();
  options.create_if_missing = true;
  rocksdb::DB* db = nullptr;
  const rocksdb::Status status = rocksdb::DB::Open(options, path_, &db);
  if (!status.ok()) fail(SOL_UNAVAILABLE, "cannot make the store: {}", status.ToString());
  db_.reset(db);
  new_ = true;
}

Store::~Store() = default;

std::optional<std::string> Store::get(Kind kind, std::string_view hash) const {
  const std::string name = static_cast<char>(kind) + std::string(hash);
  std::string stored;
  if (!db_->Get({}, name, &stored).ok()) return std::nullopt;
  const std::optional<Record> record = unpack(name, stored);
  return record ? std::optional(std::string(record->value)) : std::nullopt;
}

bool Store::put(const Key& key, std::string_view value, const Fields& notes) {
  auto fields = nlohmann::json::array();
  for (const Fields& part : {key.fields(), notes}) {
    for (const auto& [label, text] : part) fields.push_back(nlohmann::json::array({label, text}));
  }
  const std::string rest =
      fields.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace).append("\n").append(value);
  return write(nameOf(key), digest(nameOf(key) + rest) + rest);
}

bool Store::write(const std::string& name, const std::string& record) {
  std::error_code error;
  const uintmax_t available = fs::space(path_, error).available;
  return !error && available > kFreeSpaceFloor + record.size() && db_->Put({}, name, record).ok();
}

void Store::clear() {
  const rocksdb::Status status = db_->DeleteRange({}, db_->DefaultColumnFamily(), "a", "z");
  if (!status.ok()) fail(SOL_UNAVAILABLE, "cannot clear the store: {}", status.ToString());
  db_->CompactRange({}, nullptr, nullptr).PermitUncheckedError();  // Only frees the space.
}

void Store::forEach(Kind kind, const std::function<void(const Entry&)>& visit) const {
  scan(*db_, kind, [&](std::string_view name, std::string_view stored) {
    if (const std::optional<Record> record = unpack(name, stored)) {
      visit({kind, std::string(name.substr(1)), nlohmann::json::parse(record->fields).get<Fields>(), stored.size()});
    }
  });
}

void Store::adoptTuningRecords(const fs::path& folder) {
  for (const fs::path& path : databasesIn(folder)) {
    rocksdb::DB* opened = nullptr;
    if (formatOf(path) != kFormatVersion || !rocksdb::DB::OpenForReadOnly(databaseOptions(), path, &opened).ok())
      continue;
    const std::unique_ptr<rocksdb::DB> other(opened);
    scan(*other, Kind::Tuning, [&](std::string_view name, std::string_view record) {
      if (unpack(name, record)) write(std::string(name), std::string(record));
    });
  }
}

bool Store::exists() const {
  std::error_code ignored;
  return fs::exists(path_ / "CURRENT", ignored);
}

void tendSiblings(Store& store, const fs::path& folder, std::string_view prefix) {
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder.parent_path(), error)) {
    const std::string name = entry.path().filename();
    if (entry.path() == folder || !name.starts_with(prefix) || name.size() != prefix.size() + kBuildDigits) continue;
    if (store.isNew()) store.adoptTuningRecords(entry.path());
    // Opening a database makes files in its folder, which marks the folder as changed.
    const std::vector<fs::path> databases = databasesIn(entry.path());
    const bool unused = std::ranges::all_of(databases, [&](const fs::path& path) {
      return fs::last_write_time(path, error) < fs::file_time_type::clock::now() - kUnusedFor && !error;
    });
    if (unused && !databases.empty()) fs::remove_all(entry.path(), error);
  }
}

}  // namespace sol::cache
