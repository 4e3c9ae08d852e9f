// Reads tensors through DLPack's C exchange table, which takes nanoseconds and needs none of the framework's libraries.
// Distributions ship DLPack headers from before that table, so the few fields used here are declared here.
#include "client/python/native/tensors.h"

#include <algorithm>
#include <array>
#include <bit>

#include "client/python/native/libtorch_tensors.h"

namespace sol::python {
namespace {

namespace nb = nanobind;

struct DlTensor {
  char* data;
  int32_t deviceType;
  int32_t deviceIndex;
  int32_t rank;
  uint8_t typeCode;
  uint8_t bits;
  uint16_t lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byteOffset;
};

struct ExchangeTable {
  uint32_t major;
  uint32_t minor;
  const void* older;
  std::array<const void*, 3> unused;
  int (*view)(void* tensor, DlTensor* out);
};

std::optional<DType> dtypeOf(const DlTensor& tensor) {
  enum : uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBrainFloat = 4, kBool = 6 };
  const auto byWidth = [&](const std::array<std::optional<DType>, 4>& dtypes) {
    const auto position = static_cast<size_t>(std::countr_zero(tensor.bits) - 3);
    return std::has_single_bit(tensor.bits) && position < dtypes.size() ? dtypes[position] : std::nullopt;
  };
  switch (tensor.typeCode) {
    case kFloat: return byWidth({std::nullopt, DType::F16, DType::F32, DType::F64});
    case kInt: return byWidth({DType::I8, DType::I16, DType::I32, DType::I64});
    case kUnsigned: return byWidth({DType::U8, DType::U16, DType::U32, DType::U64});
    case kBrainFloat: return DType::BF16;
    case kBool: return DType::Bool;
    default: return std::nullopt;
  }
}

// Null if the type offers none that SOL can use.
const ExchangeTable* tableOf(nb::handle type) {
  // The tensors of one call nearly all have one type. The cache keeps that type alive, and the GIL guards it.
  static std::pair<nb::handle, const ExchangeTable*> last;
  if (last.first.is(type)) return last.second;
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  const bool offered = PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0;
  const auto* table =
      offered ? static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api")) : nullptr;
  const bool usable = table != nullptr && table->major == 1 && table->view != nullptr;
  last.first.dec_ref();
  last = {type.inc_ref(), usable ? table : nullptr};
  return last.second;
}

std::optional<PlacedTensor> readThrough(const ExchangeTable& table, nb::handle tensor) {
  DlTensor found{};
  if (table.view(tensor.ptr(), &found) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::optional<DType> dtype = dtypeOf(found);
  if (!dtype) return std::nullopt;
  const auto rank = static_cast<size_t>(found.rank);
  char* const data = found.data == nullptr ? nullptr : found.data + found.byteOffset;
  return PlacedTensor{{data, *dtype, {found.shape, rank}, {found.strides, rank}},
                      {found.deviceType, found.deviceIndex}};
}

bool liesIn(Place actual, Place wanted) {
  const bool anyIndex = wanted == kHost || wanted.second < 0;
  return actual.first == wanted.first && (anyIndex || actual.second == wanted.second);
}

nb::object tupleOf(const std::vector<int64_t>& numbers) {
  nb::object tuple = nb::steal(PyTuple_New(std::ssize(numbers)));
  if (!tuple.is_valid()) throw nb::python_error();
  for (Py_ssize_t i = 0; i < std::ssize(numbers); ++i)
    PyTuple_SET_ITEM(tuple.ptr(), i, nb::int_(numbers[i]).release().ptr());
  return tuple;
}

}  // namespace

nb::object Allocator::operator()(const client::Layout& layout) const {
  return empty(tupleOf(layout.shape), tupleOf(layout.strides), dtypes[static_cast<size_t>(layout.dtype)]);
}

std::optional<client::TensorView> viewTensor(nb::handle tensor, Place place) {
  const ExchangeTable* const table = tableOf(tensor.type());
  const std::optional<PlacedTensor> found =
      table != nullptr ? readThrough(*table, tensor) : readThroughLibtorch(tensor);
  if (!found || !liesIn(found->place, place)) return std::nullopt;
  const bool empty = std::ranges::find(found->view.shape, 0) != found->view.shape.end();
  return found->view.data != nullptr || empty ? std::optional(found->view) : std::nullopt;
}

}  // namespace sol::python
