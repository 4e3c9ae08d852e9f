// libtorch's stable C interface, of torch/csrc/inductor/aoti_torch/c/shim.h. Its functions are found in the libraries
// that the process has loaded already, so SOL links none of PyTorch.
#pragma once

#include <map>
#include <memory>
#include <span>

#include "client/python/native/tensors.h"

namespace sol::python {

// A pointer to an at::Tensor, which is nothing but a pointer to its TensorImpl.
using TensorHandle = void* const*;
// An at::Tensor that libtorch has made.
using OwnedTensor = std::unique_ptr<void* const, int32_t (*)(TensorHandle)>;

// The numbers of c10/core/DeviceType.h. Under ROCm, PyTorch calls AMD's GPUs CUDA devices too.
enum class TorchDevice : uint8_t { Cpu = 0, Cuda = 1, Xpu = 12 };

// The address of aoti_torch_`name`, or null.
void* findInLibtorch(const std::string& name);

// All of them return 0 if they succeed.
template <class... Arguments>
class TorchFunction {
 public:
  explicit TorchFunction(std::string name)
      : name_(std::move(name)), address_(reinterpret_cast<int32_t (*)(Arguments...)>(findInLibtorch(name_))) {}

  explicit operator bool() const { return address_ != nullptr; }
  int32_t operator()(Arguments... arguments) const {
    if (address_ == nullptr) fail(SOL_UNSUPPORTED, "this PyTorch has no function aoti_torch_{}", name_);
    return address_(arguments...);
  }
  void require(Arguments... arguments) const;

 private:
  std::string name_;
  int32_t (*address_)(Arguments...);
};

[[noreturn]] void failInLibtorch(const std::string& name);

template <class... Arguments>
void TorchFunction<Arguments...>::require(Arguments... arguments) const {
  if ((*this)(arguments...) != 0) failInLibtorch(name_);
}

// The functions that are the same for all devices. Only the first call of get() needs the GIL.
struct Libtorch {
  template <class Result>
  using Getter = TorchFunction<TensorHandle, Result*>;

  static const Libtorch& get();

  OwnedTensor own(TensorHandle handle) const { return {handle, release}; }
  // Nothing if its dtype or its device is one that SOL lacks.
  std::optional<PlacedTensor> read(TensorHandle tensor) const;

  Getter<void*> data{"get_data_ptr"};
  Getter<int64_t> rank{"get_dim"};
  Getter<int64_t*> shape{"get_sizes"};
  Getter<int64_t*> strides{"get_strides"};
  Getter<int32_t> dtype{"get_dtype"};
  Getter<int32_t> deviceType{"get_device_type"};
  Getter<int32_t> deviceIndex{"get_device_index"};
  // (data, rank, shape, strides, offset, dtype, device type, device index)
  TorchFunction<void*, int64_t, const int64_t*, const int64_t*, int64_t, int32_t, int32_t, int32_t, TensorHandle*>
      fromBlob{"create_tensor_from_blob"};
  TorchFunction<int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, TensorHandle*> empty{
      "empty_strided"};
  // (tensor, rank, shape, strides, further offset): another tensor with the same memory.
  TorchFunction<TensorHandle, int64_t, const int64_t*, const int64_t*, int64_t, TensorHandle*> reinterpret{
      "_reinterpret_tensor"};
  TorchFunction<TensorHandle*> undefined{"new_uninitialized_tensor"};
  TorchFunction<TensorHandle, TensorHandle, int32_t> copy{"copy_"};  // (to, from, whether it need not block)
  int32_t (*release)(TensorHandle);
  std::map<DType, int32_t> dtypeCodes;
  std::map<int32_t, int32_t> dlpackDevices;  // By TorchDevice.

 private:
  Libtorch();
};

}  // namespace sol::python
