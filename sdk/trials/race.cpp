// Whole plans of one network, timed against each other.
#include <deque>
#include <utility>

#include "sdk/dtype.h"
#include "sdk/schemas/plan.capnp.h"
#include "sdk/size_steps.h"
#include "sdk/trials/timing.h"
#include "sdk/wire.h"

namespace sol::trials {
namespace {

constexpr int64_t kMostBytes = int64_t{3} << 30U;

// Of 0.5 or, for an integer, of 1.
uint64_t modestBits(DType dtype) {
  switch (dtype) {
    case DType::F16: return 0x3800;
    case DType::BF16: return 0x3f00;
    case DType::F32: return 0x3f000000;
    case DType::F64: return 0x3fe0000000000000;
    default: return 1;
  }
}

// The memory of all entrants, who share their inputs.
class Operands {
 public:
  Operands(Venue& venue, Queue& queue) : venue_(venue), queue_(queue) {}

  // Each element has these bits.
  void* add(int64_t bytes, DType dtype = DType::U8, uint64_t bits = 0) {
    total_ += bytes;
    if (total_ > kMostBytes) fail(SOL_UNSUPPORTED, "its tensors take more than {} bytes", kMostBytes);
    std::string pattern(std::min<int64_t>(bytes, 1 << 16), '\0');
    for (size_t i = 0; i < pattern.size(); i += bytesOf(dtype)) std::memcpy(&pattern[i], &bits, bytesOf(dtype));
    void* memory = owned_.emplace_back(queue_.allocate(bytes)).get();
    venue_.fill(queue_, memory, bytes, pattern);
    return memory;
  }

  void* addImage(int64_t width, int64_t height, DType dtype) {
    return owned_.emplace_back(queue_.allocateImage(width, height, bytesOf(dtype))).get();
  }

  std::vector<void*> inputs;

 private:
  Venue& venue_;
  Queue& queue_;
  std::vector<DeviceMemory> owned_;
  int64_t total_ = 0;
};

class Entrant {
 public:
  Entrant(wire::Executable::Reader executable, const Venue& venue, std::span<const int64_t> symbols, Operands& operands)
      : module_(venue.runtime, viewOf(executable.getImage()), venue.device) {
    const auto plan = executable.getPlan();
    if (plan.getBackward().size() > 0) fail(SOL_UNSUPPORTED, "it has a backward pass");
    const std::vector<int64_t> sizes = evaluateSizes(readSizeSteps(plan.getSizes()), [&](const SizeStep& step) {
      if (step.a >= std::ssize(symbols)) fail(SOL_UNSUPPORTED, "its size #{} is not known", step.a);
      return symbols[step.a];
    });
    const std::vector<void*> addresses = place(plan, sizes, operands);
    for (const auto step : plan.getSteps()) {
      if (step.isRepeat()) fail(SOL_UNSUPPORTED, "it has a loop");
      if (!step.isLaunch()) continue;
      const auto launch = step.getLaunch();
      Launch& own = launches_.emplace_back(module_.find(executable.getSymbols()[launch.getKernel()].cStr()));
      for (const uint32_t buffer : launch.getBuffers()) own.buffers.push_back(addresses.at(buffer));
      for (const uint32_t row : launch.getSizes()) own.sizes.push_back(sizes.at(row));
    }
    preparation_ = plan.getPreparation();
  }

  // The first run takes in the preparation.
  double run(Venue& venue, Queue& queue) {
    return venue.time(queue, [&] {
      for (const Launch& launch : std::span(launches_).subspan(std::exchange(first_, preparation_)))
        queue.launch(launch.kernel, launch.buffers, launch.sizes);
    });
  }

 private:
  struct Launch {
    const SolKernel* kernel;
    std::vector<void*> buffers;
    std::vector<int64_t> sizes;
  };

  // Matrices of weights are zero and other floats a half, so that no depth of layers leads to an infinity or a
  // subnormal.
  static std::vector<void*> place(wire::Plan::Reader plan, const std::vector<int64_t>& sizes, Operands& operands) {
    auto* const arena = static_cast<char*>(operands.add(sizes.at(plan.getArenaBytes())));
    std::vector<void*> images;
    for (const auto image : plan.getImages())
      images.push_back(operands.addImage(sizes.at(image.getWidth()), sizes.at(image.getHeight()),
                                         static_cast<DType>(image.getDtype())));
    std::vector<void*> addresses;
    for (const auto buffer : plan.getBuffers()) {
      if (buffer.getImage() >= 0) {
        addresses.push_back(images.at(buffer.getImage()));
        continue;
      }
      const auto dtype = static_cast<DType>(buffer.getDtype());
      int64_t bytes = bytesOf(dtype);
      for (const uint32_t row : buffer.getShape()) bytes *= sizes.at(row);
      const size_t number = addresses.size();
      if (number < plan.getInputs() && number == operands.inputs.size()) {
        const bool zero = buffer.getParameter() && buffer.getShape().size() > 1;
        operands.inputs.push_back(operands.add(bytes, dtype, zero ? 0 : modestBits(dtype)));
      }
      const bool own = number < plan.getInputs() + plan.getOutputs() || buffer.getParameter();
      addresses.push_back(number < plan.getInputs() ? operands.inputs[number]
                          : own                     ? operands.add(bytes)
                                                    : arena + sizes.at(buffer.getOffset()));
    }
    return addresses;
  }

  Module module_;
  std::vector<Launch> launches_;
  size_t preparation_;
  size_t first_ = 0;
};

}  // namespace

std::string race(wire::PlanRace::Reader request, Venue& venue) {
  const uint32_t threads = Decoded<wire::Executable>(viewOf(request.getExecutables()[0]))->getThreads();
  const auto symbols = vectorOf<int64_t>(request.getSymbols());
  Queue queue(venue.runtime, threads, venue.device);
  Operands operands(venue, queue);
  std::deque<Entrant> entrants;
  for (const auto bytes : request.getExecutables()) {
    entrants.emplace_back(*Decoded<wire::Executable>(viewOf(bytes)), venue, symbols, operands).run(venue, queue);
  }
  return timeInTurns(
      venue, entrants.size(), [&](size_t i) { return entrants[i].run(venue, queue); }, threads, request.getSeconds(),
      now() + 60);
}

}  // namespace sol::trials
