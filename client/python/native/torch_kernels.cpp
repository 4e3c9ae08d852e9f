#include "client/python/native/torch_kernels.h"

#include <array>
#include <bit>
#include <utility>

namespace sol::python {
namespace {

// Takes the handles that a function returns, and frees those that are not picked.
class Returned {
 public:
  Returned() = default;
  Returned(const Returned&) = delete;
  Returned& operator=(const Returned&) = delete;
  ~Returned() {
    for (const TensorHandle handle : handles_) Libtorch::get().own(handle);
  }

  TensorHandle* operator[](size_t i) { return &handles_.at(i); }
  Tensors pick(std::initializer_list<size_t> some) {
    Tensors picked;
    for (const size_t i : some) picked.push_back(Libtorch::get().own(std::exchange(handles_.at(i), nullptr)));
    return picked;
  }

 private:
  std::array<TensorHandle, 9> handles_{};
};

struct Geometry {
  explicit Geometry(std::span<const int64_t> attributes)
      : rank((std::ssize(attributes) - 2) / 4),
        strides(attributes.data()),
        dilations(strides + rank),
        padding(dilations + rank),
        outputPadding(padding + rank),
        transposed(static_cast<int32_t>(outputPadding[rank])),
        groups(attributes.back()) {}

  int64_t rank;
  const int64_t* strides;
  const int64_t* dilations;
  const int64_t* padding;
  const int64_t* outputPadding;
  int32_t transposed;
  int64_t groups;
};

// `count` is how many of the operands are attention's own.
struct Attention {
  Attention(const Tensors& operands, size_t count, std::span<const int64_t> attributes)
      : query(operands[0].get()),
        key(operands[1].get()),
        value(operands[2].get()),
        bias(count > 3 ? operands[3].get() : nullptr),
        kernel(attributes[SOL_ATTENTION_KERNEL]),
        causal(static_cast<int32_t>(attributes[SOL_ATTENTION_CAUSAL])),
        scale(std::bit_cast<double>(attributes[SOL_ATTENTION_SCALE])),
        dropout(std::bit_cast<double>(attributes[SOL_ATTENTION_DROPOUT])) {
    if (kernel < kFlash || kernel > kCudnn) fail(SOL_UNSUPPORTED, "PyTorch has no attention kernel {}", kernel);
  }

  TensorHandle* optionalBias() { return bias == nullptr ? nullptr : &bias; }

