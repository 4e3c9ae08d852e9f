// The records and their offsets are those of PKWARE's APPNOTE.TXT. zlib inflates the members and checks their sums.
#include "client/solctl/npz.h"

#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <fstream>

#include "client/solctl/npy.h"
#include "sdk/error.h"

namespace sol::solctl {
namespace {

constexpr std::string_view kLocalHeader = "PK\3\4";
constexpr std::string_view kCentralHeader = "PK\1\2";
constexpr std::string_view kEnd = "PK\5\6";
constexpr std::string_view kZip64End = "PK\6\6";
constexpr std::string_view kZip64Locator = "PK\6\7";
constexpr uint64_t kEndBytes = 22;
constexpr uint64_t kLocatorBytes = 20;
constexpr uint64_t kLongestComment = 0xffff;
constexpr uint64_t kSeeZip64 = 0xffffffff;
constexpr uint64_t kStored = 0;
constexpr uint64_t kDeflated = 8;
// Deflate cannot shrink anything further, so an archive that claims more is refused before memory is taken for it.
constexpr uint64_t kBestRatio = 1032;
constexpr uint64_t kMostMembers = 1U << 16U;
constexpr uint64_t kPiece = 1U << 18U;

void requireIntact(bool holds, std::string_view complaint) {
  if (!holds) fail(SOL_INVALID, "a damaged .npz file: {}", complaint);
}

uint64_t numberIn(std::string_view record, size_t offset, size_t width) {
  requireIntact(offset + width <= record.size(), "a record is too short");
  uint64_t number = 0;
  std::memcpy(&number, record.data() + offset, width);
  return number;
}

struct Member {
  std::string name;
  uint64_t method;
  uint64_t checksum;
  uint64_t bytes;
  uint64_t packedBytes;
  uint64_t header;  // The offset of its local header.
};

// Numbers that do not fit 32 bits are in an extra field, in this order.
void widen(Member& member, std::string_view extras) {
  constexpr uint64_t kZip64Field = 1;
  while (extras.size() >= 4) {
    const std::string_view field = extras.substr(4, numberIn(extras, 2, 2));
    size_t used = 0;
    for (uint64_t* const number : {&member.bytes, &member.packedBytes, &member.header}) {
      if (numberIn(extras, 0, 2) == kZip64Field && *number == kSeeZip64) *number = numberIn(field, 8 * used++, 8);
    }
    extras.remove_prefix(4 + field.size());
  }
}

class Archive {
 public:
  explicit Archive(const std::filesystem::path& path) : file_(path, std::ios::binary | std::ios::ate) {
    if (!file_) fail(SOL_INVALID, "{}", std::generic_category().message(errno));
    size_ = file_.tellg();
  }

  std::string read(uint64_t offset, uint64_t length) {
    requireIntact(offset <= size_ && length <= size_ - offset, "it points past its own end");
    std::string bytes(length, '\0');
    requireIntact(file_.seekg(static_cast<int64_t>(offset)).read(bytes.data(), std::ssize(bytes)).good(),
                  "it cannot be read");
    return bytes;
  }

  std::vector<Member> members() {
    auto [count, offset] = directory();
    if (count > kMostMembers) fail(SOL_UNSUPPORTED, "it is past the limit of {} arrays", kMostMembers);
    std::vector<Member> all;
    for (uint64_t room = size_ * kBestRatio; all.size() < count;) {
      constexpr uint64_t kFixedBytes = 46;
      const std::string fixed = read(offset, kFixedBytes);
      requireIntact(fixed.starts_with(kCentralHeader), "its directory has no entry where one should be");
      if ((numberIn(fixed, 8, 2) & 1U) != 0) fail(SOL_UNSUPPORTED, "it is encrypted");
      Member member{.name = read(offset + kFixedBytes, numberIn(fixed, 28, 2)),
                    .method = numberIn(fixed, 10, 2),
                    .checksum = numberIn(fixed, 16, 4),
                    .bytes = numberIn(fixed, 24, 4),
                    .packedBytes = numberIn(fixed, 20, 4),
                    .header = numberIn(fixed, 42, 4)};
      const std::string extras = read(offset + kFixedBytes + member.name.size(), numberIn(fixed, 30, 2));
      widen(member, extras);
      requireIntact(member.bytes <= room, "its arrays are larger than a file of its size can hold");
      room -= member.bytes;
      offset += kFixedBytes + member.name.size() + extras.size() + numberIn(fixed, 32, 2);
      all.push_back(std::move(member));
    }
    return all;
  }

  uint64_t startOf(const Member& member) {
    const std::string fixed = read(member.header, 30);
    requireIntact(fixed.starts_with(kLocalHeader), "an array is not where its directory says");
    return member.header + fixed.size() + numberIn(fixed, 26, 2) + numberIn(fixed, 28, 2);
  }

