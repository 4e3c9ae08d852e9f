#pragma once

#include <string>

#include "support/os/descriptor.h"

namespace sol {

// A file that is written under a temporary name and renamed by finish(), so a failure leaves the old file intact.
class DraftFile {
 public:
  // The umask narrows `mode`.
  explicit DraftFile(std::string path, unsigned mode = 0600);
  DraftFile(const DraftFile&) = delete;
  DraftFile& operator=(const DraftFile&) = delete;
  ~DraftFile();

  void write(std::string_view bytes);
  // The temporary path, which is valid until finish().
  const std::string& draft() const { return draft_; }
  // Returns the file's size.
  uint64_t finish();

 private:
  std::string path_;
  std::string draft_;
  Descriptor file_;
  uint64_t bytes_ = 0;
};

}  // namespace sol
