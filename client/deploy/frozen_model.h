// A model as one plan whose weights never change, which is what can be deployed.
#pragma once

#include "client/program/runner.h"

namespace sol::deploy {

struct Tensor {
  std::string name;
  program::Array array;  // An input needs no data.
};

// A tensor of the module's state that a plan reads, and may write.
struct StateUse {
  Tensor example;   // It needs no data.
  uint32_t number;  // In the module's state.
  int32_t update;   // The buffer that gets its new value, or -1.
};

struct FrozenModel {
  std::string model;  // What the framework's plugin parses.
  std::vector<Tensor> inputs;
  std::vector<Tensor> weights;
  // Maps each of the plan's inputs to an index into `inputs`, `weights` and `state`, numbered in that order.
  std::vector<uint32_t> sources;
  // Each output's name and its buffer in the plan. Without these and any state, the plan's own outputs are used.
  std::vector<std::pair<std::string, uint32_t>> outputs;
  std::vector<StateUse> state;

  bool isInput(size_t input) const { return sources.at(input) < inputs.size(); }
  bool isState(size_t input) const { return sources.at(input) >= inputs.size() + weights.size(); }
  bool isWeight(size_t input) const { return !isInput(input) && !isState(input); }
  const StateUse& stateAt(size_t input) const { return state.at(sources.at(input) - inputs.size() - weights.size()); }
  const Tensor& source(size_t input) const {
    if (isInput(input)) return inputs[sources[input]];
    return isWeight(input) ? weights[sources[input] - inputs.size()] : stateAt(input).example;
  }
};

// Freezes a program. `given` has an array for each of the program's inputs, and `origins` maps each to an index into
// `inputs`, or to -1 for a weight. Fails with the reason if the program needs more than one plan.
FrozenModel frozenModelOf(const std::shared_ptr<program::Program>& program, const std::vector<bool>& vdims,
                          std::vector<Tensor> inputs, std::vector<program::Array> given,
                          const std::vector<int>& origins);

}  // namespace sol::deploy
