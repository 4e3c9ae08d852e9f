// The inputs and outputs of a module's methods, as its callers see them.
#pragma once

#include "client/deploy/module.h"
#include "support/host/execution.h"

namespace sol::deploy {

struct Port {
  std::string name;
  DType dtype;
  // Each a number, a variable size such as "#0", or "?" for one that follows from those.
  std::vector<std::string> shape;

  // As "float32[#0, 3]".
  std::string type() const;
};

struct Signature {
  // `plan` is the method's first.
  Signature(const Method& method, const FlatPlan& plan);

  std::string name;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
};

// A variable batch size is "?".
Port portOf(const StateTensor& tensor);

// Returns the buffer of each of the method's outputs. Fails with the reason if a library cannot run the plan.
std::vector<int64_t> requireDeployable(const FrozenModel& frozen, const FlatPlan& plan);

}  // namespace sol::deploy
