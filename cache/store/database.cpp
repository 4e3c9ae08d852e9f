#include "cache/store/database.h"

#include <rocksdb/convenience.h>
#include <rocksdb/db.h>

#include "sdk/error.h"
#include "support/crypto/digest.h"

namespace sol::cache {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kLargestOverlay = 256U << 20U;
constexpr const char* kSalvageFolder = "salvage";
constexpr const char* kDamagedFolder = "damaged";  // The last database that was beyond repair.

// On disk, each value is preceded by the digest of its name and its bytes.
std::string packed(std::string_view name, std::string_view value) { return digest(name, value).append(value); }

std::optional<std::string_view> unpacked(std::string_view name, std::string_view stored) {
  if (stored.size() < kDigestDigits) return std::nullopt;
  const std::string_view value = stored.substr(kDigestDigits);
  return stored.starts_with(digest(name, value)) ? std::optional(value) : std::nullopt;
}

// False for damage.
bool wasRead(const rocksdb::Status& status) {
  if (!status.ok() && !isDamage(status)) fail(SOL_UNAVAILABLE, "cannot read the store: {}", status.ToString());
  return status.ok();
}

std::unique_ptr<rocksdb::Iterator> seek(rocksdb::DB& db, const std::string& name) {
  rocksdb::ReadOptions options;
  options.fill_cache = false;
  std::unique_ptr<rocksdb::Iterator> at(db.NewIterator(options));
  at->Seek(name);
  return at;
}

// An iterator cannot get past a damaged block. This finds the first readable name after `last`. It seeks in growing
// strides until it is past the damage, and then in shrinking ones to find where the damage ends.
std::string pastDamage(rocksdb::DB& db, const std::string& last) {
  constexpr size_t kFinestStride = 7;
  std::string readable = "~";  // After every name.
  // Increments the last character of `name`, and stops just before the first name that can be read.
  const auto advance = [&](std::string& name) {
    while (name.back() >= 0 && name.back() < 'z') {
      std::string next = name;
      ++next.back();
      if (next > last && wasRead(seek(db, next)->status())) {
        readable = next;
        return true;
      }
      name = next;
    }
    return false;
  };
  std::string name = last;
  for (name.resize(kFinestStride); !name.empty() && !advance(name);) name.pop_back();
  while (!name.empty() && name.size() < kFinestStride) advance(name += '\0');
  return readable;
}

// Visits whole names from `first` on. False if it met damage.
bool scanDisk(rocksdb::DB& db, std::string_view prefix, const std::string& first, const Database::Visit& visit) {
  bool whole = true;
  std::string name = first;
  for (auto at = seek(db, first);; at->Next()) {
    if (!wasRead(at->status())) {
      whole = false;
      at = seek(db, pastDamage(db, name));
      wasRead(at->status());
    }
    if (!at->Valid() || !at->key().starts_with(prefix)) return whole;
    name = at->key().ToStringView();
    const auto value = unpacked(name, at->value().ToStringView());
    whole = whole && value;
    if (value && !visit(name, *value)) return whole;
  }
}

}  // namespace

Database::Database(fs::path store) : store_(std::move(store)) {
  std::error_code error;
  fs::create_directories(store_, error);
  if (error && error != std::errc::no_space_on_device && error.value() != EDQUOT) {
    fail(SOL_UNAVAILABLE, "cannot make the store's folder {}: {}", store_.string(), error.message());
  }
  const std::vector<fs::path> existing = databasesIn(store_);
  for (const fs::path& path : existing) {
    if (formatOf(path) > kFormatVersion) {
      fail(SOL_UNAVAILABLE, "the store {} has format {}, and this release reads {}: upgrade SOL, or use another folder",
           store_.string(), formatOf(path), kFormatVersion);
    }
  }
  new_ = existing.empty();
  open();
}

void Database::adopt(std::shared_ptr<rocksdb::DB> db, fs::path path, bool writable) {
  const std::scoped_lock writing(writing_);
  const std::scoped_lock lock(mutex_);
  db_.swap(db);
  path_ = std::move(path);
  durable_ = writable_ = writable;
}

