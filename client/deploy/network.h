// A model as one plan whose weights never change, which is what can be deployed.
#pragma once

#include "client/flow/network.h"

namespace sol::deploy {

struct Tensor {
  std::string name;
  flow::Array array;  // An input needs no data.
};

struct Network {
  std::string model;  // What the framework's plugin parses.
  std::vector<Tensor> inputs;
  std::vector<Tensor> weights;
  // For each of the plan's inputs, the number of an input or, counting on from those, of a weight.
  std::vector<uint32_t> sources;
  // Each one's name and its buffer in the plan. If there is none, they are the plan's outputs.
  std::vector<std::pair<std::string, uint32_t>> outputs;

  const Tensor& source(size_t input) const {
    return sources.at(input) < inputs.size() ? inputs[sources[input]] : weights.at(sources[input] - inputs.size());
  }
};

// `given` has an array for each of the flow's inputs, and `origins` says which of `inputs` that is, or -1 for a weight.
// Fails with the reason if the flow is not one plan.
Network networkOf(const std::shared_ptr<flow::Flow>& flow, const std::vector<bool>& vdims, std::vector<Tensor> inputs,
                  std::vector<flow::Array> given, const std::vector<int>& origins);

}  // namespace sol::deploy
