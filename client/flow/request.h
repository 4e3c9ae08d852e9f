#pragma once

#include "client/executable.h"
#include "client/flow/schedule.h"

namespace sol::flow {

// What the daemon needs to make one segment's plan.
struct PlanRequest {
  std::string model;
  std::vector<int64_t> dimensions;
  std::vector<uint32_t> frozen;
  int64_t parameterBytes = 0;
  size_t outputs = 0;
};

struct Planner {
  // For a device with memory of its own, a client::Offload. Without it, the interpreter runs the segments.
  std::function<std::shared_ptr<client::Executable>(const PlanRequest&)> plan;
  std::function<void()> waiting;  // If it is there, each turn of a loop calls it. It may throw.
  uint64_t seed = 0;              // Of the call's random numbers.
};

// Which of a segment's sizes are variable, in one of its plans.
struct Signature {
  // Of an input whose contents the plugin gets. A whole number that is at least 1 may be variable. Those enter the plan
  // as the shape of one more input, which has no elements.
  struct Contents {
    size_t input;
    Array values;
    std::vector<Label> labels;
  };

  // `before` is the segment's last. What has changed since becomes variable.
  Signature(const Segment& segment, std::span<const Array> inputs, const Signature* before);

  // Those further inputs, or nothing if a fixed value or the set of gradients differs.
  std::optional<std::vector<Array>> carriers(std::span<const Array> inputs) const;
  PlanRequest request(const Segment& segment) const;

  std::vector<Array> examples;  // Without their data, and with all their labels.
  std::vector<Contents> contents;
  bool trains = false;
};

}  // namespace sol::flow
