#pragma once

#include "plugins/devices/cpu/lowering/lowering.h"

namespace sol::cpu {

// A walk over some dimensions of a tensor: `outer` ones singly, and `inner` ones together, a vector at a time.
struct Sweep {
  Shape shape;
  Axes outer;
  Axes inner;
  int lanes;

  // Gets coordinates that are zero in the other dimensions.
  using Body = std::function<void(const Shape& coordinates, const Lanes& lanes)>;

  // Divides the walk among tasks, and returns their number. `weight` is the work of one call of the body.
  Size emit(Builder& b, const Machine& machine, const Size& weight, const Body& body) const;

  // Emits the body for one full vector somewhere, for a probe.
  void sample(Builder& b, const Body& body) const;

  // Lanes used for each element, counting those that idle at the end of a row.
  double waste() const;
};

// The inputs, or views of them, that these nodes read element by element, but for those that are broadcast.
std::set<NodeId> sourcesOf(const Kernel& kernel, std::set<NodeId> nodes);
// Prefetches the cache line of one of those at `coordinates`, which may be out of range.
void prefetchElement(Builder& b, const Kernel& kernel, NodeId source, const Shape& coordinates);

// The address of the output at `coordinates`, which may be out of range, and those of the equally large inputs that are
// applied to it element by element.
std::vector<ir::loop::Address> epilogueAddresses(const Kernel& kernel, const Shape& coordinates);
// Prefetches their cache lines.
void prefetchEpilogue(Builder& b, const Kernel& kernel, const Shape& coordinates);

// Sets the coordinates along `axes` from one row-major position.
void place(Shape& coordinates, const Shape& shape, const Axes& axes, const Size& position);

// A rough count of the instructions that one element of an elementwise kernel takes.
int operationsIn(const Kernel& kernel);

}  // namespace sol::cpu
