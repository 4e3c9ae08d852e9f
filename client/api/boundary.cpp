#include "client/api/boundary.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "sdk/arithmetic.h"
#include "support/host/installation.h"

namespace sol::api {
namespace {

constexpr int kMostDimensions = 16;

std::string& message() {
  thread_local std::string text;
  return text;
}

DLDataType inDlpack(DType dtype) { return {infoOf(dtype).code, static_cast<uint8_t>(8 * bytesOf(dtype)), 1}; }

std::vector<int64_t> shapeOf(const DLTensor& tensor) {
  if (tensor.ndim < 0 || tensor.ndim > kMostDimensions)
    fail(SOL_INVALID, "a tensor has from 0 to {} dimensions, not {}", kMostDimensions, tensor.ndim);
  if (tensor.ndim > 0) given(tensor.shape, "a tensor's shape");
  std::vector<int64_t> shape(tensor.shape, tensor.shape + tensor.ndim);
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0) fail(SOL_INVALID, "a tensor's shape is [{}]", fmt::join(shape, ", "));
    count = checkedMul(count, size);
  }
  if (count > kMaxElements)
    fail(SOL_UNSUPPORTED, "a tensor of {} elements is past the limit of {}", count, kMaxElements);
  return shape;
}

bool isRowMajor(const DLTensor& tensor) {
  int64_t stride = 1;
  for (int axis = tensor.ndim - 1; axis >= 0 && tensor.strides != nullptr; stride *= tensor.shape[axis--]) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != stride) return false;
  }
  return true;
}

}  // namespace

const SolSink* lastError() {
  static const SolSink sink{sizeof(SolSink), nullptr,
                            [](void*, SolBytes bytes) { message().assign(bytes.data, bytes.size); }};
  return &sink;
}

DType dtypeOf(DLDataType dtype) {
  if (const std::optional<DType> known = dtypeOfDlpack(dtype.code, dtype.bits); known && dtype.lanes == 1)
    return *known;
  fail(SOL_UNSUPPORTED, "tensors of DLPack's code {} with {} bits and {} lanes are not supported", dtype.code,
       dtype.bits, dtype.lanes);
}

program::Array zerosLike(const DLTensor& tensor) {
  return program::Array::zeros(dtypeOf(tensor.dtype), shapeOf(tensor));
}

program::Array arrayOf(const DLTensor& tensor) {
  if (tensor.device.device_type != kDLCPU && tensor.device.device_type != kDLCUDAHost)
    fail(SOL_UNSUPPORTED, "a tensor lies on DLPack's device {}, and not on the host",
         static_cast<int>(tensor.device.device_type));
  const std::vector<int64_t> shape = shapeOf(tensor);
  if (std::ranges::count(shape, 0) > 0) return zerosLike(tensor);
  const DType dtype = dtypeOf(tensor.dtype);
  const int width = bytesOf(dtype);
  char* const start = static_cast<char*>(given(tensor.data, "a tensor's data")) + tensor.byte_offset;
  const program::Array borrowed = program::Array::borrowed(dtype, shape, start);
  if (isRowMajor(tensor)) return std::bit_cast<uintptr_t>(start) % width == 0 ? borrowed : borrowed.copy();
  program::Array dense = program::Array::blank(dtype, shape);
  for (int64_t position = 0, count = dense.count(); position < count; ++position) {
    int64_t offset = 0;
    for (int64_t axis = tensor.ndim - 1, rest = position; axis >= 0; rest /= shape[axis--])
      offset += rest % shape[axis] * tensor.strides[axis];
    std::memcpy(dense.data.get() + position * width, start + offset * width, width);
  }
  return dense;
}

DLManagedTensor* exported(program::Array array) {
  struct Owner {
    program::Array array;
    std::vector<int64_t> strides;
    DLManagedTensor tensor;
  };
  auto* owner = new Owner{std::move(array), {}, {.dl_tensor = {.device = {kDLCPU, 0}}}};
  program::Array& x = owner->array;
  // DLPack forbids null strides, so a scalar has one that nothing reads.
  owner->strides.resize(std::max<size_t>(x.shape.size(), 1), 1);
  for (size_t axis = x.shape.size(); axis > 1; --axis)
    owner->strides[axis - 2] = owner->strides[axis - 1] * x.shape[axis - 1];
  owner->tensor = {{x.data.get(),
                    {kDLCPU, 0},
                    static_cast<int>(x.shape.size()),
                    inDlpack(x.dtype),
                    x.shape.data(),
                    owner->strides.data(),
                    0},
                   owner,
                   [](DLManagedTensor* self) { delete static_cast<Owner*>(self->manager_ctx); }};
  return &owner->tensor;
}

}  // namespace sol::api

const char* sol_last_error() { return sol::api::message().c_str(); }

const char* sol_version() {
  static const std::string text(sol::version());
  return text.c_str();
}
