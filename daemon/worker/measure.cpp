#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "daemon/worker/tasks.h"
#include "daemon/worker/timing.h"
#include "ir/image.h"
#include "ir/serialize.h"
#include "sdk/runtime.h"
#include "sdk/wire.h"

namespace sol::worker {
namespace {

// In a real network each layer's weights come from main memory. Trials take theirs in turn from a pool that is larger
// than the caches.
constexpr size_t kWeightPoolBytes = 96U << 20U;
constexpr size_t kLargestTrialBytes = 1U << 30U;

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

DeviceMemory filled(Queue& queue, size_t bytes, DType dtype) {
  const std::string pattern = patternOf(dtype);
  DeviceMemory memory = queue.allocate(bytes);
  for (size_t done = 0; done < bytes; done += pattern.size()) {
    queue.upload(static_cast<char*>(memory.get()) + done, pattern.data(), std::min(pattern.size(), bytes - done));
  }
  return memory;
}

// Integers must agree exactly, so each of their bytes counts as a number.
std::vector<float> numbersIn(const std::vector<uint8_t>& raw, DType dtype) {
  if (!isFloat(dtype)) return {raw.begin(), raw.end()};
  std::vector<float> numbers(raw.size() / bytesOf(dtype));
  if (dtype == DType::F32) std::memcpy(numbers.data(), raw.data(), raw.size());
  for (size_t i = 0; i < numbers.size() && dtype != DType::F32; ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, &raw[i * bytesOf(dtype)], bytesOf(dtype));
    numbers[i] = static_cast<float>(ir::Scalar::ofBits(dtype, bits).real);
  }
  return numbers;
}

// One kernel's operands.
class Bench {
 public:
  explicit Bench(wire::MeasureRequest::Reader request, const SolRuntimePlugin& runtime)
      : queue_(runtime, request.getTarget().getThreads(), request.getDevice()),
        pool_(filled(queue_, kWeightPoolBytes, DType::F32)),
        sizes_(vectorOf<int64_t>(request.getSizes())) {
    const ir::Graph kernel = ir::fromBytes(viewOf(request.getKernel()));
    std::vector<ir::Port> ports = kernel.inputs();
    ports.push_back(kernel.outputs().at(0));
    for (const ir::Port& port : ports) {
      const ir::Type& type = kernel[port.node].type;
      const auto bytes = static_cast<size_t>((product(type.shape) * bytesOf(type.dtype)).evaluate(sizes_));
      if (bytes > kLargestTrialBytes) fail(SOL_UNSUPPORTED, "a tensor of {} bytes is too large for a trial", bytes);
      const bool pooled = port.parameter && type.dtype == DType::F32 && bytes <= kWeightPoolBytes / 2;
      operands_.push_back(port.image > 0 ? imageFor(type, port.image)
                                         : Operand{bytes, pooled ? nullptr : filled(queue_, bytes, type.dtype)});
      outputType_ = type.dtype;
    }
  }

  double run(const SolKernel* kernel) {
    std::vector<void*> buffers;
    for (const Operand& operand : operands_) {
      if (!operand.memory && cursor_ + operand.bytes > kWeightPoolBytes) cursor_ = 0;
      buffers.push_back(operand.memory ? operand.memory.get() : static_cast<char*>(pool_.get()) + cursor_);
      if (!operand.memory) cursor_ += (operand.bytes + 63) / 64 * 64;
    }
    const double start = now();
    queue_.launch(kernel, buffers.data(), sizes_.data());
    queue_.finish();
    return now() - start;
  }

  // Always from the same inputs, and into an output that holds no earlier result.
  std::vector<float> resultOf(const SolKernel* kernel) {
    const Operand& output = operands_.back();
    std::vector<uint8_t> raw(output.bytes, UINT8_MAX);  // NaN, in a float of any width.
    queue_.upload(output.memory.get(), raw.data(), raw.size());
    cursor_ = 0;
    run(kernel);
    queue_.download(raw.data(), output.memory.get(), raw.size());
    return numbersIn(raw, outputType_);
  }

  // Of the largest element. Sums in another order may round to a neighbouring 16-bit float.
  float tolerance() const {
    return outputType_ == DType::BF16 ? 0x1p-7F : outputType_ == DType::F16 ? 0x1p-10F : 1e-4F;
  }

 private:
  struct Operand {
    size_t bytes;
    DeviceMemory memory;  // Null for a weight in the pool.
  };

  Operand imageFor(const ir::Type& type, int greatestHeight) {
    const auto [width, height] = imageExtents(type.shape, greatestHeight);
    Operand image{static_cast<size_t>((width * height * ir::kTexel * bytesOf(type.dtype)).evaluate(sizes_)),
                  queue_.allocateImage(width.evaluate(sizes_), height.evaluate(sizes_), bytesOf(type.dtype))};
    std::string texels = patternOf(type.dtype);
    while (texels.size() < image.bytes) texels += texels;
    queue_.upload(image.memory.get(), texels.data(), image.bytes);
    return image;
  }

  Queue queue_;
  DeviceMemory pool_;
  std::vector<int64_t> sizes_;
  std::vector<Operand> operands_;
  size_t cursor_ = 0;
  DType outputType_ = DType::F32;
};

bool agree(const std::vector<float>& reference, const std::vector<float>& other, float tolerance) {
  float largest = 0;
  for (const float value : reference) largest = std::isfinite(value) ? std::max(largest, std::fabs(value)) : largest;
  return std::ranges::equal(reference, other, [&](float a, float b) {
    return a == b || (std::isnan(a) && std::isnan(b)) || std::fabs(a - b) <= tolerance * largest;
  });
}

}  // namespace

std::string measure(wire::MeasureRequest::Reader request, const SolRuntimePlugin& runtime) {
  const Module module(runtime, viewOf(request.getImage()), request.getDevice());
  Bench bench(request, runtime);
  const double start = now();

  // A rival that gives another result, or for which no time is left, is not run again.
  std::vector<const SolKernel*> kernels(request.getSymbols().size());
  std::vector<double> otherwise(kernels.size(), NAN);
  std::vector<float> reference;
  for (unsigned i = 0; i < kernels.size() && (i < 2 || now() < start + request.getLimitSeconds() / 2); ++i) {
    const SolKernel* kernel = module.find(request.getSymbols()[i].cStr());
    otherwise[i] = HUGE_VAL;
    try {
      const std::vector<float> result = bench.resultOf(kernel);
      if (i == 0) reference = result;
      if (agree(reference, result, bench.tolerance())) kernels[i] = kernel;
    } catch (const Error&) {  // Only a driver knows whether a rival fits its registers.
      if (i == 0) throw;
    }
  }
  return timeInTurns(
      kernels.size(), [&](size_t i) { return kernels[i] == nullptr ? otherwise[i] : bench.run(kernels[i]); },
      request.getTarget().getThreads(), request.getSeconds(), start + request.getLimitSeconds());
}

}  // namespace sol::worker
