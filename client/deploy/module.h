// What one library holds: methods that share their weights and a state.
#pragma once

#include "client/deploy/frozen_model.h"

namespace sol::deploy {

// A tensor that lasts from call to call.
struct StateTensor {
  Tensor initial;      // Without data, it is zeros.
  int batchAxis = -1;  // The dimension that follows the callers' batch size. Only zeros can have one.
};

struct Method {
  std::string name;  // Any text. It is empty if the module is just one function.
  std::vector<Tensor> inputs;
  // They have the same inputs and outputs, and suit different sizes. The most general one comes first.
  std::vector<FrozenModel> plans;
  int batchInput = -1;  // The input whose first dimension is the state's batch size.
};

struct Module {
  static Module of(FrozenModel frozen) { return {{{"", frozen.inputs, {std::move(frozen)}}}}; }

  // Those of all methods, in the order in which the tables number them.
  std::vector<const FrozenModel*> plans() const {
    std::vector<const FrozenModel*> all;
    for (const Method& method : methods) {
      for (const FrozenModel& plan : method.plans) all.push_back(&plan);
    }
    return all;
  }

  std::vector<Method> methods;
  std::vector<StateTensor> state;
};

}  // namespace sol::deploy