 private:
  // The number of members, and the offset of the first one's entry.
  std::pair<uint64_t, uint64_t> directory() {
    const uint64_t length = std::min(size_, kLocatorBytes + kEndBytes + kLongestComment);
    const std::string tail = read(size_ - length, length);
    const size_t end = length < kEndBytes ? std::string::npos : tail.rfind(kEnd, length - kEndBytes);
    if (end == std::string::npos) fail(SOL_INVALID, "truncated: it lacks the directory that ends a .npz file");
    if (end < kLocatorBytes || tail.compare(end - kLocatorBytes, kZip64Locator.size(), kZip64Locator) != 0)
      return {numberIn(tail, end + 10, 2), numberIn(tail, end + 16, 4)};
    const std::string wide = read(numberIn(tail, end - kLocatorBytes + 8, 8), 56);
    requireIntact(wide.starts_with(kZip64End), "its directory is not where it says");
    return {numberIn(wide, 32, 8), numberIn(wide, 48, 8)};
  }

  std::ifstream file_;
  uint64_t size_ = 0;
};

// The bytes of one member, in order.
class Contents {
 public:
  Contents(Archive& archive, const Member& member)
      : archive_(archive),
        isStored_(member.method == kStored),
        next_(archive.startOf(member)),
        left_(member.packedBytes) {
    if (!isStored_ && member.method != kDeflated)
      fail(SOL_UNSUPPORTED, "it is compressed by method {}, and only deflate is supported", member.method);
    if (inflateInit2(&stream_, -MAX_WBITS) != Z_OK) fail(SOL_UNAVAILABLE, "there is too little memory to inflate it");
  }
  Contents(const Contents&) = delete;
  Contents& operator=(const Contents&) = delete;
  ~Contents() { inflateEnd(&stream_); }

  // Fewer than `wanted` only at the end.
  int64_t read(char* to, int64_t wanted) {
    int64_t done = 0;
    while (done < wanted && !hasEnded_) {
      auto* const start = reinterpret_cast<Bytef*>(to + done);
      stream_.next_out = start;
      stream_.avail_out = static_cast<uInt>(std::min<uint64_t>(wanted - done, kPiece));
      advance();
      checksum_ = crc32(checksum_, start, static_cast<uInt>(stream_.next_out - start));
      done += stream_.next_out - start;
    }
    return done;
  }

  uint64_t checksum() const { return checksum_; }

 private:
  void advance() {
    if (stream_.avail_in == 0) {
      piece_ = archive_.read(next_, std::min(left_, kPiece));
      next_ += piece_.size();
      left_ -= piece_.size();
      stream_.next_in = reinterpret_cast<Bytef*>(piece_.data());
      stream_.avail_in = static_cast<uInt>(piece_.size());
    }
    if (isStored_) {
      const uInt count = std::min(stream_.avail_in, stream_.avail_out);
      stream_.next_out = std::copy_n(stream_.next_in, count, stream_.next_out);
      stream_.next_in += count;
      stream_.avail_in -= count;
      hasEnded_ = count == 0;
      return;
    }
    const int status = inflate(&stream_, Z_NO_FLUSH);
    requireIntact(status == Z_OK || status == Z_STREAM_END, "its compressed data cannot be inflated");
    hasEnded_ = status == Z_STREAM_END;
  }

  Archive& archive_;
  const bool isStored_;
  uint64_t next_;
  uint64_t left_;
  std::string piece_;
  z_stream stream_{};
  uLong checksum_ = 0;
  bool hasEnded_ = false;
};

NamedArray arrayIn(Archive& archive, const Member& member) try {
  constexpr std::string_view kExtension = ".npy";
  if (!member.name.ends_with(kExtension)) fail(SOL_INVALID, "not a .npy file");
  Contents contents(archive, member);
  program::Array array = readNpy([&](char* to, int64_t wanted) { return contents.read(to, wanted); }, member.bytes);
  requireIntact(contents.checksum() == member.checksum, "its checksum is wrong");
  return {member.name.substr(0, member.name.size() - kExtension.size()), std::move(array)};
} catch (const Error& error) {
  fail(error.status(), "\"{:.200}\": {}", member.name, error.what());
}

}  // namespace

bool isNpz(const std::filesystem::path& path) {
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return false;
  std::string start(kLocalHeader.size(), '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == kLocalHeader || start == kEnd;
}

std::vector<NamedArray> readNpz(const std::filesystem::path& path) try {
  Archive archive(path);
  std::vector<NamedArray> arrays;
  for (const Member& member : archive.members()) arrays.push_back(arrayIn(archive, member));
  if (arrays.empty()) fail(SOL_INVALID, "it has no arrays");
  return arrays;
} catch (const Error& error) {
  fail(error.status(), "{}: {}", path.string(), error.what());
}

}  // namespace sol::solctl