void Database::open() {
  std::vector<fs::path> existing = databasesIn(store_);
  if (!hasRoom(store_)) {
    if (!existing.empty()) adopt(openDatabase(existing.back(), Access::Read), existing.back(), false);
    return;
  }
  std::error_code ignored;
  fs::remove_all(store_ / kSalvageFolder, ignored);
  std::shared_ptr<rocksdb::DB> db;
  fs::path path;
  for (; !db && !existing.empty(); existing.pop_back()) {
    path = existing.back();
    db = openDatabase(path, Access::Write);
    if (!db) {
      repairDatabase(path);
      damaged_ = true;
      db = openDatabase(path, Access::Write);
    }
    if (!db) {
      fs::remove_all(store_ / kDamagedFolder, ignored);
      fs::rename(path, store_ / kDamagedFolder);
    }
  }
  for (const fs::path& spare : existing) fs::remove_all(spare, ignored);
  if (!db) {
    path = newDatabasePath(store_);
    db = openDatabase(path, Access::Create);
  }
  adopt(std::move(db), path, true);
}

std::shared_ptr<rocksdb::DB> Database::disk() const {
  const std::scoped_lock lock(mutex_);
  return db_;
}

std::optional<std::string> Database::get(std::string_view name) const {
  std::unique_lock lock(mutex_);
  if (const auto found = overlay_.find(name); found != overlay_.end()) {
    return found->second ? std::optional(*found->second) : std::nullopt;
  }
  const std::shared_ptr<rocksdb::DB> db = db_;
  lock.unlock();
  if (!db) return std::nullopt;
  rocksdb::PinnableSlice stored;
  const rocksdb::Status status = db->Get({}, db->DefaultColumnFamily(), name, &stored);
  if (status.IsNotFound()) return std::nullopt;
  const auto value = wasRead(status) ? unpacked(name, stored.ToStringView()) : std::nullopt;
  if (!value) damaged_ = true;
  return value ? std::optional(std::string(*value)) : std::nullopt;
}

void Database::scan(std::string_view prefix, std::string_view after, const Visit& visit) const {
  const std::string first = std::string(prefix).append(after).append(after.empty() ? 0 : 1, '\0');
  std::unique_lock lock(mutex_);
  const Overlay overlay(overlay_.lower_bound(first), overlay_.end());
  const std::shared_ptr<rocksdb::DB> db = db_;
  lock.unlock();

  bool going = true;
  auto next = overlay.begin();
  const auto visitOverlayUpTo = [&](std::optional<std::string_view> name) {
    for (; going && next != overlay.end() && next->first.starts_with(prefix) && (!name || next->first <= *name);
         ++next) {
      if (next->second) going = visit(std::string_view(next->first).substr(prefix.size()), *next->second);
    }
  };
  const auto merge = [&](std::string_view name, std::string_view value) {
    visitOverlayUpTo(name);
    if (going && !overlay.contains(name)) going = visit(name.substr(prefix.size()), value);
    return going;
  };
  if (db && !scanDisk(*db, prefix, first, merge)) damaged_ = true;
  visitOverlayUpTo(std::nullopt);
}

bool Database::scanOther(const fs::path& store, std::string_view prefix, const Visit& visit) {
  const auto visitRest = [&](std::string_view name, std::string_view value) {
    return visit(name.substr(prefix.size()), value);
  };
  bool whole = true;
  for (const fs::path& path : databasesIn(store)) {
    const auto db = formatOf(path) <= kFormatVersion ? openDatabase(path, Access::Read) : nullptr;
    if (!db || !scanDisk(*db, prefix, std::string(prefix), visitRest)) whole = false;
  }
  return whole;
}

bool Database::write(const std::vector<Change>& changes) {
  uint64_t bytes = 0;
  for (const Change& change : changes) bytes += change.value ? change.value->size() : 0;
  const std::scoped_lock writing(writing_);
  durable_ = toDisk(changes, bytes);
  return durable_ || toMemory(changes, bytes);
}

bool Database::toDisk(const std::vector<Change>& changes, uint64_t bytes) {
  if (!writable_ || !hasRoom(path_, bytes)) return false;
  rocksdb::WriteBatch batch;
  for (const auto& [name, value] : changes) {
    if (value) {
      batch.Put(name, packed(name, *value));
    } else {
      batch.Delete(name);
    }
  }
  if (const rocksdb::Status status = db_->Write({}, &batch); !status.ok()) {
    if (!status.IsNoSpace()) damaged_ = true;
    return false;
  }
  const std::scoped_lock lock(mutex_);
  for (const Change& change : changes) forget(change.name);
  return true;
}

