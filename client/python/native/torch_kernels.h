// PyTorch's own matmul, convolution and attention, on one kind of device. They run on its current stream, and take
// their memory from its allocator. The signatures are those of torch/csrc/inductor/aoti_torch/generated/c_shim_*.h.
#pragma once

#include <sol/plan.h>

#include <vector>

#include "client/python/native/libtorch.h"

namespace sol::python {

// The numbers of torch.nn.attention.SDPBackend.
enum : uint8_t { kFlash = 1, kEfficient = 2, kCudnn = 3 };

using Tensors = std::vector<OwnedTensor>;

// What attention's gradient needs of the forward call, beyond the tensors that the plan saves.
struct AttentionState {
  OwnedTensor seed;  // With `offset`, where its dropout has drawn from the generator. Each kernel has its own form.
  OwnedTensor offset;
  int64_t statisticsRank;  // Some give the log-sum-exp a last dimension of 1.
};

class TorchKernels {
 public:
  static const TorchKernels& of(TorchDevice device);

  // `result` has float32 or the operands' dtype. False, with nothing done, if this PyTorch cannot write it in float32.
  bool matmul(TensorHandle result, const Tensors& operands, int64_t rank, bool widens) const;
  Tensors convolution(const Tensors& operands, std::span<const int64_t> attributes) const;
  // A gradient that is not `wanted` is an undefined tensor.
  Tensors convolutionGradient(const Tensors& operands, std::span<const int64_t> attributes,
                              const std::array<int32_t, 4>& wanted) const;
  // The output, the log-sum-exp, and then the seed and the offset of an AttentionState.
  Tensors attention(const Tensors& operands, std::span<const int64_t> attributes, bool wantsStatistics) const;
  Tensors attentionGradient(const Tensors& operands, std::span<const int64_t> attributes,
                            const std::array<int32_t, 4>& wanted, const AttentionState& state) const;

 private:
  using T = TensorHandle;
  using List = const int64_t*;

  TorchKernels(TorchDevice device, const std::string& prefix);

  TorchDevice device_;
  TorchFunction<T, T, T> mm_;
  TorchFunction<T, T, T, int32_t> widenedMm_;
  TorchFunction<T, T, T, T, double, double> addmm_;
  TorchFunction<T, T, T> bmm_;
  TorchFunction<T, T, T*, List, int64_t, List, int64_t, List, int64_t, int32_t, List, int64_t, int64_t, T*>
      convolution_;
  TorchFunction<T, T, T, List*, int64_t, List, int64_t, List, int64_t, List, int64_t, int32_t, List, int64_t, int64_t,
                const int32_t*, int64_t, T*, T*, T*>
      convolutionBackward_;
  TorchFunction<T, T, T, double, int32_t, T*, double*, T*, T*> hostFlash_;
  TorchFunction<T, T, T, T, T, T, double, int32_t, T*, double*, T*, T*, T*> hostFlashBackward_;
  TorchFunction<T, T, T, double, int32_t, int32_t, double*, T*, T*, T*, T*, int64_t*, int64_t*, T*, T*, T*> flash_;
  TorchFunction<T, T, T, T, T, T, T, T, int64_t, int64_t, double, int32_t, T, T, double*, T*, T*, T*> flashBackward_;
  TorchFunction<T, T, T, T*, int32_t, double, int32_t, double*, T*, T*, T*, T*> efficient_;
  TorchFunction<T, T, T, T, T, T, T, T, T, double, const int32_t*, int64_t, int32_t, double*, T*, T*, T*, T*>
      efficientBackward_;
  TorchFunction<T, T, T, T*, int32_t, double, int32_t, int32_t, double*, T*, T*, T*, T*, int64_t*, int64_t*, T*, T*, T*>
      cudnn_;
  TorchFunction<T, T, T, T, T, T, T, T, T, T, T, int64_t, int64_t, double, int32_t, double*, T*, T*, T*> cudnnBackward_;
};

}  // namespace sol::python
