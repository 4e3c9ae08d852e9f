#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "client/device.h"
#include "client/prepared.h"
#include "sdk/dtype.h"
#include "sdk/runtime.h"

namespace sol {
struct SizeStep;
}

namespace sol::client {

// Strides count elements.
struct TensorView {
  void* data;
  DType dtype;
  std::span<const int64_t> shape;
  std::span<const int64_t> strides;
};

struct Layout {
  DType dtype;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
};

// These three are as in plan.capnp.
struct Seed {
  uint32_t output;
  uint32_t cotangent;
  int32_t presence;
};

struct Gradient {
  uint32_t of;
  uint32_t buffer;
  std::vector<uint32_t> sources;
};

struct Stage {
  std::vector<uint32_t> inputs;
  std::vector<uint32_t> outputs;
  std::vector<Seed> seeds;
  std::vector<Gradient> gradients;
  uint32_t firstStep;
  uint32_t arenaBytes;
};

// One launch of a profiled run.
struct Timing {
  uint32_t kernel;
  double seconds;
  double operations;
  int64_t bytes;                                      // That it must read and write,
  std::vector<std::pair<uint32_t, int64_t>> weights;  // and of those, each parameter's by its buffer.
  std::vector<uint32_t> buffers;                      // Its inputs, then its output.
};

// A loaded plan. It needs no daemon, and several threads may run it at once.
//
// On a device with memory of its own, addresses are the device's, and a caller holds its lock: see offload.h. Such a
// device is not touched before the first run.
class Executable {
 public:
  // The value of each of the plan's sizes, for one call.
  using Sizes = std::vector<int64_t>;

  explicit Executable(std::string_view bytes);
  Executable(std::string_view bytes, uint32_t device);
  ~Executable();

  // Nothing if the plan does not hold for these inputs' dtypes, shapes or strides.
  std::optional<Sizes> bind(std::span<const TensorView> inputs) const;

  // For each dimension of an input or, counting on from those, an output: -1 if it is fixed, and otherwise a number
  // that it shares only with dimensions of the same size.
  std::vector<int64_t> variables(size_t buffer) const;
  // JSON, as plan.capnp describes it.
  const std::string& notes() const { return notes_; }

  uint32_t threads() const { return threads_; }
  size_t outputCount() const { return outputs_; }
  Layout outputLayout(size_t output, const Sizes& sizes) const { return layout(inputs_ + output, sizes); }
  Layout layout(size_t buffer, const Sizes& sizes) const;
  bool fits(size_t buffer, const TensorView& tensor, const Sizes& sizes) const;
  int64_t arenaBytes(const Sizes& sizes) const { return sizes[stages_.front().arenaBytes]; }
  // For inputs whose shapes, one after another, are these. Inputs beyond them have no dimensions.
  Sizes sizesAt(const std::vector<int64_t>& dimensions) const;
  int64_t arenaBytesAt(const std::vector<int64_t>& dimensions) const { return arenaBytes(sizesAt(dimensions)); }

  // The inputs that the plan's preparation reads, and the memory that its results take.
  std::vector<uint32_t> preparedFrom() const;
  int64_t preparedBytes(const Sizes& sizes) const;
  // Results come off the shelf if their inputs had the same addresses and `versions`, which are 0 if they are not
  // given.
  Prepared prepare(const Sizes& sizes, std::span<void* const> inputs, const std::map<uint32_t, int64_t>& versions,
                   Shelf& shelf) const;

  // `addresses` are the inputs' and then the outputs'. False, with the outputs unfinished, if a check fails. Without
  // `prepared`, the preparation runs too.
  bool run(const Sizes& sizes, std::span<void* const> addresses, const Prepared* prepared = nullptr) const;

  // Times each launch of one run. Checks are passed over, so any inputs will do.
  std::vector<Timing> profile(const Sizes& sizes, std::span<void* const> addresses,
                              const Prepared* prepared = nullptr) const;

  // The forward pass, and then the stages of the backward pass.
  const std::vector<Stage>& stages() const { return stages_; }
  // As run(), with the addresses of that stage's inputs and outputs. The arena is the caller's, so that the memory of
  // one stage can serve the next. With `timings`, it adds to those as profile() would.
  bool runStage(size_t stage, const Sizes& sizes, std::span<void* const> addresses, void* arena,
                std::vector<Timing>* timings = nullptr, const Prepared* prepared = nullptr) const;

  // Whether the device has memory of its own.
  bool offloads() const { return hasOwnMemory(*runtime_); }
  // Only then.
  Device& device() const { return Device::of(*runtime_, deviceIndex_, lent_); }

 protected:
  // It loads nothing before its first run. A null `runtime` is the one that the plan names.
  Executable(std::string_view bytes, uint32_t device, const SolRuntimePlugin* runtime);

  // With a name for the value of each input, and the address of those that turn out to be needed.
  Prepared prepare(const Sizes& sizes, std::vector<std::string> names, const std::function<void*(uint32_t)>& addressOf,
                   Shelf& shelf) const;
  // Those that a stage's steps touch.
  std::set<uint32_t> buffersOf(size_t stage) const;
  int64_t bytesIn(uint32_t buffer, const Sizes& sizes) const;
  bool isParameter(uint32_t buffer) const;
  // A stage's arena, and after it the most scratch memory that one of its launches needs.
  int64_t bytesToLend(size_t stage, const Sizes& sizes) const;

  // The framework lends a stream, for which runStage() does not wait, and such an arena.
  bool lent_ = false;

 private:
  struct Image;
  struct Buffer;
  struct Step;
  struct Workspace;

  Sizes evaluate(std::span<const TensorView> inputs) const;
  std::unique_ptr<Workspace> borrowWorkspace(int64_t bytes) const;
  void giveBack(std::unique_ptr<Workspace> workspace) const;
  void load() const;
  void placeImages(Workspace& workspace, const Sizes& sizes) const;
  std::span<const Step> preparation() const;
  std::span<const Step> stepsOf(size_t stage) const;
  Timing timingOf(const Step& step, const Sizes& sizes, double seconds) const;
  bool execute(Workspace& workspace, const Sizes& sizes, std::span<const Step> steps) const;
  void repeat(Workspace& workspace, const Sizes& sizes, const Step& step) const;

  const SolRuntimePlugin* runtime_;
  uint32_t deviceIndex_;
  uint32_t threads_;
  std::vector<SizeStep> sizeSteps_;
  std::vector<uint32_t> assumptions_;
  std::vector<Buffer> buffers_;
  std::vector<Image> images_;
  size_t inputs_;
  size_t outputs_;
  std::vector<Stage> stages_;
  std::vector<Step> steps_;
  std::vector<std::string> symbols_;
  std::string notes_;

  mutable std::mutex mutex_;
  mutable std::string code_;  // Until it is loaded.
  mutable std::optional<Module> module_;
  mutable std::vector<const SolKernel*> kernels_;
  // One for each call that has ever run at the same time.
  mutable std::vector<std::unique_ptr<Workspace>> spare_;
};

}  // namespace sol::client
