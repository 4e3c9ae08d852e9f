// The file of `solctl cache export`, which docs/formats.md describes. The client reads and writes it, and only batches
// cross the socket, because the daemon opens no path for a client.
#pragma once

#include <fstream>
#include <optional>
#include <string>

#include "support/os/draft_file.h"

namespace sol::client {

class ArchiveWriter {
 public:
  explicit ArchiveWriter(std::string path) : file_(std::move(path)) {}

  void add(std::string_view batch);
  // Returns the file's size.
  uint64_t finish();

 private:
  DraftFile file_;
  std::string checksum_;
};

class ArchiveReader {
 public:
  // Reads the whole file once, and fails if it is not an export, or is damaged.
  explicit ArchiveReader(std::string path);

  // Nothing after the last batch.
  std::optional<std::string> next();

 private:
  void rewind();
  std::string take(uint64_t bytes);

  std::string path_;
  std::ifstream file_;
  uint64_t left_ = 0;
  std::string checksum_;
};

}  // namespace sol::client
