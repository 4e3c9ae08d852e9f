#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "client/execution/offload.h"
#include "client/execution/prepacked.h"
#include "client/execution/settled_checks.h"
#include "support/host/execution.h"

namespace sol::client {

// One launch or library call of a profiled run.
struct Timing {
  int32_t kernel;    // -1 for a call.
  int32_t function;  // A call's SolFunction.
  double seconds;
  double operations;
  int64_t bytes;                                     // What the launch must read and write.
  std::vector<std::pair<int32_t, int64_t>> weights;  // Each parameter's buffer, and its share of `bytes`.
  std::vector<int32_t> buffers;                      // Its inputs, then its outputs.
  int32_t outputs;
};

// A loaded plan. It needs no daemon, and several threads may run it at once.
//
// A device with memory of its own is not touched before the first run, and its runs are serialized.
class Executable {
 public:
  // Where the tensors of a run are.
  enum class Memory : uint8_t {
    Host,      // The device works on the host's memory.
    Copied,    // They are copied to the device and back, unless they are there already.
    ZeroCopy,  // A framework has them on the device, and lends its stream and an arena.
  };

  struct Options {
    uint32_t device = 0;
    const SolRuntimePlugin* runtime = nullptr;  // In place of the one that the plan names.
    bool zeroCopy = false;
    std::vector<uint32_t> frozen;  // The inputs that the plan was compiled to take as frozen.
    // The kernels are loaded by the first run, so the plan may be for another processor. A GPU's always are.
    bool loadsLazily = false;
    int64_t mostElements = kMaxElements;  // Of the tensors that its kernels can index.
    bool keepsArena = true;               // From one run to the next.
  };

  // Makes a SOL_STEP_CALL, after all the steps before it have been handed to the device.
  using Library = ExecutionContext::CallHook;

  // All may be null.
  struct RunOptions {
    const Prepacked* prepacked;  // Without it, a forward pass does the prepacking too.
    // At least arenaBytes() large. Passing it lets stages share their memory. Memory::ZeroCopy requires it, and later
    // work on the stream may reuse it. Memory::Copied ignores it.
    void* arena;
    void* stream;  // For Memory::ZeroCopy. The run does not wait for it.
    // Gets the time of each launch. The plan's checks are then skipped, so any inputs will do.
    std::vector<Timing>* timings;
    // Called now and then between two steps of a long run, which it may end by throwing.
    std::function<void()> poll;
    Library library;
  };

  // From an Executable message.
  explicit Executable(std::string_view bytes) : Executable(bytes, Options()) {}
  Executable(std::string_view bytes, Options options);
  ~Executable();

  const FlatPlan& plan() const { return plan_; }
  Memory memory() const { return memory_; }
  uint32_t threads() const { return threads_; }
  // JSON, as plan.capnp describes it.
  const std::string& notes() const { return notes_; }
  // Not for Memory::Host.
  Device& device() const { return Device::of(*options_.runtime, options_.device, memory_ == Memory::ZeroCopy); }
  CopyCosts copyCosts() const;

  // Evaluates the plan's sizes. Nothing if the plan does not fit these inputs' dtypes, shapes or strides.
  std::optional<PlanSizes> bind(std::span<const SolView> inputs) const;
  bool fits(int32_t buffer, const SolView& tensor, const PlanSizes& sizes) const {
    return sol_buffer_fit(plan_.get(), buffer, &tensor, sizes.data()) == SOL_FITS;
  }
  // Evaluates the plan's sizes from the inputs' shapes, concatenated.
  PlanSizes sizesAt(std::span<const int64_t> dimensions) const;
  // For each dimension of a buffer: -1 if it is fixed, and otherwise a number that it shares only with dimensions of
  // the same size.
  std::vector<int64_t> variables(int32_t buffer) const;

  // The launches and the calls of all stages, without running or timing them.
  std::vector<Timing> steps(const PlanSizes& sizes) const;
  // Whether a run of the stage would wait for the device, in order to read a condition.
  bool waitsIn(size_t stage, const PlanSizes& sizes) const { return settled_.waitsIn(stage, sizes); }

  // The inputs that prepack() reads. prepackedBytes() is the memory that its results take.
  std::vector<uint32_t> prepackedFrom() const;
  int64_t prepackedBytes(const PlanSizes& sizes) const;
  // Runs the prepacking stage and waits for it. A result is reused from `cache` if its inputs have the same `versions`,
  // one for each input. Without versions, addresses are compared. Memory::Copied compares checksums instead.
  Prepacked prepack(const PlanSizes& sizes, std::span<const SolView> inputs, PrepackCache& cache,
                    std::span<const InputVersion> versions = {}, void* stream = nullptr) const;

  // The size of a stage's arena. For Memory::ZeroCopy, it includes the largest scratch memory of any launch.
  int64_t arenaBytes(size_t stage, const PlanSizes& sizes) const;
  // Stage 0 is the forward pass. False, with the outputs unfinished, if a check fails.
  bool run(size_t stage, const PlanSizes& sizes, std::span<const SolView> inputs, std::span<const SolView> outputs,
           const RunOptions& options = {}) const;

 private:
  struct Context;
  using Memories = std::vector<std::shared_ptr<char>>;
  using AddressOf = std::function<void*(int32_t input)>;

  // A template only so that this header needs no schema.
  template <class Reader>
  Executable(Options options, Reader message);

  // Takes an execution context from the pool, or makes one. giveBack() returns it.
  std::unique_ptr<Context> borrowContext() const;
  void giveBack(std::unique_ptr<Context> context) const;
  // The functions below need the device's lock, if it has memory of its own. `names` identifies each input's value.
  Prepacked prepackNamed(const PlanSizes& sizes, std::vector<std::string> names, const AddressOf& addressOf,
                         PrepackCache& cache) const;
  std::shared_ptr<char> allocate(int64_t bytes) const;
  void runPrepacking(const PlanSizes& sizes, const AddressOf& addressOf, const std::set<const SolStep*>& steps,
                     const std::map<int32_t, const SolStep*>& lastUses, Memories& memory) const;
  Prepacked uploadAndPrepack(const PlanSizes& sizes, std::span<const SolView> inputs, PrepackCache& cache) const;
  bool runCopying(SolRun run, const PlanSizes& sizes, const RunOptions& options) const;
  int64_t scratchBytes(size_t stage, const PlanSizes& sizes) const;
  bool execute(SolRun run, const PlanSizes& sizes, const RunOptions& options) const;

  Options options_;
  Memory memory_ = Memory::Host;
  FlatPlan plan_;
  uint32_t threads_;
  std::vector<std::string> symbols_;
  std::string notes_;

  mutable SettledChecks settled_{plan_};  // For Memory::ZeroCopy.
  mutable Offloader offloader_;           // For Memory::Copied. The device's lock guards it.
  mutable std::mutex mutex_;
  mutable std::string code_;  // Until it is loaded.
  mutable std::optional<LoadedKernels> kernels_;
  mutable std::map<size_t, std::pair<PlanSizes, int64_t>> scratchBytes_;  // Of each stage, at its latest sizes.
  // Idle execution contexts. There are as many as calls have ever run at once.
  mutable std::vector<std::unique_ptr<Context>> spare_;
};

}  // namespace sol::client
