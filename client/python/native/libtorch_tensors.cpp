// The functions are those of torch/csrc/inductor/aoti_torch/c/shim.h. They are found in the library that the process
// has loaded already, so SOL links none of PyTorch.
#include <dlfcn.h>

#include <map>

#include "client/python/native/tensors.h"

namespace sol::python {
namespace {

namespace nb = nanobind;

// A pointer to an at::Tensor, which is nothing but a pointer to its TensorImpl.
using TensorHandle = void* const*;
template <class Result>
using Getter = int32_t (*)(TensorHandle, Result*);  // Returns 0 if it succeeds.

void* openLibtorch() {
  void* const library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) fail(SOL_UNSUPPORTED, "a tensor has no DLPack exchange table, and is not PyTorch's");
  return library;
}

struct Libtorch {
  template <class Function>
  Function find(const std::string& name) const {
    void* const address = dlsym(library, ("aoti_torch_" + name).c_str());
    if (address == nullptr) fail(SOL_UNSUPPORTED, "this PyTorch has no function aoti_torch_{}", name);
    return reinterpret_cast<Function>(address);
  }

  int32_t constant(const std::string& name) const { return find<int32_t (*)()>(name)(); }

  std::map<int32_t, DType> dtypesByCode() const {
    std::map<int32_t, DType> found;
    for (const DTypeInfo& info : kDTypes) found[constant(fmt::format("dtype_{}", info.longName))] = info.dtype;
    return found;
  }

  // PyTorch's numbers are those of c10/core/DeviceType.h. Under ROCm, it calls AMD's GPUs CUDA devices too.
  static std::map<int32_t, int32_t> dlpackDevicesByCode() {
    enum : uint8_t { kCpu = 0, kCuda = 1, kXpu = 12 };
    enum : uint8_t { kDlCuda = 2, kDlRocm = 10, kDlOneApi = 14 };
    const bool rocm = !nb::module_::import_("torch.version").attr("hip").is_none();
    return {{kCpu, kHost.first}, {kCuda, rocm ? kDlRocm : kDlCuda}, {kXpu, kDlOneApi}};
  }

  void* library = openLibtorch();
  Getter<void*> data = find<Getter<void*>>("get_data_ptr");
  Getter<int64_t> rank = find<Getter<int64_t>>("get_dim");
  Getter<int64_t*> shape = find<Getter<int64_t*>>("get_sizes");
  Getter<int64_t*> strides = find<Getter<int64_t*>>("get_strides");
  Getter<int32_t> dtype = find<Getter<int32_t>>("get_dtype");
  Getter<int32_t> deviceType = find<Getter<int32_t>>("get_device_type");
  Getter<int32_t> deviceIndex = find<Getter<int32_t>>("get_device_index");
  std::map<int32_t, DType> dtypes = dtypesByCode();
  std::map<int32_t, int32_t> dlpackDevices = dlpackDevicesByCode();

  // These objects live as long as the process.
  nb::handle implName = PyUnicode_InternFromString("_cdata");
  nb::handle layoutName = PyUnicode_InternFromString("layout");
  nb::handle nestedName = PyUnicode_InternFromString("is_nested");
  nb::handle strided = nb::object(nb::module_::import_("torch").attr("strided")).release();
  nb::handle tensorType = nb::object(nb::module_::import_("torch").attr("Tensor")).release();
};

}  // namespace

std::optional<PlacedTensor> readThroughLibtorch(nb::handle tensor) {
  static const Libtorch torch;
  // The getters would log an error for any other kind.
  const bool plain = nb::isinstance(tensor, torch.tensorType) &&
                     nb::getattr(tensor, torch.layoutName).is(torch.strided) &&
                     nb::getattr(tensor, torch.nestedName).is(Py_False);
  if (!plain) return std::nullopt;
  void* const impl = PyLong_AsVoidPtr(nb::getattr(tensor, torch.implName).ptr());
  int32_t dtypeCode = 0;
  int32_t deviceCode = 0;
  int32_t deviceIndex = 0;
  if (torch.dtype(&impl, &dtypeCode) != 0 || torch.deviceType(&impl, &deviceCode) != 0 ||
      torch.deviceIndex(&impl, &deviceIndex) != 0)
    return std::nullopt;
  const auto dtype = torch.dtypes.find(dtypeCode);
  const auto device = torch.dlpackDevices.find(deviceCode);
  if (dtype == torch.dtypes.end() || device == torch.dlpackDevices.end()) return std::nullopt;

  void* data = nullptr;
  int64_t rank = 0;
  int64_t* shape = nullptr;
  int64_t* strides = nullptr;
  if (torch.data(&impl, &data) != 0 || torch.rank(&impl, &rank) != 0 || torch.shape(&impl, &shape) != 0 ||
      torch.strides(&impl, &strides) != 0)
    return std::nullopt;
  return PlacedTensor{{data, false, static_cast<int32_t>(dtype->second), static_cast<int32_t>(rank), shape, strides},
                      {device->second, deviceIndex}};
}

}  // namespace sol::python
