#include "client/connection/archive.h"

#include <cstring>
#include <filesystem>

#include "sdk/error.h"
#include "support/crypto/digest.h"
#include "support/os/channel.h"

namespace sol::client {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMagic = "SOL cache export ";
constexpr std::string_view kFormat = "1";

}  // namespace

void ArchiveWriter::add(std::string_view batch) {
  if (checksum_.empty()) file_.write(fmt::format("{}{}\n", kMagic, kFormat));
  checksum_ = digest(checksum_, batch);
  file_.write(frame(batch) + checksum_);
}

uint64_t ArchiveWriter::finish() {
  add("");
  return file_.finish();
}

ArchiveReader::ArchiveReader(std::string path) : path_(std::move(path)) {
  std::error_code ignored;
  if (fs::exists(path_, ignored) && !fs::is_regular_file(path_, ignored)) {
    fail(SOL_INVALID, "cannot read {}: it is not a plain file", path_);
  }
  file_.open(path_, std::ios::binary);
  if (!file_) failSystem("cannot read " + path_);
  for (rewind(); next();) {
  }
  if (left_ > 0) fail(SOL_INVALID, "{} goes on after its end: import each export by itself", path_);
  rewind();
}

void ArchiveReader::rewind() {
  left_ = file_.seekg(0, std::ios::end).tellg();
  file_.seekg(0);
  checksum_.clear();
  const std::string line = take(std::min<uint64_t>(left_, kMagic.size() + kFormat.size() + 1));
  if (!line.starts_with(kMagic)) fail(SOL_INVALID, "{} was not written by `solctl cache export`", path_);
  if (line.ends_with('\r')) fail(SOL_INVALID, "{} is damaged: it was copied as text", path_);
  if (line.size() > kMagic.size() + kFormat.size() && line != fmt::format("{}{}\n", kMagic, kFormat)) {
    fail(SOL_INVALID, "{} is an export from a newer release: upgrade SOL", path_);
  }
}

std::string ArchiveReader::take(uint64_t bytes) {
  if (bytes > left_) fail(SOL_INVALID, "{} is cut short", path_);
  std::string text(bytes, '\0');
  if (!file_.read(text.data(), std::ssize(text))) failSystem("cannot read " + path_);
  left_ -= bytes;
  return text;
}

std::optional<std::string> ArchiveReader::next() {
  uint32_t length = 0;
  std::memcpy(&length, take(sizeof length).data(), sizeof length);
  if (length > kMaxFrameBytes) fail(SOL_INVALID, "{} is damaged: a batch is too long", path_);
  std::string batch = take(length);
  checksum_ = digest(checksum_, batch);
  if (take(kDigestDigits) != checksum_) fail(SOL_INVALID, "{} is damaged: a checksum does not match", path_);
  return batch.empty() ? std::nullopt : std::optional(std::move(batch));
}

}  // namespace sol::client
