#include "tests/fakes/drivers/fake_gpus.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <fstream>
#include <sstream>

namespace sol::testing {
namespace {

constexpr size_t kAddressBytes = size_t{1} << 37U;
constexpr size_t kPage = 1U << 16U;

std::filesystem::path ownFolder() {
  Dl_info found{};
  dladdr(reinterpret_cast<void*>(&ownFolder), &found);
  return std::filesystem::path(found.dli_fname).parent_path();
}

size_t warpOf(const std::string& architecture) {
  return architecture.starts_with("gfx9")                                     ? 64
         : architecture.starts_with("gfx") || architecture.starts_with("sm_") ? 32
                                                                              : 16;
}

void protect(const void* start, size_t bytes, int access) {
  const size_t before = std::bit_cast<uintptr_t>(start) % kPage;
  mprotect(const_cast<char*>(static_cast<const char*>(start)) - before, before + bytes, access);
}

}  // namespace

FakeGpus::FakeGpus(const char* visibility)
    : folder(ownFolder()),
      memory_(static_cast<char*>(
          mmap(nullptr, kAddressBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
  std::ifstream cards(folder / "gpus");
  for (std::string name; cards >> name;) architectures_.push_back(name);
  const char* const chosen = std::getenv(visibility);
  std::istringstream numbers(chosen == nullptr ? "" : chosen);
  for (std::string number; std::getline(numbers, number, ',');) visible_.push_back(std::stoi(number));
  for (int card = 0; chosen == nullptr && card < std::ssize(architectures_); ++card) visible_.push_back(card);
}

std::string FakeGpus::setting(const std::string& file) const {
  std::string word;
  std::ifstream(folder / file) >> word;
  return word;
}

void FakeGpus::note(const std::string& event) const {
  std::ofstream(folder / "journal", std::ios::app) << fmt::format("{} {}\n", getpid(), event);
}

void FakeGpus::reject(const char* violation) const {
  note(fmt::format("violation: {}", violation));
  fmt::print(stderr, "the test driver rejects this: {}\n", violation);
  std::_Exit(70);
}

void* FakeGpus::allocate(int card, size_t bytes) {
  require(bytes > 0, "an allocation of no bytes");
  const size_t room = (bytes / kPage + 2) * kPage;
  if (setting("fault") == "memory" || used_ + room > kAddressBytes) throw Fault::Memory;
  char* const start = memory_ + std::exchange(used_, used_ + room);
  allocations_[start] = {card, bytes};
  note(fmt::format("allocates {}", bytes));
  return start;
}

void FakeGpus::release(void* memory) {
  const auto found = allocations_.find(static_cast<char*>(memory));
  require(found != allocations_.end(), "memory is freed that is not allocated");
  madvise(memory, (found->second.bytes / kPage + 1) * kPage, MADV_DONTNEED);
  allocations_.erase(found);
}

std::optional<int> FakeGpus::cardOf(const void* address) const {
  const auto* const byte = static_cast<const char*>(address);
  const auto after = allocations_.upper_bound(byte);
  const bool isInside =
      after != allocations_.begin() && byte < std::prev(after)->first + std::prev(after)->second.bytes;
  return isInside ? std::optional(std::prev(after)->second.card) : std::nullopt;
}

void FakeGpus::requireMemory(int card, const void* start, size_t bytes) const {
  const auto* const first = static_cast<const char*>(start);
  const auto after = allocations_.upper_bound(first);
  require(after != allocations_.begin() && first + bytes <= std::prev(after)->first + std::prev(after)->second.bytes,
          "an address is not in device memory, or that has been freed");
  require(std::prev(after)->second.card == card, "an address is in another GPU's memory");
}

Stream* FakeGpus::openStream(int card) {
  auto stream = std::make_unique<Stream>(Stream{card});
  Stream* const handle = stream.get();
  streams_[handle] = std::move(stream);
  return handle;
}

Stream& FakeGpus::streamOf(void* handle, int card) {
  if (handle == nullptr && !defaults_.contains(card)) defaults_[card] = openStream(card);
  const auto found = streams_.find(handle == nullptr ? defaults_[card] : handle);
  require(found != streams_.end(), "a stream does not exist");
  require(found->second->card == card, "a stream is of another context than the current one");
  return *found->second;
}

void FakeGpus::closeStream(Stream* stream) {
  synchronize(*stream);
  streams_.erase(stream);
}

Function* FakeGpus::load(int card, std::unique_ptr<EmulatedKernel> emulated) {
  auto function = std::make_unique<Function>(Function{card, std::move(emulated)});
  Function* const handle = function.get();
  functions_[handle] = std::move(function);
  return handle;
}

Function& FakeGpus::functionOf(void* handle, int card) {
  const auto found = functions_.find(handle);
  require(found != functions_.end(), "a module is not loaded");
  require(found->second->card == card, "a module is of another context than the current one");
  return *found->second;
}

void FakeGpus::unload(Function* function) {
  require(function->waiting == 0, "a module is unloaded while it runs");
  functions_.erase(function);
}

void FakeGpus::copy(Stream& stream, void* to, const void* from, size_t bytes, bool toDevice, bool fromDevice) {
  stream.copies += stream.capturing ? 0 : 1;
  stream.work.emplace_back([=, this, card = stream.card] {
    if (toDevice) requireMemory(card, to, bytes);
    if (fromDevice) requireMemory(card, from, bytes);
    const auto expose = [&](int access) {
      if (toDevice && !allExposed_) protect(to, bytes, access);
      if (fromDevice && !allExposed_) protect(from, bytes, access);
    };
    expose(PROT_READ | PROT_WRITE);
    std::memcpy(to, from, bytes);
    expose(PROT_NONE);
  });
}

std::string packed(const Function& function, void* const* pointers) {
  std::string bytes;
  if (!function.emulated) return bytes;
  const emulation::EmulatedKernel& program = function.emulated->program();
  for (int64_t i = 0; i < program.addresses + program.numbers; ++i)
    bytes.append(static_cast<const char*>(pointers[i]), i < program.addresses ? 8 : 4);
  return bytes;
}

void FakeGpus::launch(Stream& stream, Launch launch) {
  Function& function = functionOf(launch.function, stream.card);
  const auto [grid, block] = std::tie(launch.grid, launch.block);
  require(grid[0] >= 1 && grid[0] <= INT32_MAX && grid[1] >= 1 && grid[1] <= 65535 && grid[2] == 1 &&
              uint64_t{grid[0]} * block[0] <= UINT32_MAX,
          "a grid is past the limits");
  require(block[0] >= 1 && block[0] <= 1024 && block[1] == 1 && block[2] == 1, "a block is past the limits");
  if (!function.emulated) return;
  const emulation::EmulatedKernel& program = function.emulated->program();
  require(block[0] == program.threads, "a block is not of the size that the kernel requires");
  require(std::ssize(launch.parameters) == 8 * program.addresses + 4 * program.numbers,
          "a kernel has other parameters");
  ++function.waiting;
  stream.work.emplace_back([this, &function, &program, launch = std::move(launch)]() mutable {
    std::vector<void*> pointers;
    for (size_t at = 0; at < launch.parameters.size(); at += std::ssize(pointers) <= program.addresses ? 8 : 4) {
      pointers.push_back(&launch.parameters[at]);
      const void* address = nullptr;
      if (std::ssize(pointers) <= program.addresses)
        std::memcpy(static_cast<void*>(&address), pointers.back(), sizeof address);
      if (address != nullptr) requireMemory(function.card, address, 0);
    }
    function.waiting = std::max(function.waiting - 1, 0);  // A graph repeats a launch.
    function.emulated->run({launch.grid[0], launch.grid[1]}, warpOf(architecture(function.card)), pointers.data());
  });
}

// A lost GPU does its work all the same, which spares this from taking it back.
void FakeGpus::synchronize(Stream& stream) {
  require(!stream.capturing, "a stream is waited for while it is captured");
  if (stream.work.empty()) return;
  // Exposing all memory is slow, and PyTorch's stand-in kernels make several copies each.
  const bool onlyCopies = std::exchange(stream.copies, 0) == stream.work.size();
  const auto expose = [&](int access) {
    if (onlyCopies) return;
    allExposed_ = access != PROT_NONE;
    for (const auto& [start, allocation] : allocations_) protect(start, allocation.bytes, access);
  };
  expose(PROT_READ | PROT_WRITE);
  for (; !stream.work.empty(); stream.work.pop_front()) stream.work.front()();
  expose(PROT_NONE);
  if (setting("fault") == "lost") throw Fault::Lost;
}

void FakeGpus::synchronize(int card) {
  for (const auto& [handle, stream] : streams_) {
    if (stream->card == card) synchronize(*stream);
  }
}

}  // namespace sol::testing
