// The executor of runtime/executor, for C++.
#pragma once

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "runtime/executor/executor.h"
#include "sdk/dtype.h"
#include "sdk/export.h"
#include "support/host/device_queue.h"

namespace sol {

// The value of each of a plan's sizes, for one call.
using PlanSizes = std::vector<int64_t>;

// Strides count elements.
struct Layout {
  DType dtype;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;

  SolView viewAt(void* data, bool onDevice = false) const {
    return {data,         onDevice,      static_cast<int32_t>(dtype), static_cast<int32_t>(shape.size()),
            shape.data(), strides.data()};
  }
};

// Owns the tables of sol/plan.h.
class FlatPlan {
 public:
  explicit FlatPlan(std::string_view bytes) : words_(bytes.size() / sizeof(int64_t) + 1) {
    std::ranges::copy(bytes, reinterpret_cast<char*>(words_.data()));
    if (bytes.size() < sizeof(SolPlan) || get()->format != SOL_PLAN_FORMAT)
      fail(SOL_UNAVAILABLE, "the plan comes from another release of SOL, whose format this one cannot run");
  }

  const SolPlan* get() const { return reinterpret_cast<const SolPlan*>(words_.data()); }
  const SolPlan* operator->() const { return get(); }

  template <class Item = int32_t>
  std::span<const Item> items(SolList list) const {
    return {SOL_PLAN_ITEMS(get(), Item, list), static_cast<size_t>(list.count)};
  }
  std::span<const SolStage> stages() const { return items<SolStage>(get()->stages); }
  std::span<const SolBuffer> buffers() const { return items<SolBuffer>(get()->buffers); }
  const SolSize& size(int32_t row) const { return items<SolSize>(get()->sizes)[row]; }
  int32_t inputs() const { return stages().front().inputs.count; }
  bool touches(const SolStage& stage, int32_t buffer) const {
    return std::ranges::binary_search(items(stage.touched), buffer);
  }

  // Evaluates all sizes. `valueOf` maps a SolSymbol to its value.
  template <class ValueOf>
  PlanSizes sizesWith(const ValueOf& valueOf) const {
    PlanSizes sizes(get()->sizes.count);
    for (const SolSymbol& symbol : items<SolSymbol>(get()->symbols)) sizes[symbol.size] = valueOf(symbol);
    if (!sol_evaluate_sizes(get(), sizes.data())) failWithOverflow(sizes);
    return sizes;
  }

  [[noreturn]] void failWithOverflow(const PlanSizes& sizes) const {
    std::vector<int64_t> values;
    for (const SolSymbol& symbol : items<SolSymbol>(get()->symbols)) values.push_back(sizes[symbol.size]);
    fail(SOL_UNSUPPORTED, "a size overflows 64 bits when the variable sizes are {}", fmt::join(values, ", "));
  }

  // Evaluates all sizes from the values of the network's symbols #0, #1 and so on.
  PlanSizes sizesOfSymbols(std::span<const int64_t> values) const {
    return sizesWith([&](const SolSymbol& symbol) {
      const int64_t number = size(symbol.size).a;
      if (number >= std::ssize(values)) fail(SOL_UNSUPPORTED, "its size #{} is not known", number);
      return values[number];
    });
  }

  int64_t bytesIn(int32_t buffer, const PlanSizes& sizes) const {
    return sol_buffer_bytes(get(), buffer, sizes.data());
  }

  Layout layoutOf(int32_t number, const PlanSizes& sizes) const {
    const SolBuffer& buffer = buffers()[number];
    const auto rank = static_cast<size_t>(buffer.shape.count);
    Layout layout{static_cast<DType>(buffer.dtype), std::vector<int64_t>(rank), std::vector<int64_t>(rank)};
    int64_t stride = 1;
    for (size_t i = rank; i-- > 0;) {
      const int32_t axis = items(buffer.order)[i];
      layout.shape[axis] = sizes[items(buffer.shape)[axis]];
      layout.strides[axis] = stride;
      stride *= std::max<int64_t>(layout.shape[axis], 1);
    }
    return layout;
  }

 private:
  std::vector<int64_t> words_;
};

// A plan's kernels on a device.
struct LoadedKernels {
  template <class Symbols>
  LoadedKernels(const SolRuntimePlugin& runtime, std::string_view code, uint32_t device, const Symbols& symbols)
      : module(runtime, code, device) {
    for (const auto& symbol : symbols) kernels.push_back(module.find(std::string(symbol).c_str()));
  }

  Module module;
  std::vector<const SolKernel*> kernels;
};

// Owns a SolContext. The plan, the kernels and the queue must outlive it.
class ExecutionContext {
 public:
  using LaunchHook = std::function<void(const SolStep& step, const SolLaunch& launch)>;
  using CallHook = std::function<void(const SolStep& step, std::span<void*> buffers, std::span<const int64_t> sizes)>;

  ExecutionContext(const FlatPlan& plan, const LoadedKernels& loaded, Queue& queue)
      : context_(sol_context_open(plan.get(), &queue.runtime(), loaded.kernels.data(), queue.handle()),
                 sol_context_close) {
    if (!context_) throw std::bad_alloc();
  }

  // False if a check fails. It does not wait for the queue.
  bool execute(SolRun run, const LaunchHook& hook = {}) {
    if (hook) attach(hook, run);
    bool complete = false;
    callPlugin(sol_execute, context_.get(), &run, &complete);
    return complete;
  }

  void visitLaunches(SolRun run, const LaunchHook& hook) {
    attach(hook, run);
    callPlugin(sol_visit_launches, context_.get(), &run);
  }

  // The hook must outlive the run.
  static void attach(const CallHook& hook, SolRun& run) {
    run.call_data = const_cast<CallHook*>(&hook);
    run.call = [](void* data, const SolStep* step, void** buffers, const int64_t* sizes, const SolSink* error) {
      return guarded(error, [&] {
        (*static_cast<const CallHook*>(data))(*step, std::span(buffers, step->buffers.count),
                                              std::span(sizes, step->sizes.count));
      });
    };
  }

 private:
  static void attach(const LaunchHook& hook, SolRun& run) {
    run.launch_data = const_cast<LaunchHook*>(&hook);
    run.launch = [](void* data, const SolStep* step, const SolLaunch* launch, const SolSink* error) {
      return guarded(error, [&] { (*static_cast<const LaunchHook*>(data))(*step, *launch); });
    };
  }

  std::unique_ptr<SolContext, void (*)(SolContext*)> context_;
};

}  // namespace sol
