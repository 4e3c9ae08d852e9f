// Writes a model as a standalone library. docs/deployment.md describes the result.
#pragma once

#include "client/deploy/module.h"
#include "client/deploy/targets.h"
#include "client/plans/plan_source.h"

namespace sol::deploy {

struct Options {
  std::string name;  // Any text. nameInC() turns it into an identifier.
  std::string folder;
  Destination destination;
  bool isStatic = false;
};

// Returns the folder's description, as JSON.
std::string deploy(Module module, const Options& options, client::PlanSource& plans);

}  // namespace sol::deploy
