#include "plugins/frameworks/onnx/reader/tensors.h"

#include <algorithm>
#include <cstring>

#include "plugins/frameworks/onnx/reader/external.h"
#include "sdk/arithmetic.h"

namespace sol::onnx {
namespace {

enum : uint8_t {
  kDims = 1,
  kType = 2,
  kFloats = 4,
  kInt32s = 5,
  kInt64s = 7,
  kName = 8,
  kRaw = 9,
  kDoubles = 10,
  kUint64s = 11,
  kExternal = 13,
  kLocation = 14,
};

constexpr auto kTypes = std::to_array<ElementType>({
    {"undefined", 0},
    {"f32", 32},
    {"u8", 8},
    {"i8", 8},
    {"u16", 16},
    {"i16", 16},
    {"i32", 32},
    {"i64", 64},
    {"string", 0},
    {"bool", 8},
    {"f16", 16},
    {"f64", 64},
    {"u32", 32},
    {"u64", 64},
    {"complex64", 0},
    {"complex128", 0},
    {"bf16", 16},
    {"float8e4m3fn", 8},
    {"float8e4m3fnuz", 8},
    {"float8e5m2", 8},
    {"float8e5m2fnuz", 8},
    {"uint4", 4},
    {"int4", 4},
    {"float4e2m1", 4},
    {"float8e8m0", 8},
    {"uint2", 2},
    {"int2", 2},
    {"float6e2m3", 0},
    {"float6e3m2", 0},
});

// The elements of a tensor's typed field, in the encoding of raw_data.
std::string typedBytes(const Message& tensor, const ElementType& type) {
  if (type.dtype() == DType::F32 || type.dtype() == DType::F64)
    return tensor.fixed(type.bits == 32 ? kFloats : kDoubles);
  const bool large = type.dtype() == DType::U32 || type.dtype() == DType::U64;
  std::string bytes;
  for (const int64_t& value : tensor.integers(large ? kUint64s : type.dtype() == DType::I64 ? kInt64s : kInt32s))
    bytes.append(reinterpret_cast<const char*>(&value), bytesOf(type.dtype()));
  return bytes;
}

// Unpacks sub-byte elements to one per byte, in place. The first element is in the lowest bits.
void spreadOut(uint8_t* elements, int64_t count, int bits) {
  for (int64_t i = count - 1; i >= 0; --i) elements[i] = elements[i * bits / 8] >> (i * bits % 8) & ((1 << bits) - 1);
}

}  // namespace

ElementType elementType(int64_t number) {
  return number >= 0 && number < std::ssize(kTypes) ? kTypes.at(number) : ElementType{"an unknown type", 0};
}

ElementType usableType(int64_t number, std::string_view owner) {
  const ElementType type = elementType(number);
  if (type.bits == 0) fail(SOL_UNSUPPORTED, "{}: tensors of {} are not supported", owner, type.name);
  return type;
}

void* allocate(const SolStorage& storage, size_t bytes) {
  void* const memory = storage.allocate(storage.context, bytes);
  if (memory == nullptr) fail(SOL_UNAVAILABLE, "there is too little memory for a weight of {} bytes", bytes);
  return memory;
}

void readTensor(const Message& tensor, const std::filesystem::path& model, const SolStorage& storage) {
  const std::string owner = fmt::format("the tensor \"{:.200}\"", tensor.bytes(kName));
  const ElementType type = usableType(tensor.integer(kType), owner);
  int64_t count = 1;
  for (const int64_t size : tensor.integers(kDims)) {
    if (size < 0) fail(SOL_INVALID, "{} has a negative size", owner);
    count = std::min(count * std::min(size, kMaxElements + 1), kMaxElements + 1);
  }
  if (count > kMaxElements) fail(SOL_UNSUPPORTED, "{} is past the limit of {} elements", owner, kMaxElements);
  const int64_t bytes = (count * type.bits + 7) / 8;
  const auto room = [&] { return static_cast<uint8_t*>(allocate(storage, count * bytesOf(type.dtype()))); };
  uint8_t* elements = nullptr;
  if (tensor.integer(kLocation) == 1) {
    const ExternalData data(tensor.messages(kExternal), bytes, model, owner);
    data.copyTo(elements = room());
  } else {
    const std::string typed = tensor.has(kRaw) ? "" : typedBytes(tensor, type);
    const std::string_view given = tensor.has(kRaw) ? tensor.bytes(kRaw) : typed;
    if (std::ssize(given) != bytes)
      fail(SOL_INVALID, "{} has {} bytes of data, and its shape needs {}", owner, given.size(), bytes);
    std::memcpy(elements = room(), given.data(), bytes);
  }
  if (type.bits < 8) spreadOut(elements, count, type.bits);
  if (type.dtype() == DType::Bool)
    std::transform(elements, elements + count, elements, [](uint8_t x) { return x != 0; });
}

}  // namespace sol::onnx
