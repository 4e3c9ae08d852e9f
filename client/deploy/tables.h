// From plans to the tables of runtime/deployed/tables.h.
#pragma once

#include "client/deploy/weights.h"

namespace sol::deploy {

struct Port {
  std::string name;
  DType dtype;
  // Each a number, a variable size such as "#0", or "?" for one that follows from those.
  std::vector<std::string> shape;

  // As "float32[#0, 3]".
  std::string type() const;
};

struct Version {
  std::string target;
  std::string executable;
};

struct Tables {
  // `runtimeFile` is the runtime half that the GPU versions load.
  Tables(const std::string& name, const FrozenModel& frozen, const WeightsFile& weights,
         const std::vector<Version>& versions, const std::string& runtimeFile);

  std::string bytes;
  std::string code;  // Each version's code object starts on a page boundary.
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::string runtime;  // The name of the GPU versions' runtime. Empty if there are none.
  std::string archive;  // The GPU's code object, if it is a static archive.
};

}  // namespace sol::deploy
