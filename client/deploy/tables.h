// From plans to the tables of runtime/deployed/tables.h.
#pragma once

#include "client/deploy/roles.h"

namespace sol::deploy {

// A module as it was compiled for one target.
struct Version {
  std::string target;
  std::vector<CompiledPlan> plans;
};

struct Tables {
  // `runtimeFile` is the runtime half that the GPU versions load.
  Tables(const std::string& name, const Module& module, const SharedWeights& weights, const WeightsFile& file,
         const std::vector<Version>& versions, const std::string& runtimeFile);

  std::string bytes;
  std::string code;  // Each code object starts on a page boundary.
  std::vector<Signature> methods;
  std::vector<Port> state;
  std::string runtime;                // The name of the GPU versions' runtime. Empty if there are none.
  std::vector<std::string> archives;  // The GPU's code objects, if they are static archives.
};

}  // namespace sol::deploy
