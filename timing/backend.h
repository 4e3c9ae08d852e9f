// Benchmarks candidate kernels or plans against each other.
#pragma once

#include "sdk/schemas/trial.capnp.h"
#include "support/host/device_queue.h"

namespace sol::timing {

// The timing backend for a local device. One for a remote device overrides the steps that would take too long over its
// connection.
class Backend {
 public:
  Backend(const SolRuntimePlugin& runtime, uint32_t device) : runtime(runtime), device(device) {}
  virtual ~Backend() = default;

  // Fills the memory by repeating the pattern.
  virtual void fill(Queue& queue, void* memory, size_t bytes, std::string_view pattern);
  // The seconds that the launches take until they have finished.
  virtual double time(Queue& queue, const std::function<void()>& launches);
  // The processor time that other processes have used so far.
  virtual double othersBusySeconds();
  // The cores that are left for the benchmark if other processes keep `taken` of them busy.
  virtual double freeCores(double taken);

  const SolRuntimePlugin& runtime;
  const uint32_t device;
};

double now();

// Runs each candidate once a round, so that a change in the machine's speed hits all alike, and returns a Measurement.
// `run` returns a candidate's seconds. It stops once it has run three rounds and `seconds` have passed. With fewer
// rounds, it stops at `deadline`.
std::string timeInterleaved(Backend& backend, size_t candidates, const std::function<double(size_t candidate)>& run,
                            unsigned threads, double seconds, double deadline);

// Both return a serialized Measurement.
std::string benchmarkKernels(wire::MeasureRequest::Reader request, Backend& backend);
std::string benchmarkPlans(wire::PlanBenchmark::Reader request, Backend& backend);

}  // namespace sol::timing
