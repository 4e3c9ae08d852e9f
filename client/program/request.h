#pragma once

#include "client/plans/plan_source.h"
#include "client/program/schedule.h"

namespace sol::program {

// What the daemon needs to make one segment's plan.
struct PlanRequest : client::NetworkRequest {
  int64_t parameterBytes = 0;
  size_t outputs = 0;
  // The host can run the segment's loops, branches and lists itself. So a planner answers null if the plugin refuses.
  bool isTentative = false;
  std::vector<int> nodes;  // The number in the program of each of the segment's nodes.
};

struct Planner {
  // Takes its plans from that source, for that place. It must not outlive either.
  static Planner of(client::PlanSource& source, const client::Place& place);

  // Without it, the interpreter runs the segments.
  std::function<std::shared_ptr<client::Executable>(const PlanRequest&)> plan;
  std::function<void()> waiting;  // If set, it is called between the steps of a loop. It may throw.
  uint64_t seed = 0;              // Of the call's random numbers.
  // If set, it gets the further outputs of a plan that measures its layers. `stored` has each of the plan's inputs'
  // position among the program's stored tensors, or -1.
  std::function<void(const std::vector<int>& stored, const std::vector<Array>& figures)> measured;
  // Runs a fallback in the framework's runtime. It gets the operands that are given, and returns the results that are
  // used.
  std::function<std::vector<Array>(const Node& node, const std::vector<Array>& operands)> fallback;
};

// Which of a segment's sizes are variable, in one of its plans.
struct Signature {
  // An input whose values the plugin gets. An integer element that is at least 1 may be variable. Such elements reach
  // the plan as the shape of an extra, empty input: its carrier.
  struct Contents {
    size_t input;
    Array values;
    std::vector<Label> labels;
  };

  // `before` is the segment's previous signature, or null. Sizes that have changed since then become variable.
  Signature(const Segment& segment, std::span<const Array> inputs, const Signature* before);

  // The carriers for these inputs. Nothing if a fixed value, or the set of inputs with gradients, differs.
  std::optional<std::vector<Array>> carriers(std::span<const Array> inputs) const;
  PlanRequest request(const Segment& segment) const;

  std::vector<Array> examples;  // Without their data, and with all their labels.
  std::vector<Contents> contents;
  bool trains = false;
};

// The answer of the framework's plugin, loaded into this process, for a segment whose sizes are all fixed: an encoded
// wire::Graph. Only the inputs whose values the plugin must know need data.
std::string translate(const std::string& framework, const Segment& segment, std::span<const Array> inputs);

// Runs a segment in the IR's reference interpreter, with no passes or kernels. It is thousands of times slower than a
// plan, and is used to decide which side is right when one node's results differ.
std::vector<Array> interpret(const std::string& framework, const Segment& segment, std::span<const Array> inputs);

}  // namespace sol::program
