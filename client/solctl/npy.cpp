#include "client/solctl/npy.h"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <utility>

#include "sdk/error.h"
#include "support/os/draft_file.h"

namespace sol::solctl {
namespace {

using program::Array;

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr uint32_t kLongestHeader = 1U << 16U;

std::string codeOf(DType dtype) {
  return fmt::format("{}{}",
                     dtype == DType::Bool ? 'b'
                     : isFloat(dtype)     ? 'f'
                     : isSigned(dtype)    ? 'i'
                                          : 'u',
                     bytesOf(dtype));
}

// The rest of the header, which is a Python dict, from the start of that key's value.
std::string_view after(std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  const size_t start = header.find_first_not_of(" '\"(", colon == std::string_view::npos ? colon : colon + 1);
  if (start == std::string_view::npos) fail(SOL_INVALID, "its header has no {}", key);
  return header.substr(start);
}

Array formIn(std::string_view header) {
  Array form;
  std::string_view code = after(header, "descr");
  code = code.substr(0, code.find_first_of("'\""));
  size_t number = 0;
  while (number < kDTypes.size() && (code.empty() || code.substr(1) != codeOf(static_cast<DType>(number)))) ++number;
  if (number == kDTypes.size()) fail(SOL_UNSUPPORTED, "arrays of \"{:.40}\" are not supported", code);
  form.dtype = static_cast<DType>(number) == DType::BF16 ? DType::F16 : static_cast<DType>(number);
  for (std::string_view rest = after(header, "shape"); !rest.starts_with(')');) {
    const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), form.shape.emplace_back());
    if (error != std::errc() || form.shape.back() < 0) fail(SOL_INVALID, "its header has no shape");
    rest.remove_prefix(std::min(rest.find_first_not_of("L, ", end - rest.data()), rest.size()));
  }
  return form;
}

Array inRowMajorOrder(const Array& x) {
  Array result = Array::blank(x.dtype, x.shape);
  const int width = bytesOf(x.dtype);
  for (int64_t from = 0; from < x.count(); ++from) {
    int64_t to = 0;
    for (int64_t rest = from; const int64_t size : x.shape) to = to * size + std::exchange(rest, rest / size) % size;
    std::copy_n(x.data.get() + from * width, width, result.data.get() + to * width);
  }
  return result;
}

}  // namespace

Array readNpy(const ReadBytes& read, std::optional<uint64_t> length) {
  std::string start(kMagic.size() + 2, '\0');
  read(start.data(), std::ssize(start));
  if (!start.starts_with(kMagic))
    fail(SOL_INVALID, "not a .npy file{}",
         start.starts_with("PK") ? ", but an archive, which must be a regular file" : "");
  uint32_t headerBytes = 0;
  const int64_t before =
      std::ssize(start) + read(reinterpret_cast<char*>(&headerBytes), start[kMagic.size()] == 1 ? 2 : 4);
  std::string header(std::min(headerBytes, kLongestHeader), '\0');
  if (read(header.data(), std::ssize(header)) != headerBytes) fail(SOL_INVALID, "its header is truncated or too long");
  const Array form = formIn(header);
  if (length && form.count() <= kMaxElements && std::cmp_not_equal(before + headerBytes + form.bytes(), *length))
    fail(SOL_INVALID, "its {} bytes do not fit its header, which says {}", *length, form.text());
  const Array x = Array::blank(form.dtype, form.shape);
  if (const int64_t got = read(x.data.get(), x.bytes()); got != x.bytes())
    fail(SOL_INVALID, "truncated: it has {} of the {} bytes of {}", got, x.bytes(), x.text());
  const int width = bytesOf(x.dtype);
  for (int64_t at = after(header, "descr").front() == '>' ? 0 : x.bytes(); at < x.bytes(); at += width)
    std::reverse(x.data.get() + at, x.data.get() + at + width);
  return after(header, "fortran_order").starts_with("True") ? inRowMajorOrder(x) : x;
}

Array readNpy(const std::filesystem::path& path) try {
  std::ifstream file(path, std::ios::binary);
  if (!file) fail(SOL_INVALID, "{}", std::generic_category().message(errno));
  return readNpy([&](char* to, int64_t wanted) { return file.read(to, wanted).gcount(); }, std::nullopt);
} catch (const Error& error) {
  fail(error.status(), "{}: {}", path.string(), error.what());
}

void writeNpy(const std::filesystem::path& path, const Array& array) {
  if (array.dtype == DType::BF16) {
    const Array wide = Array::blank(DType::F32, array.shape);
    for (int64_t i = 0; i < array.count(); ++i)
      reinterpret_cast<float*>(wide.data.get())[i] = static_cast<float>(array.real(i));
    return writeNpy(path, wide);
  }
  std::string header = fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({}{})}}", codeOf(array.dtype),
                                   fmt::join(array.shape, ", "), array.shape.size() == 1 ? "," : "");
  const size_t before = kMagic.size() + 4;
  header.resize((before + header.size()) / 64 * 64 + 63 - before, ' ');
  header += '\n';
  DraftFile file(path);
  file.write(std::string(kMagic) +
             std::string{1, 0, static_cast<char>(header.size()), static_cast<char>(header.size() >> 8U)} + header);
  file.write({array.data.get(), static_cast<size_t>(array.bytes())});
  file.finish();
}

}  // namespace sol::solctl
