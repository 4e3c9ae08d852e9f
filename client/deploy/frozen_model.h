// A model as one plan whose weights never change, which is what can be deployed.
#pragma once

#include "client/program/runner.h"

namespace sol::deploy {

struct Tensor {
  std::string name;
  program::Array array;  // An input needs no data.
};

struct FrozenModel {
  std::string model;  // What the framework's plugin parses.
  std::vector<Tensor> inputs;
  std::vector<Tensor> weights;
  // Maps each of the plan's inputs to an index into `inputs` or, numbered after those, into `weights`.
  std::vector<uint32_t> sources;
  // Each output's name and its buffer in the plan. If it is empty, the plan's own outputs are used.
  std::vector<std::pair<std::string, uint32_t>> outputs;

  const Tensor& source(size_t input) const {
    return sources.at(input) < inputs.size() ? inputs[sources[input]] : weights.at(sources[input] - inputs.size());
  }
};

// Freezes a program. `given` has an array for each of the program's inputs, and `origins` maps each to an index into
// `inputs`, or to -1 for a weight. Fails with the reason if the program needs more than one plan.
FrozenModel frozenModelOf(const std::shared_ptr<program::Program>& program, const std::vector<bool>& vdims,
                          std::vector<Tensor> inputs, std::vector<program::Array> given,
                          const std::vector<int>& origins);

}  // namespace sol::deploy
