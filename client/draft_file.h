#pragma once

#include <string>

#include "sdk/descriptor.h"

namespace sol::client {

// A file that takes its name only in finish(), so a failure leaves what was there.
class DraftFile {
 public:
  // The umask narrows `mode`.
  explicit DraftFile(std::string path, unsigned mode = 0600);
  DraftFile(const DraftFile&) = delete;
  DraftFile& operator=(const DraftFile&) = delete;
  ~DraftFile();

  void write(std::string_view bytes);
  // Where it lies until finish().
  const std::string& draft() const { return draft_; }
  // Returns the file's size.
  uint64_t finish();

 private:
  std::string path_;
  std::string draft_;
  Descriptor file_;
  uint64_t bytes_ = 0;
};

}  // namespace sol::client
