#include "plugins/frameworks/onnx/reader/formats.h"

#include <algorithm>
#include <array>

namespace sol::onnx {
namespace {

using namespace std::string_view_literals;

struct Format {
  size_t offset;
  std::string_view mark;
  std::string_view description;
};

constexpr auto kFormats = std::to_array<Format>({
    {0, "version https://git-lfs", "a Git LFS pointer; \"git lfs pull\" fetches what it stands for"},
    {0, "PK\x03\x04", "a ZIP archive, as PyTorch's checkpoints and .keras files are"},
    {0, "\x89HDF", "an HDF5 file, as Keras's .h5 files are"},
    {0, "\x93NUMPY", "a NumPy array"},
    {0, "GGUF", "a GGUF file"},
    {0, "\x1f\x8b", "compressed with gzip"},
    {0, "\x80\x02", "a Python pickle"},
    {0, "\x80\x03", "a Python pickle"},
    {0, "\x80\x04", "a Python pickle"},
    {0, "\x80\x05", "a Python pickle"},
    {4, "TFL3", "a TensorFlow Lite model"},
    {4, "ORTM", "in ONNX Runtime's own format"},
    {4, "\0\0\0\0{"sv, "a safetensors file, which has only weights"},
    {0, "<!", "a web page"},
    {0, "<html", "a web page"},
    {0, "{", "JSON"},
});

}  // namespace

bool isLfsPointer(std::string_view bytes) { return bytes.starts_with(kFormats.front().mark); }

std::string_view otherFormat(std::string_view bytes) {
  for (const auto& [offset, mark, description] : kFormats) {
    if (bytes.size() >= offset && bytes.substr(offset).starts_with(mark)) return description;
  }
  const auto isText = [](unsigned char letter) {
    return letter >= ' ' || letter == '\n' || letter == '\r' || letter == '\t';
  };
  return bytes.empty() ? "empty" : std::ranges::all_of(bytes.substr(0, 256), isText) ? "text" : "";
}

}  // namespace sol::onnx
