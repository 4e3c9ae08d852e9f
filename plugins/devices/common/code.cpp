// Numbers lie as in memory, and lists after their lengths. It is no Cap'n Proto message, for the reason in survey.cpp.
#include "plugins/devices/common/code.h"

#include <cstring>

namespace sol::gpu {
namespace {

struct Writer {
  void bytes(const void* data, size_t count) { written.append(static_cast<const char*>(data), count); }
  size_t length(size_t known) {
    bytes(&known, sizeof known);
    return known;
  }

  std::string written;
};

struct Reader {
  void require(size_t count) const {
    if (count > rest.size()) fail(SOL_INVALID, "the image is cut short");
  }
  void bytes(void* data, size_t count) {
    require(count);
    std::memcpy(data, rest.data(), count);
    rest.remove_prefix(count);
  }
  size_t length(size_t found) {
    bytes(&found, sizeof found);
    require(found);
    return found;
  }

  std::string_view rest;
};

// Writes the value or reads it, so that the two cannot differ.
template <class Stream, class T>
void pass(Stream& stream, T& x) {
  const auto all = [&](auto&... fields) { (pass(stream, fields), ...); };
  if constexpr (std::is_scalar_v<T>) {
    stream.bytes(&x, sizeof x);
  } else if constexpr (std::is_same_v<T, std::string>) {
    x.resize(stream.length(x.size()));
    stream.bytes(x.data(), x.size());
  } else if constexpr (std::is_same_v<T, SizeStep>) {
    all(x.kind, x.a, x.b);
  } else if constexpr (std::is_same_v<T, KernelCode::Product>) {
    all(x.dtype, x.rounds, x.extents, x.spare, x.sums);
    for (auto& operand : x.operands) all(operand.buffer, operand.strides);
  } else if constexpr (std::is_same_v<T, KernelCode::Program>) {
    bool hasProduct = x.product.has_value();
    all(x.code, x.needs, x.groups, hasProduct);
    if (hasProduct) all(x.product ? *x.product : x.product.emplace());
  } else if constexpr (std::is_same_v<T, KernelCode>) {
    all(x.symbol, x.sizes, x.symbols, x.images, x.scratchBytes, x.programs);
  } else {
    x.resize(stream.length(x.size()));
    for (auto& item : x) all(item);
  }
}

}  // namespace

std::string toBytes(KernelCode kernel) {
  Writer writer;
  pass(writer, kernel);
  return std::move(writer.written);
}

std::vector<KernelCode> kernelsIn(std::string_view image) {
  std::vector<KernelCode> kernels;
  for (Reader reader{image}; !reader.rest.empty();) pass(reader, kernels.emplace_back());
  return kernels;
}

}  // namespace sol::gpu
