#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "cache/store/folders.h"

namespace sol::cache {

// A key-value store on RocksDB, with a checksum on each value. One process writes to it, from any thread.
//
// What write() has put on disk survives the death of the process. While the disk is full, a limited amount is kept in
// memory instead. A damaged value reads as missing. Any other failure to read is thrown, and changes nothing.
class Database {
 public:
  struct Change {
    std::string name;
    std::optional<std::string> value;  // nullopt deletes the name.
  };
  // Returns whether to go on.
  using Visit = std::function<bool(std::string_view name, std::string_view value)>;

  // Opens the database in a store's folder, or makes both. One of a newer format is refused untouched.
  explicit Database(std::filesystem::path store);

  std::optional<std::string> get(std::string_view name) const;
  // Applies all the changes atomically. False if none could be applied.
  bool write(const std::vector<Change>& changes);
  // Visits the names that start with `prefix`, in order. Both `after` and `visit` see names with the prefix removed.
  void scan(std::string_view prefix, std::string_view after, const Visit& visit) const;
  // The same for another store, which may be in use. False if damage or a newer format has hidden anything.
  static bool scanOther(const std::filesystem::path& store, std::string_view prefix, const Visit& visit);

  // Whether all that has been written would now survive a power cut.
  bool sync() const;
  void wipe();
  // Reclaims the disk space of deleted values.
  void compact();
  // Maintenance: flushes the in-memory values once the disk has room again, and salvages a damaged database into a new
  // one. Returns true after a salvage, which may have lost values.
  bool tend();

  // Whether the constructor found no database.
  bool isNew() const { return new_; }
  // False once somebody has deleted the folder.
  bool exists() const;
  // False while writes only reach memory.
  bool durable() const { return durable_; }
  // Whether damage has been found that tend() has not yet repaired.
  bool damaged() const { return damaged_; }

 private:
  using Overlay = std::map<std::string, std::shared_ptr<const std::string>, std::less<>>;  // Null for a deletion.

  void open();
  bool salvage();
  void adopt(std::shared_ptr<rocksdb::DB> db, std::filesystem::path path, bool writable);
  void discard();
  bool toDisk(const std::vector<Change>& changes, uint64_t bytes);
  bool toMemory(const std::vector<Change>& changes, uint64_t bytes);
  void forget(std::string_view name);
  std::shared_ptr<rocksdb::DB> disk() const;

  const std::filesystem::path store_;
  bool new_ = false;
  std::atomic<bool> durable_ = false;
  mutable std::atomic<bool> damaged_ = false;

  // The mutexes are declared in locking order.
  std::mutex tending_;
  std::mutex writing_;
  mutable std::mutex mutex_;  // Guards the members below. Changing them takes `writing_` too.
  std::shared_ptr<rocksdb::DB> db_;
  std::filesystem::path path_;
  bool writable_ = false;
  Overlay overlay_;
  uint64_t overlayBytes_ = 0;
};

}  // namespace sol::cache