bool Database::toMemory(const std::vector<Change>& changes, uint64_t bytes) {
  if (bytes > 0 && overlayBytes_ + bytes > kLargestOverlay) return false;
  const std::scoped_lock lock(mutex_);
  for (const auto& [name, value] : changes) {
    forget(name);
    overlay_[name] = value ? std::make_shared<const std::string>(*value) : nullptr;
    overlayBytes_ += name.size() + (value ? value->size() : 0);
  }
  return true;
}

void Database::forget(std::string_view name) {
  const auto found = overlay_.find(name);
  if (found == overlay_.end()) return;
  overlayBytes_ -= name.size() + (found->second ? found->second->size() : 0);
  overlay_.erase(found);
}

void Database::discard() {
  const std::shared_ptr<rocksdb::DB> db = disk();
  const fs::path path = path_;
  adopt(nullptr, {}, false);
  if (db) rocksdb::CancelAllBackgroundWork(db.get(), true);
  std::error_code ignored;
  if (!path.empty()) fs::remove_all(path, ignored);
}

void Database::wipe() {
  const std::scoped_lock tending(tending_);
  discard();
  std::error_code ignored;
  fs::remove_all(store_ / kDamagedFolder, ignored);
  {
    const std::scoped_lock lock(writing_, mutex_);
    overlay_.clear();
    overlayBytes_ = 0;
  }
  damaged_ = false;
  open();
}

bool Database::sync() const {
  const std::shared_ptr<rocksdb::DB> db = disk();
  const std::scoped_lock lock(mutex_);
  return db && overlay_.empty() && db->SyncWAL().ok();
}

void Database::compact() {
  const std::scoped_lock tending(tending_);
  if (writable_ && hasRoom(store_)) db_->CompactRange({}, nullptr, nullptr).PermitUncheckedError();
}

// RocksDB stops writing for good once it has met damage, so what can be read moves to a new database. Without room for
// all of that, the old one stays.
bool Database::salvage() {
  uint64_t bytes = 0;
  std::error_code error;
  for (const auto& file : fs::directory_iterator(path_, error)) {
    if (const uint64_t size = file.file_size(error); !error) bytes += size;
  }
  if (!hasRoom(store_, 2 * bytes)) return false;
  adopt(disk(), path_, false);
  const fs::path folder = store_ / kSalvageFolder;
  bool copied = true;
  try {
    const std::shared_ptr<rocksdb::DB> copy = openDatabase(folder, Access::Create);
    scanDisk(*db_, "", "", [&](std::string_view name, std::string_view value) {
      return copied = hasRoom(store_, value.size()) && copy->Put({}, name, packed(name, value)).ok();
    });
  } catch (const Error&) {
    copied = false;
  }
  if (!copied) {
    fs::remove_all(folder, error);
    adopt(disk(), path_, true);
    return false;
  }
  const fs::path path = newDatabasePath(store_);
  fs::rename(folder, path);
  std::shared_ptr<rocksdb::DB> db = openDatabase(path, Access::Create);
  discard();
  adopt(std::move(db), path, true);
  damaged_ = false;
  return true;
}

bool Database::tend() {
  const std::scoped_lock tending(tending_);
  std::error_code ignored;
  if (path_.empty()) fs::create_directories(store_, ignored);
  if (!hasRoom(store_) || !exists()) return durable_ = false;
  if (!writable_) open();
  const bool salvaged = writable_ && damaged_ && salvage();
  const std::scoped_lock writing(writing_);
  durable_ = writable_;
  while (durable_ && !overlay_.empty()) {
    const auto [name, value] = *overlay_.begin();
    durable_ = toDisk({{name, value ? std::optional(*value) : std::nullopt}}, value ? value->size() : 0);
  }
  return salvaged;
}

bool Database::exists() const {
  const std::scoped_lock lock(mutex_);
  std::error_code error;
  return !db_ || fs::exists(path_ / "CURRENT", error) || error;
}

}  // namespace sol::cache
