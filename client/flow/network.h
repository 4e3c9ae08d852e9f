#pragma once

#include <deque>

#include "client/flow/lists.h"
#include "client/flow/variant.h"

namespace sol::flow {

// Runs a flow, and asks for each segment's plan when it first needs it. Several threads may use it.
class Network {
 public:
  // `live` are the stored tensors that each call gives after the flow's inputs. The variable dimensions that the inputs
  // declare are numbered as they first appear, and `vdims` may pin them.
  Network(std::shared_ptr<Flow> flow, std::vector<size_t> live, const std::vector<bool>& vdims);

  DType dtypeOf(size_t input) const;

  // The results are the caller's alone. A tape must not outlive this.
  std::vector<Array> run(std::vector<Array> inputs, const Planner& planner, Tape* tape = nullptr) const;
  // Asks for the plans that need only these inputs' shapes, and runs none. False if a call will need more.
  bool compile(std::vector<Array> inputs, const Planner& planner, Tape* tape = nullptr) const;

  const Schedule& schedule() const { return schedule_; }
  // Checks the inputs, and labels their dimensions.
  void admit(std::vector<Array>& inputs) const;

  // Of the forward pass of one that the planner has made. Empty if it has been let go.
  std::vector<client::Timing> profile(const client::Executable& plan) const;

 private:
  class Call;

  std::pair<std::shared_ptr<const Variant>, Variant::Binding> variantFor(size_t segment, std::span<const Array> inputs,
                                                                         const Planner& planner) const;

  std::shared_ptr<Flow> flow_;
  std::vector<size_t> live_;
  Schedule schedule_;
  std::vector<const Array*> constants_;                            // By id.
  std::vector<std::shared_ptr<const std::vector<Label>>> labels_;  // Of the inputs.
  Label batch_;                                                    // For those that declare no shape.
  mutable std::mutex mutex_;
  mutable std::vector<std::deque<std::shared_ptr<const Variant>>> variants_;  // Of each segment, the newest first.
};

}  // namespace sol::flow
