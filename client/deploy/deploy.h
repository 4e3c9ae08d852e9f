// Writes a model as a library that needs nothing of SOL's. docs/deployment.md describes the result.
#pragma once

#include "client/deploy/network.h"
#include "client/deploy/targets.h"
#include "client/plan_source.h"

namespace sol::deploy {

struct Order {
  std::string name;  // Any text.
  std::string folder;
  Destination destination;
  bool isStatic = false;
};

// Returns the folder's description, as JSON.
std::string deploy(const Network& network, const Order& order, client::PlanSource& plans);

}  // namespace sol::deploy
