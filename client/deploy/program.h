// From plans to the tables of kit/program.h.
#pragma once

#include "client/deploy/weights.h"

namespace sol::deploy {

struct Port {
  std::string name;
  DType dtype;
  std::vector<std::string>
      shape;  // Each a number, a variable size such as "#0", or "?" for one that follows from those.

  // As "float32[#0, 3]".
  std::string type() const;
};

struct Version {
  std::string target;
  std::string executable;
};

struct Program {
  // `runtimeFile` is for the versions that are not for the processor.
  Program(const std::string& name, const Network& network, const WeightsFile& weights,
          const std::vector<Version>& versions, const std::string& runtimeFile);

  std::string tables;
  std::string images;  // Each starts a page.
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::string runtime;  // Of those versions. Empty if there is none.
  std::string objects;  // An archive, if that is what their image is.
};

}  // namespace sol::deploy
