#include "client/program/array.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <numeric>

#include "sdk/arithmetic.h"

namespace sol::program {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kHugePage = 2U << 20U;

uint64_t bitsAt(const Array& x, int64_t position) {
  uint64_t bits = 0;
  std::memcpy(&bits, x.data.get() + position * bytesOf(x.dtype), bytesOf(x.dtype));
  return bits;
}

template <class T>
void add(T* __restrict sum, const T* __restrict term, int64_t count) {
  for (int64_t i = 0; i < count; ++i) sum[i] += term[i];
}

int64_t productOf(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, checkedMul);
}

}  // namespace

Label freshLabel() {
  static std::atomic<Label> next;
  return next++;
}

std::shared_ptr<char> allocate(size_t bytes) {
  const size_t unit = bytes >= 16 * kHugePage ? kHugePage : kLine;
  const size_t whole = (bytes / unit + 1) * unit;
  auto* const memory = static_cast<char*>(std::aligned_alloc(unit, whole));
  if (memory != nullptr && unit == kHugePage) madvise(memory, whole, MADV_HUGEPAGE);
  return memory == nullptr ? nullptr : std::shared_ptr<char>(memory, std::free);
}

Array Array::blank(DType dtype, std::vector<int64_t> shape) {
  Array x{dtype, std::move(shape)};
  if (std::ranges::any_of(x.shape, [](int64_t size) { return size < 0; }) || x.count() > kMaxElements)
    fail(SOL_UNSUPPORTED, "{} has a negative size, or is past the limit of {} elements", x.text(), kMaxElements);
  x.data = allocate(x.bytes());
  if (!x.data) fail(SOL_UNAVAILABLE, "there is too little memory for {}", x.text());
  return x;
}

Array Array::zeros(DType dtype, std::vector<int64_t> shape) {
  Array x = blank(dtype, std::move(shape));
  std::memset(x.data.get(), 0, x.bytes());
  return x;
}

Array Array::of(int64_t number) {
  Array x = blank(DType::I64, {});
  std::memcpy(x.data.get(), &number, sizeof number);
  return x;
}

Array Array::borrowed(DType dtype, std::vector<int64_t> shape, void* data) {
  if (data == nullptr) return blank(dtype, std::move(shape));
  return {dtype, std::move(shape), {std::shared_ptr<char>(), static_cast<char*>(data)}};
}

int64_t Array::count() const { return productOf(shape); }

int64_t Array::integer(int64_t position) const {
  if (isFloat(dtype)) return real(position) != 0 ? 1 : 0;
  const int unused = 64 - 8 * bytesOf(dtype);
  const uint64_t bits = bitsAt(*this, position);
  return isSigned(dtype) ? static_cast<int64_t>(bits << unused) >> unused : static_cast<int64_t>(bits);
}

double Array::real(int64_t position) const { return decodeFloat(dtype, bitsAt(*this, position)); }

Array Array::copy() const {
  Array x = blank(dtype, shape);
  std::memcpy(x.data.get(), data.get(), bytes());
  return x;
}

std::string Array::text() const { return fmt::format("{}[{}]", longNameOf(dtype), fmt::join(shape, ", ")); }

void addTo(Array& sum, const Array& term) {
  if (sum.dtype != term.dtype || sum.shape != term.shape)
    fail(SOL_INVALID, "a gradient of {} does not fit a tensor of {}", term.text(), sum.text());
  if (sum.data.use_count() != 1) sum = sum.copy();
  void* const to = sum.data.get();
  const void* const from = term.data.get();
  const int64_t count = sum.count();
  if (sum.dtype == DType::F32) return add(static_cast<float*>(to), static_cast<const float*>(from), count);
  if (sum.dtype == DType::F64) return add(static_cast<double*>(to), static_cast<const double*>(from), count);
  for (int64_t i = 0; i < count; ++i)
    static_cast<uint16_t*>(to)[i] = encodeFloat(sum.dtype, sum.real(i) + term.real(i));
}

size_t axisIn(int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(rank);
  if (axis < -count || axis >= count) fail(SOL_INVALID, "it uses dimension {} of a tensor that has {}", axis, rank);
  return axis < 0 ? axis + count : axis;
}

Array join(std::span<const Array> parts, int64_t axis, bool keeps) {
  const Array& first = parts.front();
  const size_t at = axisIn(axis, first.shape.size() + (keeps ? 0 : 1));
  std::vector<int64_t> shape = first.shape;
  std::vector<Label> labels = first.labels ? *first.labels : std::vector(shape.size(), kSteady);
  if (!keeps) {
    shape.insert(shape.begin() + at, 0);
    labels.insert(labels.begin() + at, 0);
  }
  std::tie(shape[at], labels[at]) = std::pair(0, freshLabel());
  for (const Array& part : parts) {
    std::vector<int64_t> fitted = part.shape;
    if (keeps && at < fitted.size()) fitted[at] = first.shape[at];
    if (part.dtype != first.dtype || fitted != first.shape)
      fail(SOL_INVALID, "it joins {} and {}", first.text(), part.text());
    shape[at] += keeps ? part.shape[at] : 1;
  }
  Array whole = Array::blank(first.dtype, shape);
  whole.labels = std::make_shared<const std::vector<Label>>(std::move(labels));
  const int64_t rows = whole.count() == 0 ? 0 : productOf(std::span(shape).first(at));
  char* next = whole.data.get();
  for (int64_t row = 0; row < rows; ++row) {
    for (const Array& part : parts)
      next = std::copy_n(part.data.get() + part.bytes() / rows * row, part.bytes() / rows, next);
  }
  return whole;
}

std::vector<Array> split(const Array& whole, int64_t axis, const std::vector<int64_t>& lengths, bool keeps) {
  const size_t at = axisIn(axis, whole.shape.size());
  if (std::accumulate(lengths.begin(), lengths.end(), int64_t{0}, checkedAdd) != whole.shape[at])
    fail(SOL_INVALID, "it cannot split {} into [{}]", whole.text(), fmt::join(lengths, ", "));
  std::vector<Label> own = whole.labels ? *whole.labels : std::vector(whole.shape.size(), kSteady);
  own[at] = kSteady;
  if (!keeps) own.erase(own.begin() + at);
  const auto labels = std::make_shared<const std::vector<Label>>(std::move(own));
  std::vector<Array> parts;
  for (const int64_t length : lengths) {
    std::vector<int64_t> shape = whole.shape;
    shape[at] = length;
    if (!keeps) shape.erase(shape.begin() + at);
    parts.emplace_back(Array::blank(whole.dtype, shape)).labels = labels;
  }
  const int64_t rows = whole.count() == 0 ? 0 : productOf(std::span(whole.shape).first(at));
  const char* next = whole.data.get();
  for (int64_t row = 0; row < rows; ++row) {
    for (const Array& part : parts) {
      const int64_t bytes = part.bytes() / rows;
      std::memcpy(part.data.get() + bytes * row, next, bytes);
      next += bytes;
    }
  }
  return parts;
}

}  // namespace sol::program
