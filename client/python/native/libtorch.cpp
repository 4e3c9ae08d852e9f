#include "client/python/native/libtorch.h"

#include <dlfcn.h>

#include <algorithm>

namespace sol::python {
namespace {

namespace nb = nanobind;

void* findSymbol(const std::string& symbol) {
  if (void* const address = dlsym(RTLD_DEFAULT, symbol.c_str())) return address;
  for (const char* file : {"libtorch_cpu.so", "libtorch_cuda.so", "libtorch_hip.so", "libtorch_xpu.so"}) {
    void* const library = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
    if (void* const address = library == nullptr ? nullptr : dlsym(library, symbol.c_str())) return address;
  }
  return nullptr;
}

// These objects live as long as the process.
struct TensorNames {
  nb::handle impl = PyUnicode_InternFromString("_cdata");
  nb::handle layout = PyUnicode_InternFromString("layout");
  nb::handle nested = PyUnicode_InternFromString("is_nested");
  nb::handle strided = nb::object(nb::module_::import_("torch").attr("strided")).release();
  nb::handle type = nb::object(nb::module_::import_("torch").attr("Tensor")).release();
};

}  // namespace

void* findInLibtorch(const std::string& name) { return findSymbol("aoti_torch_" + name); }

// Older releases write the cause to the standard error instead.
void failInLibtorch(const std::string& name) {
  const auto cause = reinterpret_cast<const char* (*)()>(findSymbol("torch_exception_get_what_without_backtrace"));
  fail(SOL_UNAVAILABLE, "PyTorch's {} has failed: {}", name, cause == nullptr ? "it has printed the cause" : cause());
}

Libtorch::Libtorch() : release(reinterpret_cast<decltype(release)>(findInLibtorch("delete_tensor_object"))) {
  if (release == nullptr) fail(SOL_UNSUPPORTED, "a tensor has no DLPack exchange table, and is not PyTorch's");
  for (const DTypeInfo& info : kDTypes)
    dtypeCodes[info.dtype] = TorchFunction<>(fmt::format("dtype_{}", info.longName))();
  enum : uint8_t { kDlCuda = 2, kDlRocm = 10, kDlOneApi = 14 };
  const bool rocm = !nb::module_::import_("torch.version").attr("hip").is_none();
  dlpackDevices = {{static_cast<int32_t>(TorchDevice::Cpu), kHost.first},
                   {static_cast<int32_t>(TorchDevice::Cuda), rocm ? kDlRocm : kDlCuda},
                   {static_cast<int32_t>(TorchDevice::Xpu), kDlOneApi}};
}

const Libtorch& Libtorch::get() {
  static const Libtorch torch;
  return torch;
}

std::optional<PlacedTensor> Libtorch::read(TensorHandle tensor) const {
  int32_t dtypeCode = 0;
  int32_t deviceCode = 0;
  int32_t index = 0;
  if (dtype(tensor, &dtypeCode) != 0 || deviceType(tensor, &deviceCode) != 0 || deviceIndex(tensor, &index) != 0)
    return std::nullopt;
  const auto known = std::ranges::find(dtypeCodes, dtypeCode, [](const auto& entry) { return entry.second; });
  const auto device = dlpackDevices.find(deviceCode);
  if (known == dtypeCodes.end() || device == dlpackDevices.end()) return std::nullopt;

  void* start = nullptr;
  int64_t count = 0;
  int64_t* sizes = nullptr;
  int64_t* steps = nullptr;
  if (data(tensor, &start) != 0 || rank(tensor, &count) != 0 || shape(tensor, &sizes) != 0 ||
      strides(tensor, &steps) != 0)
    return std::nullopt;
  return PlacedTensor{{start, false, static_cast<int32_t>(known->first), static_cast<int32_t>(count), sizes, steps},
                      {device->second, index}};
}

std::optional<PlacedTensor> readThroughLibtorch(nb::handle tensor) {
  const Libtorch& torch = Libtorch::get();
  static const TensorNames names;
  // The getters would log an error for any other kind.
  const bool plain = nb::isinstance(tensor, names.type) && nb::getattr(tensor, names.layout).is(names.strided) &&
                     nb::getattr(tensor, names.nested).is(Py_False);
  if (!plain) return std::nullopt;
  void* const impl = PyLong_AsVoidPtr(nb::getattr(tensor, names.impl).ptr());
  return torch.read(&impl);
}

}  // namespace sol::python
