// Whole plans of one network, timed against each other.
#include <deque>

#include "sdk/schemas/plan.capnp.h"
#include "sdk/wire.h"
#include "support/host/execution.h"
#include "timing/backend.h"

namespace sol::timing {
namespace {

constexpr int64_t kMostBytes = int64_t{3} << 30U;

// The memory of all candidates, which share their inputs.
class Operands {
 public:
  Operands(Backend& backend, Queue& queue) : backend_(backend), queue_(queue) {}

  // Each element has these bits.
  void* add(int64_t bytes, DType dtype = DType::U8, uint64_t bits = 0) {
    total_ += bytes;
    if (total_ > kMostBytes) fail(SOL_UNSUPPORTED, "its tensors take more than {} bytes", kMostBytes);
    std::string pattern(std::min<int64_t>(bytes, 1 << 16), '\0');
    for (size_t i = 0; i < pattern.size(); i += bytesOf(dtype)) std::memcpy(&pattern[i], &bits, bytesOf(dtype));
    void* memory = owned_.emplace_back(queue_.allocate(bytes)).get();
    backend_.fill(queue_, memory, bytes, pattern);
    return memory;
  }

  std::vector<void*> inputs;

 private:
  Backend& backend_;
  Queue& queue_;
  std::vector<DeviceMemory> owned_;
  int64_t total_ = 0;
};

class Candidate {
 public:
  Candidate(wire::Executable::Reader executable, const Backend& backend, Queue& queue, std::span<const int64_t> symbols,
            Operands& operands)
      : plan_(viewOf(executable.getPlan())),
        kernels_(backend.runtime, viewOf(executable.getCode()), backend.device, executable.getSymbols()),
        context_(plan_, kernels_, queue),
        sizes_(plan_.sizesOfSymbols(symbols)),
        placed_(plan_.buffers().size()),
        arena_(operands.add(sol_room_for(sizes_[plan_.stages().front().arena_bytes]))) {
    if (plan_.stages().size() > 1) fail(SOL_UNSUPPORTED, "it has a backward pass");
    for (int32_t input = 0; input < plan_.inputs(); ++input) {
      if (input == std::ssize(operands.inputs)) operands.inputs.push_back(inputFor(input, operands));
      placed_[input] = operands.inputs[input];
    }
    for (const SolList outputs : {plan_.stages().front().outputs, plan_->prepacking.outputs}) {
      for (const int32_t buffer : plan_.items(outputs)) placed_[buffer] = operands.add(plan_.bytesIn(buffer, sizes_));
    }
    execute(plan_->prepacking);
  }

  double run(Backend& backend, Queue& queue) {
    return backend.time(queue, [&] { execute(plan_.stages().front()); });
  }

 private:
  void execute(const SolStage& stage) {
    context_.execute(
        {.stage = &stage, .sizes = sizes_.data(), .placed = placed_.data(), .arena = arena_, .ignores_values = true});
  }

  // Matrices of weights are zero, other floats a half, and integers 1, so that no depth of layers leads to an infinity
  // or a subnormal.
  void* inputFor(int32_t input, Operands& operands) const {
    const SolBuffer& buffer = plan_.buffers()[input];
    const auto dtype = static_cast<DType>(buffer.dtype);
    const uint64_t modest = isFloat(dtype) ? encodeFloat(dtype, 0.5) : 1;
    const bool isMatrixOfWeights = buffer.parameter != 0 && buffer.shape.count > 1;
    return operands.add(plan_.bytesIn(input, sizes_), dtype, isMatrixOfWeights ? 0 : modest);
  }

  FlatPlan plan_;
  LoadedKernels kernels_;
  ExecutionContext context_;
  PlanSizes sizes_;
  std::vector<void*> placed_;
  void* arena_;
};

}  // namespace

std::string benchmarkPlans(wire::PlanBenchmark::Reader request, Backend& backend) {
  const uint32_t threads = Decoded<wire::Executable>(viewOf(request.getExecutables()[0]))->getThreads();
  const auto symbols = vectorOf<int64_t>(request.getSymbols());
  Queue queue(backend.runtime, threads, backend.device);
  Operands operands(backend, queue);
  std::deque<Candidate> candidates;
  for (const auto bytes : request.getExecutables()) {
    candidates.emplace_back(*Decoded<wire::Executable>(viewOf(bytes)), backend, queue, symbols, operands)
        .run(backend, queue);
  }
  return timeInterleaved(
      backend, candidates.size(), [&](size_t i) { return candidates[i].run(backend, queue); }, threads,
      request.getSeconds(), now() + 60);
}

}  // namespace sol::timing
