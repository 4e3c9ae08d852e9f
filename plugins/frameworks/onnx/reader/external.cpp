#include "plugins/frameworks/onnx/reader/external.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <map>

#include "plugins/frameworks/onnx/reader/formats.h"
#include "sdk/error.h"

namespace sol::onnx {
namespace {

namespace fs = std::filesystem;

// Both are canonical.
bool isWithin(const fs::path& file, const fs::path& folder) {
  return !folder.empty() && std::ranges::mismatch(folder, file).in1 == folder.end();
}

bool mayHold(const fs::path& model, const fs::path& file) {
  std::error_code ignored;
  const fs::path folder = fs::canonical(fs::absolute(model, ignored).parent_path(), ignored);
  if (isWithin(file, folder)) return true;
  // A hub keeps files in a folder "blobs", beside its "snapshots" or beside the folders of all its models.
  for (fs::path at = folder; at.has_relative_path(); at = at.parent_path()) {
    if (at.filename() != "snapshots") continue;
    const fs::path own = at.parent_path();
    if (isWithin(file, own / "blobs") ||
        (own.filename().string().starts_with("models--") && isWithin(file, own.parent_path() / "blobs")))
      return true;
  }
  // Or the model is a link to where it lies with its data.
  return isWithin(file, fs::canonical(model, ignored).parent_path());
}

}  // namespace

ExternalData::ExternalData(const std::vector<Message>& entries, int64_t bytes, const fs::path& model,
                           std::string_view owner)
    : bytes_(bytes) {
  std::map<std::string, std::string> settings;
  for (const Message& entry : entries) settings[entry.text(1)] = entry.text(2);
  const fs::path location = settings["location"];
  name_ = fmt::format("the external data \"{:.200}\" of {}", location.string(), owner);
  const auto number = [&](const std::string& key, int64_t value) {
    const std::string& text = settings[key];
    const char* const end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data(), end, value);
    if (!text.empty() && (stop != end || error != std::errc() || value < 0))
      fail(SOL_INVALID, "{} has the {} \"{:.40}\"", name_, key, text);
    return value;
  };
  offset_ = number("offset", 0);
  if (number("length", bytes) != bytes)
    fail(SOL_INVALID, "{} has {} bytes, and its shape needs {}", name_, settings["length"], bytes);
  if (model.empty()) fail(SOL_INVALID, "{} has not been loaded; give SOL the model's path instead", name_);
  const fs::path plain = location.lexically_normal();
  const bool leaves = plain.empty() || plain.is_absolute() || *plain.begin() == ".." ||
                      settings["location"].find('\0') != std::string::npos;
  std::error_code error;
  const fs::path real = leaves ? fs::path() : fs::canonical(model.parent_path() / plain, error);
  if (error) fail(SOL_INVALID, "{} is missing from the model's folder: {}", name_, error.message());
  if (leaves || !mayHold(model, real)) fail(SOL_INVALID, "{} lies outside the model's folder", name_);
  file_ = Descriptor(open(real.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  struct stat about{};
  if (!file_ || fstat(file_.get(), &about) != 0) failSystem("cannot read " + name_);
  if (!S_ISREG(about.st_mode)) fail(SOL_INVALID, "{} is not a file", name_);
  std::string start(64, '\0');
  if (pread(file_.get(), start.data(), start.size(), 0) > 0 && isLfsPointer(start))
    fail(SOL_INVALID, "{} is {}", name_, otherFormat(start));
  if (offset_ > about.st_size - bytes)
    fail(SOL_INVALID, "{} is truncated: it has {} bytes, and needs {} from {} on", name_, about.st_size, bytes,
         offset_);
}

void ExternalData::copyTo(uint8_t* memory) const {
  for (int64_t done = 0; done < bytes_;) {
    const ssize_t count = pread(file_.get(), memory + done, bytes_ - done, offset_ + done);
    if (count == 0) fail(SOL_INVALID, "{} is truncated", name_);
    if (count < 0 && errno != EINTR) failSystem("cannot read " + name_);
    done += std::max<ssize_t>(count, 0);
  }
}

}  // namespace sol::onnx
