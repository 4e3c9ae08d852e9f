#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <utility>

#include "sdk/dtype.h"
#include "sdk/wire.h"
#include "timing/backend.h"
#include "timing/comparer.h"

namespace sol::timing {
namespace {

// In a real network each layer's weights come from main memory. Trials take theirs in turn from a pool that is larger
// than the caches.
constexpr size_t kWeightPoolBytes = 96U << 20U;
// Of a tensor in the host's memory, or one that has to be downloaded. A device refuses what it has no room for.
constexpr size_t kMostHostBytes = 1U << 30U;

// Floats repeat a pattern of random numbers, and other elements are all one or all zero. Any bytes from 0x38 to 0x3f
// make a modest float of any width.
std::string patternOf(DType dtype) {
  static const std::vector<float> kPattern = [] {
    std::vector<float> values(65521);  // A prime, so that rows differ.
    std::minstd_rand random;           // NOLINT(bugprone-random-generator-seed): trials should repeat.
    std::ranges::generate(values, [&] { return std::uniform_real_distribution<float>(-1, 1)(random); });
    return values;
  }();
  std::string uniform(kPattern.size() * sizeof(float), dtype == DType::Bool ? 1 : 0);
  for (size_t i = 0; i < uniform.size() && isFloat(dtype); ++i) {
    uniform[i] = static_cast<char>(0x3c + static_cast<int>(3.9 * kPattern[i % kPattern.size()]));
  }
  if (dtype == DType::F32) std::memcpy(uniform.data(), kPattern.data(), uniform.size());
  return uniform;
}

// Integers must agree exactly, so each of their bytes counts as a number.
std::vector<float> numbersIn(const std::vector<uint8_t>& raw, DType dtype) {
  if (!isFloat(dtype)) return {raw.begin(), raw.end()};
  std::vector<float> numbers(raw.size() / bytesOf(dtype));
  if (dtype == DType::F32) std::memcpy(numbers.data(), raw.data(), raw.size());
  for (size_t i = 0; i < numbers.size() && dtype != DType::F32; ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, &raw[i * bytesOf(dtype)], bytesOf(dtype));
    numbers[i] = static_cast<float>(decodeFloat(dtype, bits));
  }
  return numbers;
}

// Relative to the largest element. Sums in another order may round to a neighbouring 16-bit float.
float toleranceOf(DType dtype) { return dtype == DType::BF16 ? 0x1p-7F : dtype == DType::F16 ? 0x1p-10F : 1e-4F; }

bool agree(const std::vector<float>& reference, const std::vector<float>& other, DType dtype) {
  float largest = 0;
  for (const float x : reference) largest = std::isfinite(x) ? std::max(largest, std::fabs(x)) : largest;
  return std::ranges::equal(reference, other, [&](float a, float b) {
    return a == b || (std::isnan(a) && std::isnan(b)) || std::fabs(a - b) <= toleranceOf(dtype) * largest;
  });
}

// One kernel's operands.
class Bench {
 public:
  Bench(wire::MeasureRequest::Reader request, Backend& backend, const Module& module)
      : backend_(backend),
        queue_(backend.runtime, request.getThreads(), backend.device),
        pool_(filled(kWeightPoolBytes, DType::F32)),
        sizes_(vectorOf<int64_t>(request.getSizes())) {
    for (const auto operand : request.getOperands()) {
      const auto dtype = static_cast<DType>(operand.getDtype());
      const SolKernel* comparer = operand.hasComparer() ? module.find(operand.getComparer().cStr()) : nullptr;
      const size_t unit = comparer == nullptr ? 1 : kComparedRow * bytesOf(dtype);
      const size_t bytes = (operand.getBytes() + unit - 1) / unit * unit;
      const bool staysOnDevice = hasOwnMemory(backend.runtime) && (comparer != nullptr || !operand.getIsOutput());
      if (bytes > kMostHostBytes && !staysOnDevice)
        fail(SOL_UNSUPPORTED, "a tensor of {} bytes is too large for a trial", bytes);
      const bool isTexture = operand.getTextureWidth() > 0;
      const bool pooled = operand.getParameter() && dtype == DType::F32 && bytes <= kWeightPoolBytes / 2;
      operands_.push_back({dtype, bytes, operand.getIsOutput(), isTexture, comparer});
      if (!pooled || isTexture) operands_.back().memory = isTexture ? textureFor(operand, dtype) : filled(bytes, dtype);
    }
    if (operands_.empty()) fail(SOL_UNSUPPORTED, "its tensors are too large for a trial");
  }

  double run(const SolKernel* kernel) {
    std::vector<void*> buffers;
    for (const Operand& operand : operands_) {
      if (!operand.memory && cursor_ + operand.bytes > kWeightPoolBytes) cursor_ = 0;
      buffers.push_back(operand.memory ? operand.memory.get() : static_cast<char*>(pool_.get()) + cursor_);
      if (!operand.memory) cursor_ += (operand.bytes + 63) / 64 * 64;
    }
    return backend_.time(queue_, [&] { queue_.launch(kernel, buffers, sizes_); });
  }

