// Times rivals against each other. Both functions return a Measurement.
#pragma once

#include "sdk/runtime.h"
#include "sdk/schemas/trial.capnp.h"

namespace sol::trials {

// A device of this machine. One elsewhere does for itself what would take too long over its connection.
class Venue {
 public:
  Venue(const SolRuntimePlugin& runtime, uint32_t device) : runtime(runtime), device(device) {}
  virtual ~Venue() = default;

  // With the pattern, over and over.
  virtual void fill(Queue& queue, void* memory, size_t bytes, std::string_view pattern);
  // The seconds that the launches take until they have finished.
  virtual double time(Queue& queue, const std::function<void()>& launches);
  // The processor time that other processes have used so far.
  virtual double othersBusySeconds();
  // What is left for the trials if others keep that many cores busy.
  virtual double freeCores(double taken);

  const SolRuntimePlugin& runtime;
  const uint32_t device;
};

std::string measure(wire::MeasureRequest::Reader request, Venue& venue);
std::string race(wire::PlanRace::Reader request, Venue& venue);

}  // namespace sol::trials
