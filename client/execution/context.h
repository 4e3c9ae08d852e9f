#pragma once

#include "client/execution/executable.h"

namespace sol::client {

// What one run at a time needs of its own.
struct Executable::Context {
  // On the host each has a queue of its own, so that calls run side by side.
  Context(const Executable& owner, const LoadedKernels& kernels)
      : queue(owner.memory_ == Memory::Host ? own.emplace(*owner.options_.runtime, owner.threads_)
                                            : owner.device().queue()),
        execution(owner.plan_, kernels, queue) {}

  std::optional<Queue> own;
  Queue& queue;
  ExecutionContext execution;
};

}  // namespace sol::client
