// The GPUs behind the test drivers, which reject what the vendors' documentation forbids.
//
// The daemon's workers get few environment variables, so a driver is set up by the files beside the name that it was
// opened by:
//   GPUs     their architectures, one on each line
//   fault     if it is there, "memory", "lost", or for a driver that is older than the toolkit, "old"
//   load-N    a GPU's load in percent
//   state-N   if it is there, "exclusive" or "full"
//   forbidden if it is there, a socket that NVIDIA's driver must not be able to connect to
//   journal   gets a line for each event: the process, and what it has done
//
// The host cannot touch device memory, no address is used twice, and work runs only when it is waited for.
#pragma once

#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "sdk/error.h"
#include "tests/fakes/drivers/emulator.h"

namespace sol::testing {

// What a driver answers with its own code for it. Any other exception is a violation, which ends the process.
enum class Fault : uint8_t { Memory, Lost, Image };

struct Stream {
  int card;
  std::deque<std::function<void()>> work;
  bool capturing = false;
  size_t copies = 0;  // How many items of its work are.
};

// A loaded program. One for a real GPU is launched, and does nothing.
struct Function {
  int card;
  std::unique_ptr<EmulatedKernel> emulated;
  int waiting = 0;  // Its launches.
  unsigned mostSharedBytes = 48U << 10U;
  std::string image;
};

struct Launch {
  Function* function;
  std::array<uint32_t, 3> grid;
  std::array<uint32_t, 3> block;
  std::string parameters;  // One after another.
};

class FakeGpus {
 public:
  // `visibility` is the variable that lists the GPUs that this process sees.
  explicit FakeGpus(const char* visibility);

  std::string setting(const std::string& file) const;
  void note(const std::string& event) const;

  // By their numbers in the file.
  const std::vector<int>& visible() const { return visible_; }
  const std::string& architecture(int card) const { return architectures_.at(card); }

  void* allocate(int card, size_t bytes);
  void release(void* memory);
  std::optional<int> cardOf(const void* address) const;
  void requireMemory(int card, const void* start, size_t bytes) const;

  Stream* openStream(int card);
  // Null is the GPU's default stream, which the others do not wait for.
  Stream& streamOf(void* handle, int card);
  void closeStream(Stream* stream);
  Function* load(int card, std::unique_ptr<EmulatedKernel> emulated);
  Function& functionOf(void* handle, int card);
  void unload(Function* function);

  void copy(Stream& stream, void* to, const void* from, size_t bytes, bool toDevice, bool fromDevice);
  void launch(Stream& stream, Launch launch);
  void synchronize(Stream& stream);
  void synchronize(int card);

  // Runs one of a driver's entry points, and turns a Fault into its code.
  template <class Status>
  Status serve(std::array<Status, 3> codes, const std::function<void()>& body) {
    const std::scoped_lock lock(mutex_);
    try {
      body();
      return Status{};
    } catch (Fault fault) {
      return codes.at(static_cast<size_t>(fault));
    } catch (const std::exception& violation) {
      reject(violation.what());
    }
  }

  const std::filesystem::path folder;

 private:
  struct Allocation {
    int card;
    size_t bytes;
  };

  [[noreturn]] void reject(const char* violation) const;

  std::recursive_mutex mutex_;
  std::vector<std::string> architectures_;
  std::vector<int> visible_;
  char* memory_;
  size_t used_ = 0;
  bool allExposed_ = false;  // To the host, while a stream runs kernels.
  std::map<const char*, Allocation> allocations_;
  std::map<void*, std::unique_ptr<Stream>> streams_;
  std::map<int, Stream*> defaults_;
  std::map<void*, std::unique_ptr<Function>> functions_;
};

inline void require(bool condition, std::string_view violation) {
  if (!condition) fail(SOL_INVALID, "{}", violation);
}

// The parameters that `pointers` point to.
std::string packed(const Function& function, void* const* pointers);

}  // namespace sol::testing
