#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

#include "cache/key.h"

namespace rocksdb {
class DB;
}

namespace sol::cache {

inline constexpr int kFormatVersion = 1;

struct Entry {
  Kind kind;
  std::string hash;
  Fields fields;  // The key's, then the notes.
  size_t bytes;
};

// The cache on disk. One process has it open, and any thread may call it.
//
// A value that fails its checksum is a miss. A write that fails, or that would fill the disk, is dropped. Whatever
// put() has accepted survives the death of the process.
class Store {
 public:
  // Opens the database in `folder`, or makes one. A damaged one is replaced; one of a newer format is refused
  // untouched.
  explicit Store(const std::filesystem::path& folder);
  ~Store();

  std::optional<std::string> get(const Key& key) const { return get(key.kind(), key.hash()); }
  std::optional<std::string> get(Kind kind, std::string_view hash) const;
  // `notes` are for people, and no part of the key.
  bool put(const Key& key, std::string_view value, const Fields& notes = {});
  void clear();
  void forEach(Kind kind, const std::function<void(const Entry&)>& visit) const;

  // Copies the tuning records of the store in another folder, which may be in use.
  void adoptTuningRecords(const std::filesystem::path& folder);

  // Whether this call to the constructor made the database.
  bool isNew() const { return new_; }
  // False once somebody has deleted the folder.
  bool exists() const;

 private:
  bool write(const std::string& name, const std::string& record);

  std::filesystem::path path_;
  std::unique_ptr<rocksdb::DB> db_;
  bool new_ = false;
};

// Takes over the tuning records of the folders beside `folder` whose names start with `prefix`, if the store is new,
// and deletes those that no daemon has opened for thirty days.
void tendSiblings(Store& store, const std::filesystem::path& folder, std::string_view prefix);

}  // namespace sol::cache
