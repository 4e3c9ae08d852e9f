// Numbers lie as in memory, and lists after their lengths. It is no Cap'n Proto message, for the reason in survey.cpp.
#include "plugins/devices/gpu/format/code.h"

#include <algorithm>
#include <cstring>

#include "sdk/arithmetic.h"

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
    if (count > rest.size()) fail(SOL_INVALID, "the code object is cut short");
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
  } else if constexpr (std::is_same_v<T, KernelCode::Gemm>) {
    all(x.dtype, x.rounds, x.extents, x.spare, x.sums, x.result, x.bias);
    for (auto& operand : x.operands) all(operand.buffer, operand.strides);
  } else if constexpr (std::is_same_v<T, KernelCode::Dispatch>) {
    bool hasGemm = x.gemm.has_value();
    all(x.code, x.needs, x.groups, hasGemm);
    if (hasGemm) all(x.gemm ? *x.gemm : x.gemm.emplace());
  } else if constexpr (std::is_same_v<T, KernelCode>) {
    all(x.symbol, x.sizes, x.symbols, x.textures, x.scratchBytes, x.programs);
  } else {
    x.resize(stream.length(x.size()));
    for (auto& item : x) all(item);
  }
}

}  // namespace

std::vector<int64_t> evaluateSizes(const std::vector<SizeStep>& steps, const int64_t* symbols) {
  using enum SizeStep::Kind;
  std::vector<int64_t> sizes;
  sizes.reserve(steps.size());
  for (const auto [kind, a, b] : steps) {
    switch (kind) {
      case Constant: sizes.push_back(a); break;
      case Symbol: sizes.push_back(symbols[a]); break;
      case Add: sizes.push_back(checkedAdd(sizes[a], sizes[b])); break;
      case Mul: sizes.push_back(checkedMul(sizes[a], sizes[b])); break;
      case FloorDiv: sizes.push_back(floorQuotient(sizes[a], sizes[b])); break;
      case Min: sizes.push_back(std::min(sizes[a], sizes[b])); break;
      case Max: sizes.push_back(std::max(sizes[a], sizes[b])); break;
    }
  }
  return sizes;
}

std::string toBytes(KernelCode kernel) {
  Writer writer;
  pass(writer, kernel);
  return std::move(writer.written);
}

std::vector<KernelCode> kernelsIn(std::string_view binary) {
  std::vector<KernelCode> kernels;
  for (Reader reader{binary}; !reader.rest.empty();) pass(reader, kernels.emplace_back());
  return kernels;
}

}  // namespace sol::gpu
