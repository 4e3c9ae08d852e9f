#include "client/solctl/npz.h"

#include <zip.h>

#include <fstream>
#include <memory>

#include "client/solctl/npy.h"
#include "sdk/error.h"

namespace sol::solctl {
namespace {

// An archive starts with a member, or with the end of its directory if it has none.
constexpr std::string_view kMember = "PK\3\4";
constexpr std::string_view kEnd = "PK\5\6";

using Archive = std::unique_ptr<zip_t, decltype(&zip_discard)>;

[[noreturn]] void failToUnpack(std::string_view cause) { fail(SOL_INVALID, "it cannot be unpacked: {}", cause); }

Archive openArchive(const std::filesystem::path& path) {
  int code = 0;
  Archive archive(zip_open(path.c_str(), ZIP_RDONLY, &code), zip_discard);
  if (archive) return archive;
  if (code == ZIP_ER_NOZIP) fail(SOL_INVALID, "truncated: it lacks the directory that ends a .npz file");
  zip_error_t error;
  zip_error_init_with_code(&error, code);
  const std::string cause = zip_error_strerror(&error);
  zip_error_fini(&error);
  failToUnpack(cause);
}

NamedArray arrayIn(zip_t* archive, const zip_stat_t& member) try {
  constexpr std::string_view kExtension = ".npy";
  const std::string_view name = member.name;
  if (!name.ends_with(kExtension)) fail(SOL_INVALID, "not a .npy file");
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(zip_fopen_index(archive, member.index, 0), zip_fclose);
  if (!file) failToUnpack(zip_strerror(archive));
  const auto read = [&](char* to, int64_t wanted) {
    const int64_t count = zip_fread(file.get(), to, wanted);
    if (count < 0) failToUnpack(zip_file_strerror(file.get()));
    return count;
  };
  program::Array array = readNpy(read, member.size);
  // The checksum is verified by the read that finds the end.
  if (char spare = 0; read(&spare, 1) != 0) failToUnpack("it is longer than its directory says");
  return {std::string(name.substr(0, name.size() - kExtension.size())), std::move(array)};
} catch (const Error& error) {
  fail(error.status(), "\"{:.200}\": {}", member.name, error.what());
}

}  // namespace

bool isNpz(const std::filesystem::path& path) {
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return false;
  std::string start(kMember.size(), '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == kMember || start == kEnd;
}

std::vector<NamedArray> readNpz(const std::filesystem::path& path) try {
  const Archive archive = openArchive(path);
  std::vector<NamedArray> arrays;
  for (int64_t i = 0; i < zip_get_num_entries(archive.get(), 0); ++i) {
    zip_stat_t member;
    if (zip_stat_index(archive.get(), i, 0, &member) != 0) failToUnpack(zip_strerror(archive.get()));
    arrays.push_back(arrayIn(archive.get(), member));
  }
  if (arrays.empty()) fail(SOL_INVALID, "it has no arrays");
  return arrays;
} catch (const Error& error) {
  fail(error.status(), "{}: {}", path.string(), error.what());
}

}  // namespace sol::solctl