  // Whether the kernel's results agree with those of the first that was tried. Each starts from the same inputs, and
  // with outputs that hold no earlier result.
  bool agrees(const SolKernel* kernel) {
    for (const Operand& each : operands_) {
      // NaN, in a float of any width. A texture takes it in one piece.
      const std::string unset(each.isTexture ? each.bytes : std::min<size_t>(each.bytes, 1U << 24U), '\xff');
      if (each.isOutput) backend_.fill(queue_, each.memory.get(), each.bytes, unset);
    }
    cursor_ = 0;
    run(kernel);
    return std::ranges::all_of(operands_, [&](Operand& each) {
      return !each.isOutput || (each.comparer == nullptr ? agreesOnHost(each) : agreesOnDevice(each));
    });
  }

 private:
  struct Operand {
    DType dtype;
    size_t bytes;
    bool isOutput;
    bool isTexture;
    const SolKernel* comparer;
    DeviceMemory memory;  // Null for a weight in the pool.
    // The first result of an output, on the device if it has a comparer.
    DeviceMemory reference;
    std::vector<float> numbers;
  };

  std::vector<float> downloaded(const void* memory, size_t bytes, DType dtype) {
    std::vector<uint8_t> raw(bytes);
    queue_.download(raw.data(), memory, raw.size());
    return numbersIn(raw, dtype);
  }

  bool agreesOnHost(Operand& output) {
    const std::vector<float> numbers = downloaded(output.memory.get(), output.bytes, output.dtype);
    if (output.numbers.empty()) output.numbers = numbers;
    return agree(output.numbers, numbers, output.dtype);
  }

  bool agreesOnDevice(Operand& output) {
    if (!output.reference) {
      output.reference = std::exchange(output.memory, queue_.allocate(output.bytes));
      return true;
    }
    return largestGap(output, 1) <= toleranceOf(output.dtype) * largestGap(output, 0);
  }

  // As comparer.h describes it.
  float largestGap(const Operand& output, float k) {
    const auto rows = static_cast<int64_t>(output.bytes) / bytesOf(output.dtype) / kComparedRow;
    const DeviceMemory factor = queue_.allocate(sizeof k);
    const DeviceMemory gaps = queue_.allocate(rows * sizeof(float));
    queue_.upload(factor.get(), &k, sizeof k);
    const std::vector<void*> buffers{output.reference.get(), output.memory.get(), factor.get(), gaps.get()};
    queue_.launch(output.comparer, buffers, std::vector{rows});
    return std::ranges::max(downloaded(gaps.get(), rows * sizeof(float), DType::F32));
  }

  DeviceMemory filled(size_t bytes, DType dtype) {
    DeviceMemory memory = queue_.allocate(bytes);
    backend_.fill(queue_, memory.get(), bytes, patternOf(dtype));
    return memory;
  }

  DeviceMemory textureFor(wire::Operand::Reader operand, DType dtype) {
    DeviceMemory texture =
        queue_.allocateTexture(operand.getTextureWidth(), operand.getTextureHeight(), bytesOf(dtype));
    std::string texels = patternOf(dtype);
    while (texels.size() < operand.getBytes()) texels += texels;
    queue_.upload(texture.get(), texels.data(), operand.getBytes());
    return texture;
  }

  Backend& backend_;
  Queue queue_;
  DeviceMemory pool_;
  std::vector<int64_t> sizes_;
  std::vector<Operand> operands_;
  size_t cursor_ = 0;
};

}  // namespace

std::string benchmarkKernels(wire::MeasureRequest::Reader request, Backend& backend) {
  const Module module(backend.runtime, viewOf(request.getCode()), backend.device);
  Bench bench(request, backend, module);
  const double start = now();

  // A candidate that gives another result, or for which no time is left, is not run again.
  std::vector<const SolKernel*> kernels(request.getSymbols().size());
  std::vector<double> otherwise(kernels.size(), NAN);
  for (unsigned i = 0; i < kernels.size() && (i < 2 || now() < start + request.getLimitSeconds() / 2); ++i) {
    const SolKernel* kernel = module.find(request.getSymbols()[i].cStr());
    otherwise[i] = HUGE_VAL;
    try {
      if (bench.agrees(kernel)) kernels[i] = kernel;
    } catch (const Error&) {  // Only a driver knows whether a candidate fits its registers.
      if (i == 0) throw;
    }
  }
  return timeInterleaved(
      backend, kernels.size(), [&](size_t i) { return kernels[i] == nullptr ? otherwise[i] : bench.run(kernels[i]); },
      request.getThreads(), request.getSeconds(), start + request.getLimitSeconds());
}

}  // namespace sol::timing
