#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>

#include "sdk/dtype.h"
#include "sdk/trials/timing.h"
#include "sdk/wire.h"

namespace sol::trials {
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

float floatOf(DType dtype, uint64_t bits) {
  if (dtype == DType::F64) return static_cast<float>(std::bit_cast<double>(bits));
  if (dtype == DType::BF16) return std::bit_cast<float>(static_cast<uint32_t>(bits << 16U));
  // Float16 in a float32's fields, where its exponent has too small a bias.
  const auto moved = static_cast<uint32_t>((bits & 0x8000U) << 16U | (bits & 0x7fffU) << 13U);
  return (bits & 0x7c00U) == 0x7c00U ? std::bit_cast<float>(moved | 0x7f800000U)
                                     : std::bit_cast<float>(moved) * 0x1p112F;
}

// Integers must agree exactly, so each of their bytes counts as a number.
std::vector<float> numbersIn(const std::vector<uint8_t>& raw, DType dtype) {
  if (!isFloat(dtype)) return {raw.begin(), raw.end()};
  std::vector<float> numbers(raw.size() / bytesOf(dtype));
  if (dtype == DType::F32) std::memcpy(numbers.data(), raw.data(), raw.size());
  for (size_t i = 0; i < numbers.size() && dtype != DType::F32; ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, &raw[i * bytesOf(dtype)], bytesOf(dtype));
    numbers[i] = floatOf(dtype, bits);
  }
  return numbers;
}

// One kernel's operands.
class Bench {
 public:
  Bench(wire::MeasureRequest::Reader request, Venue& venue)
      : venue_(venue),
        queue_(venue.runtime, request.getThreads(), venue.device),
        pool_(filled(kWeightPoolBytes, DType::F32)),
        sizes_(vectorOf<int64_t>(request.getSizes())) {
    for (const auto operand : request.getOperands()) {
      const size_t bytes = operand.getBytes();
      const DType dtype = outputType_ = static_cast<DType>(operand.getDtype());
      if (bytes > kLargestTrialBytes) fail(SOL_UNSUPPORTED, "a tensor of {} bytes is too large for a trial", bytes);
      isImage_ = operand.getImageWidth() > 0;
      const bool pooled = operand.getParameter() && dtype == DType::F32 && bytes <= kWeightPoolBytes / 2;
      operands_.push_back({bytes, isImage_ ? imageFor(operand, dtype) : pooled ? nullptr : filled(bytes, dtype)});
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
    return venue_.time(queue_, [&] { queue_.launch(kernel, buffers, sizes_); });
  }

  // Always from the same inputs, and into an output that holds no earlier result.
  std::vector<float> resultOf(const SolKernel* kernel) {
    const Operand& output = operands_.back();
    // NaN, in a float of any width. An image takes it in one piece.
    venue_.fill(queue_, output.memory.get(), output.bytes, std::string(isImage_ ? output.bytes : 1U << 16U, '\xff'));
    std::vector<uint8_t> raw(output.bytes);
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

  DeviceMemory filled(size_t bytes, DType dtype) {
    DeviceMemory memory = queue_.allocate(bytes);
    venue_.fill(queue_, memory.get(), bytes, patternOf(dtype));
    return memory;
  }

  DeviceMemory imageFor(wire::Operand::Reader operand, DType dtype) {
    DeviceMemory image = queue_.allocateImage(operand.getImageWidth(), operand.getImageHeight(), bytesOf(dtype));
    std::string texels = patternOf(dtype);
    while (texels.size() < operand.getBytes()) texels += texels;
    queue_.upload(image.get(), texels.data(), operand.getBytes());
    return image;
  }

  Venue& venue_;
  Queue queue_;
  DeviceMemory pool_;
  std::vector<int64_t> sizes_;
  std::vector<Operand> operands_;
  size_t cursor_ = 0;
  DType outputType_ = DType::F32;
  bool isImage_ = false;  // The output.
};

bool agree(const std::vector<float>& reference, const std::vector<float>& other, float tolerance) {
  float largest = 0;
  for (const float value : reference) largest = std::isfinite(value) ? std::max(largest, std::fabs(value)) : largest;
  return std::ranges::equal(reference, other, [&](float a, float b) {
    return a == b || (std::isnan(a) && std::isnan(b)) || std::fabs(a - b) <= tolerance * largest;
  });
}

}  // namespace

std::string measure(wire::MeasureRequest::Reader request, Venue& venue) {
  const Module module(venue.runtime, viewOf(request.getImage()), venue.device);
  Bench bench(request, venue);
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
      venue, kernels.size(), [&](size_t i) { return kernels[i] == nullptr ? otherwise[i] : bench.run(kernels[i]); },
      request.getThreads(), request.getSeconds(), start + request.getLimitSeconds());
}

}  // namespace sol::trials
