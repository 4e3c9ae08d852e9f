#include "client/offload.h"

#include <chrono>
#include <numeric>

#include "sdk/checksum.h"

namespace sol::client {
namespace {

// Holds a device for one call.
class Turn {
 public:
  explicit Turn(Device& device) : device_(device), lock_(device.lock()) {}
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    if (std::uncaught_exceptions() > exceptions_) device_.distrustMirrors();
  }

 private:
  Device& device_;
  std::unique_lock<std::mutex> lock_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace

void Resident::copyTo(void* host) const {
  const Turn turn(*device);
  device->download(
      host, memory.get(),
      std::accumulate(layout.shape.begin(), layout.shape.end(), int64_t{bytesOf(layout.dtype)}, std::multiplies<>()));
}

Offload::Offload(std::string_view bytes, uint32_t device, std::vector<uint32_t> frozen, const SolRuntimePlugin* runtime)
    : Executable(bytes, device, runtime), frozen_(std::move(frozen)) {
  for (size_t stage = 0; stage < stages().size(); ++stage) used_.push_back(buffersOf(stage));
}

Offload::~Offload() {
  mirrors_.clear();
  if (!hasRun_) return;
  // Another thread's call may take long, and that thread may be waiting for this one.
  if (const auto lock = device().lockIfFree()) device().heap().trim();
}

std::string Offload::checksum(const void* host, int64_t bytes) const {
  const auto start = std::chrono::steady_clock::now();
  std::string found = sol::checksum({static_cast<const char*>(host), static_cast<size_t>(bytes)});
  costs_.checksumBytes += bytes;
  costs_.checksumSeconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return found;
}

std::shared_ptr<char> Offload::place(uint32_t buffer, const Sizes& sizes, const Operand& input) const {
  if (input.device) return input.device;
  const int64_t bytes = bytesIn(buffer, sizes);
  if (!isParameter(buffer)) {
    costs_.copiedBytes += bytes;
    return device().upload(input.host, bytes);
  }
  return (mirrors_[buffer] = device().mirror(input.host, bytes, checksum(input.host, bytes)))->memory;
}

// What is prepared goes by its sources' checksums, so a second plan uploads nothing that the first has packed.
Prepared Offload::uploadLocked(const Sizes& sizes, std::span<const Operand> inputs, Shelf& shelf) const {
  std::vector<std::string> names(inputs.size());
  for (const uint32_t input : frozen_) {
    if (inputs[input].device) fail(SOL_INVALID, "a frozen input is not on the host");
    names[input] = checksum(inputs[input].host, bytesIn(input, sizes));
  }
  std::vector<std::shared_ptr<Mirror>> held;
  const auto arrive = [&](uint32_t input) {
    return held.emplace_back(device().mirror(inputs[input].host, bytesIn(input, sizes), names[input]));
  };
  Prepared prepared = prepare(sizes, names, [&](uint32_t input) { return arrive(input)->memory.get(); }, shelf);
  for (const uint32_t input : frozen_) {
    if (used_.front().contains(input)) prepared[input] = (mirrors_[input] = arrive(input))->memory;
  }
  device().queue().finish();
  return prepared;
}

Prepared Offload::upload(const Sizes& sizes, std::span<const Operand> inputs, Shelf& shelf) const {
  const Turn turn(device());
  hasRun_ = true;
  return uploadLocked(sizes, inputs, shelf);
}

bool Offload::offloadStage(size_t number, const Sizes& sizes, std::span<const Operand> inputs,
                           std::span<Operand> outputs, std::vector<Timing>* timings, const Prepared* prepared) const {
  const Turn turn(device());
  hasRun_ = true;
  const Stage& stage = stages().at(number);
  Prepared own;
  if (Shelf shelf; prepared == nullptr && number == 0) own = uploadLocked(sizes, inputs, shelf);
  if (prepared == nullptr) prepared = &own;

  const std::shared_ptr<char> arena = device().heap().allocate(sizes[stage.arenaBytes]);
  std::vector<std::shared_ptr<char>> held;
  std::vector<void*> addresses;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool needed = used_[number].contains(stage.inputs[i]) && !prepared->contains(stage.inputs[i]);
    addresses.push_back(needed ? held.emplace_back(place(stage.inputs[i], sizes, inputs[i])).get() : nullptr);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i].device = device().heap().allocate(bytesIn(stage.outputs[i], sizes));
    addresses.push_back(outputs[i].device.get());
  }
  if (timings != nullptr) device().queue().finish();
  if (!runStage(number, sizes, addresses, arena.get(), timings, prepared)) return false;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].host == nullptr) continue;
    device().download(outputs[i].host, outputs[i].device.get(), bytesIn(stage.outputs[i], sizes));
    costs_.copiedBytes += bytesIn(stage.outputs[i], sizes);
  }
  return true;
}

OffloadCosts Offload::costs() const {
  const Turn turn(device());
  return costs_;
}

}  // namespace sol::client