  TensorHandle query;
  TensorHandle key;
  TensorHandle value;
  TensorHandle bias;
  int64_t kernel;
  int32_t causal;
  double scale;
  double dropout;
};

int64_t tokensOf(TensorHandle tensor) {
  int64_t* shape = nullptr;
  Libtorch::get().shape.require(tensor, &shape);
  return shape[2];
}

}  // namespace

TorchKernels::TorchKernels(TorchDevice device, const std::string& prefix)
    : device_(device),
      mm_(prefix + "mm_out"),
      widenedMm_(prefix + "mm_dtype_out"),
      addmm_(prefix + "addmm_out"),
      bmm_(prefix + "bmm_out"),
      convolution_(prefix + "convolution"),
      convolutionBackward_(prefix + "convolution_backward"),
      hostFlash_(prefix + "_scaled_dot_product_flash_attention_for_cpu"),
      hostFlashBackward_(prefix + "_scaled_dot_product_flash_attention_for_cpu_backward"),
      flash_(prefix + "_scaled_dot_product_flash_attention"),
      flashBackward_(prefix + "_scaled_dot_product_flash_attention_backward"),
      efficient_(prefix + "_scaled_dot_product_efficient_attention"),
      efficientBackward_(prefix + "_scaled_dot_product_efficient_attention_backward"),
      cudnn_(prefix + "_scaled_dot_product_cudnn_attention"),
      cudnnBackward_(prefix + "_scaled_dot_product_cudnn_attention_backward") {}

const TorchKernels& TorchKernels::of(TorchDevice device) {
  static const TorchKernels cpu(TorchDevice::Cpu, "cpu_");
  static const TorchKernels cuda(TorchDevice::Cuda, "cuda_");
  static const TorchKernels xpu(TorchDevice::Xpu, "xpu_");
  if (device == TorchDevice::Cpu) return cpu;
  return device == TorchDevice::Cuda ? cuda : xpu;
}

bool TorchKernels::matmul(TensorHandle result, const Tensors& operands, int64_t rank, bool widens) const {
  const TensorHandle a = operands[0].get();
  const TensorHandle b = operands[1].get();
  if (widens) return widenedMm_ && widenedMm_(result, a, b, Libtorch::get().dtypeCodes.at(DType::F32)) == 0;
  if (operands.size() == 3) {
    addmm_.require(result, operands[2].get(), a, b, 1, 1);
  } else {
    const auto& multiply = rank == 2 ? mm_ : bmm_;
    multiply.require(result, a, b);
  }
  return true;
}

Tensors TorchKernels::convolution(const Tensors& operands, std::span<const int64_t> attributes) const {
  const Geometry g(attributes);
  Returned out;
  convolution_.require(operands[0].get(), operands[1].get(), nullptr, g.strides, g.rank, g.padding, g.rank, g.dilations,
                       g.rank, g.transposed, g.outputPadding, g.rank, g.groups, out[0]);
  return out.pick({0});
}

Tensors TorchKernels::convolutionGradient(const Tensors& operands, std::span<const int64_t> attributes,
                                          const std::array<int32_t, 4>& wanted) const {
  const Geometry g(attributes);
  Returned out;
  convolutionBackward_.require(operands[2].get(), operands[0].get(), operands[1].get(), nullptr, 0, g.strides, g.rank,
                               g.padding, g.rank, g.dilations, g.rank, g.transposed, g.outputPadding, g.rank, g.groups,
                               wanted.data(), 3, out[0], out[1], out[2]);
  return out.pick({0, 1});
}

Tensors TorchKernels::attention(const Tensors& operands, std::span<const int64_t> attributes,
                                bool wantsStatistics) const {
  Attention a(operands, operands.size(), attributes);
  const int32_t statistics = wantsStatistics ? 1 : 0;
  Returned out;
  int64_t longest = 0;
  if (device_ == TorchDevice::Cpu) {
    hostFlash_.require(a.query, a.key, a.value, a.dropout, a.causal, a.optionalBias(), &a.scale, out[0], out[1]);
  } else if (a.kernel == kEfficient) {
    efficient_.require(a.query, a.key, a.value, a.optionalBias(), statistics, a.dropout, a.causal, &a.scale, out[0],
                       out[1], out[6], out[7]);
  } else if (a.kernel == kCudnn) {
    cudnn_.require(a.query, a.key, a.value, a.optionalBias(), statistics, a.dropout, a.causal, 0, &a.scale, out[0],
                   out[1], out[2], out[3], &longest, &longest, out[6], out[7], out[8]);
  } else {
    if (a.bias != nullptr) fail(SOL_UNSUPPORTED, "flash attention takes no mask");
    flash_.require(a.query, a.key, a.value, a.dropout, a.causal, 0, &a.scale, out[0], out[1], out[2], out[3], &longest,
                   &longest, out[6], out[7], out[8]);
  }
  return out.pick({0, 1, 6, 7});
}

Tensors TorchKernels::attentionGradient(const Tensors& operands, std::span<const int64_t> attributes,
                                        const std::array<int32_t, 4>& wanted, const AttentionState& state) const {
  const size_t count = operands.size() - 3;
  Attention a(operands, count, attributes);
  const TensorHandle output = operands[count].get();
  const TensorHandle statistics = operands[count + 1].get();
  const TensorHandle gradient = operands[count + 2].get();
  if (wanted[3] != 0 && a.kernel != kEfficient)
    fail(SOL_UNSUPPORTED, "this attention kernel gives its mask no gradient");
  Returned out;
  Libtorch::get().undefined.require(out[8]);
  const TensorHandle none = *out[8];
  const TensorHandle bias = a.bias == nullptr ? none : a.bias;
  if (device_ == TorchDevice::Cpu) {
    hostFlashBackward_.require(gradient, a.query, a.key, a.value, output, statistics, a.dropout, a.causal,
                               a.optionalBias(), &a.scale, out[0], out[1], out[2]);
  } else if (a.kernel == kEfficient) {
    efficientBackward_.require(gradient, a.query, a.key, a.value, bias, output, statistics, state.seed.get(),
                               state.offset.get(), a.dropout, wanted.data(), 4, a.causal, &a.scale, out[0], out[1],
                               out[2], out[3]);
  } else if (a.kernel == kCudnn) {
    cudnnBackward_.require(gradient, a.query, a.key, a.value, output, statistics, state.seed.get(), state.offset.get(),
                           bias, none, none, tokensOf(a.query), tokensOf(a.key), a.dropout, a.causal, &a.scale, out[0],
                           out[1], out[2]);
  } else {
    flashBackward_.require(gradient, a.query, a.key, a.value, output, statistics, none, none, tokensOf(a.query),
                           tokensOf(a.key), a.dropout, a.causal, state.seed.get(), state.offset.get(), &a.scale, out[0],
                           out[1], out[2]);
  }
  return out.pick({0, 1, 2, 3});
}

}  // namespace sol::python
