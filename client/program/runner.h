#pragma once

#include <array>
#include <atomic>
#include <deque>

#include "client/program/lists.h"
#include "client/program/specialization.h"

namespace sol::program {

// Runs a program, and asks for each segment's plan when it first needs it. Several threads may use it.
class Runner {
 public:
  // `live` lists the stored tensors that each call passes after the program's inputs. The inputs' variable dimensions
  // are numbered in order of appearance, and false in `vdims` pins one to a plan per size.
  Runner(std::shared_ptr<Program> program, std::vector<size_t> live, const std::vector<bool>& vdims);

  DType dtypeOf(size_t input) const;

  // The results share memory with nothing else. A tape must not outlive the runner.
  std::vector<Array> run(std::vector<Array> inputs, const Planner& planner, Tape* tape = nullptr) const;
  // Asks for the plans that need only these inputs' shapes, and runs none. False if a call will need more.
  bool compile(std::vector<Array> inputs, const Planner& planner, Tape* tape = nullptr) const;

  // Checks the inputs, and labels their dimensions.
  void admit(std::vector<Array>& inputs) const;

  // Times the forward pass of one of this runner's plans. Empty if the plan has been dropped.
  std::vector<client::Timing> profile(const client::Executable& plan) const;

 private:
  class Evaluation;

  // One way to cut the program, with the plans that it has so far.
  struct Way {
    Way(const Runner& runner, Lowering lowering, SizeFloats floats);

    const Lowering lowering;
    const Schedule schedule;
    // Once a plan has fixed an open size, the way that computes the floats that are made of sizes takes over, if it has
    // more cuts. The runner's mutex guards the first two.
    mutable bool mayYield;
    mutable std::unique_ptr<const Way> successor;
    mutable std::atomic<const Way*> current = this;
    // Of each segment, the newest first. The runner's mutex guards them.
    mutable std::vector<std::deque<std::shared_ptr<const Specialization>>> specializations;
  };

  // Calls `evaluate` with the loops, branches and lists lowered. If the plugin refuses that, the host runs them, in
  // this call and in all later ones of its kind.
  template <class Evaluate>
  auto inBestWay(std::vector<Array> inputs, const Planner& planner, Tape* tape, const Evaluate& evaluate) const;

  // Needs the mutex. False if the way stays.
  bool yieldToMoreCuts(const Way& way) const;
  std::pair<std::shared_ptr<const Specialization>, Specialization::Binding> specializationFor(
      const Way& way, size_t segment, std::span<const Array> inputs, const Planner& planner) const;

  std::shared_ptr<Program> program_;
  std::vector<size_t> live_;
  Way stepwise_;
  Way lowered_;
  mutable std::array<std::atomic<bool>, 2> staysStepwise_;         // For calls without gradients, and with them.
  std::vector<const Array*> constants_;                            // By id.
  std::vector<std::shared_ptr<const std::vector<Label>>> labels_;  // Of the inputs.
  Label batch_;                                                    // For those that declare no shape.
  mutable std::mutex mutex_;
};

}  // namespace sol::program
