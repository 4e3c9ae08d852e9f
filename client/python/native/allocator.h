// How a run allocates the framework's tensors, and where they are kept.
#pragma once

#include <set>

#include "client/execution/executable.h"
#include "client/python/native/tensors.h"

namespace sol::python {

// For a plan that runs on the framework's own tensors on a device.
struct ZeroCopy {
  DlpackDevice device;
  nanobind::callable copy;      // Copies a tensor to fresh memory there, with the same strides.
  nanobind::callable stream;    // The current one, as a number.
  std::set<size_t> hostInputs;  // The positions of the inputs that are on the host, and are copied in each call.
  // For the stages that may run as a graph, by their numbers: a function of a key and of a function that runs the
  // stage. Two runs with equal keys do the same to the same addresses.
  nanobind::dict graphs;
  bool waitsForCalls = false;  // Whether its kernels have a queue of their own, so that `stream` has to wait.
};

// A result that has stayed on its device.
struct Resident {
  Layout layout;
  client::Device* device;
  std::shared_ptr<char> memory;
};

// For a plan whose tensors are copied to a device, and whose results may stay there.
struct Residency {
  nanobind::callable wrap;    // Makes a tensor of a Resident.
  nanobind::callable unwrap;  // From a tensor and an Executable to a Resident that it can use, or a plain tensor.
  std::set<int32_t> outputs;  // The buffers of the forward pass that stay.
};

struct Allocator {
  nanobind::object operator()(const Layout& layout) const;

  nanobind::callable empty;  // Takes a shape, strides and a dtype.
  nanobind::tuple dtypes;    // The framework's, by SOL's numbers.
  std::optional<ZeroCopy> zeroCopy;
  std::optional<Residency> residency;
};

}  // namespace sol::python
