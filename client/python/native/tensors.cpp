// Reads tensors through DLPack's C exchange table, which takes nanoseconds and needs none of the framework's libraries.
// Distributions ship DLPack headers from before that table, so the few fields used here are declared here.
#include "client/python/native/tensors.h"

#include <algorithm>
#include <array>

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
  const std::optional<DType> dtype = dtypeOfDlpack(found.typeCode, found.bits);
  if (!dtype) return std::nullopt;

  char* const data = found.data == nullptr ? nullptr : found.data + found.byteOffset;
  return PlacedTensor{{data, false, static_cast<int32_t>(*dtype), found.rank, found.shape, found.strides},
                      {found.deviceType, found.deviceIndex}};
}

bool liesIn(DlpackDevice actual, DlpackDevice wanted) {
  constexpr int32_t kOneApi = 14;  // Releases differ in how DLPack counts these. The guards know a tensor's device.
  const bool anyIndex = wanted == kHost || wanted.first == kOneApi;
  return actual.first == wanted.first && (anyIndex || actual.second == wanted.second);
}

}  // namespace

bool hasNoElements(const SolView& tensor) { return std::count(tensor.shape, tensor.shape + tensor.rank, 0) > 0; }

std::optional<SolView> viewTensor(nb::handle tensor, DlpackDevice device) {
  const ExchangeTable* const table = tableOf(tensor.type());
  const std::optional<PlacedTensor> found =
      table != nullptr ? readThrough(*table, tensor) : readThroughLibtorch(tensor);
  if (!found || !liesIn(found->device, device)) return std::nullopt;
  return found->view.data != nullptr || hasNoElements(found->view) ? std::optional(found->view) : std::nullopt;
}

}  // namespace sol::python
