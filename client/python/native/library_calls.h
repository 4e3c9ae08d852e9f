// Makes a plan's library calls in PyTorch. None of this needs the GIL, unless it says so.
#pragma once

#include <set>

#include "client/python/native/torch_kernels.h"
#include "support/host/execution.h"

namespace sol::python {

// What the client has to know of the calls in one stage.
struct StageCalls {
  StageCalls(const FlatPlan& plan, const SolStage& stage);

  int64_t count = 0;
  std::set<int32_t> allocated;  // The buffers that a call allocates, unless it is given them.
  bool draws = false;  // Whether one takes random numbers from the generator, whose state a graph would not keep.
};

// By SOL_ATTENTION_DRAW. It lasts from a forward pass to the end of its backward pass.
using Draws = std::map<int64_t, std::shared_ptr<const AttentionState>>;

// PyTorch's settings while a plan makes its calls. Autocast is off, since a plan has its casts already. A forked child
// uses one thread, since it would wait for its parent's for ever. This needs the GIL.
class CallSettings {
 public:
  explicit CallSettings(bool onHost);

 private:
  // Each ends with its object.
  nanobind::object withoutAutocast_;
  nanobind::object oneThread_;
};

// The calls of one run of a stage. It owns the results that PyTorch has allocated.
class LibraryCalls {
 public:
  // The results in the buffers that are `given` are copied to where those are. The constructor needs the GIL.
  LibraryCalls(const FlatPlan& plan, const PlanSizes& sizes, DlpackDevice device, std::set<int32_t> given,
               Draws& draws);

  void call(const SolStep& step, std::span<void*> addresses, std::span<const int64_t> sizes);
  // A result as a Python tensor. It needs the GIL.
  nanobind::object take(int32_t buffer);

 private:
  OwnedTensor viewAt(void* address, DType dtype, std::span<const int64_t> shape,
                     std::span<const int64_t> strides) const;
  OwnedTensor allocate(const Layout& layout) const;
  OwnedTensor laidOut(OwnedTensor tensor, const Layout& layout) const;
  void matmul(const Tensors& operands, bool widens, DType dtype, int32_t buffer, void* address) const;
  const AttentionState& stateFor(std::span<const int64_t> attributes) const;
  void keepState(std::span<const int64_t> attributes, Tensors& results);
  // Returns the address at which the result then is.
  void* place(OwnedTensor result, int32_t buffer, void* address);

  const Libtorch& torch_ = Libtorch::get();
  const FlatPlan& plan_;
  const PlanSizes& sizes_;
  TorchDevice device_;
  int32_t index_;
  const TorchKernels& kernels_;
  std::set<int32_t> given_;
  Draws& draws_;
  std::map<int32_t, OwnedTensor> held_;
};

}  // namespace sol::python
