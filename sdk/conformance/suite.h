// Compares any device plugin with the interpreter.
#pragma once

#include "sdk/conformance/rig.h"

namespace sol::conformance {

struct Case {
  std::string name;  // Its group, a slash, and what sets it apart.
  std::function<ir::Graph()> graph;
  std::vector<std::vector<int64_t>> sizes{{}};  // It runs once for each.
  ir::LoweringOptions options;
  unsigned determinism = 0;
  // Changes the random inputs.
  std::function<void(std::vector<ir::Tensor>& inputs)> prepare;
  // If it is not 0, each float must be within this share of its own size. Otherwise the output's largest one counts.
  double relative = 0;
};

std::vector<Case> allCases();

// Empty if the device agrees. `draw` is as for Rig::build, and `built` is told what is about to run.
std::string check(const Rig& rig, const Case& which, unsigned draw,
                  const std::function<void(const Built&)>& built = {});

}  // namespace sol::conformance
