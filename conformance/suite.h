// Compares any device plugin with the interpreter, and tries any framework plugin on bad input.
#pragma once

#include "conformance/harness.h"

namespace sol::conformance {

struct Case {
  std::string name;  // Its group, a slash, and what sets it apart.
  std::function<ir::Graph()> graph;
  std::vector<std::vector<int64_t>> sizes{{}};  // Values of the symbols. The case runs once for each entry.
  ir::LoweringOptions options;
  unsigned determinism = 0;
  // Changes the random inputs.
  std::function<void(std::vector<ir::Tensor>& inputs)> prepare;
  // If it is not 0, each float's relative tolerance. Otherwise the tolerance is relative to the output's largest float.
  double relative = 0;
};

std::vector<Case> allCases();
// Adds those of them that test updates in place, several results, loops, selections and masks.
void addStructureCases(std::vector<Case>& cases);
// Adds those that test norms, losses, and the gradients of embeddings and pools.
void addTrainingCases(std::vector<Case>& cases);
// Adds those that test contractions of bytes and of 4-bit weights.
void addIntegerCases(std::vector<Case>& cases);
// Adds those that test attention for a few queries, and the Hadamard transform.
void addDecodingCases(std::vector<Case>& cases);

// Empty if the device agrees. `draw` is as for Harness::build, and `built` is told what is about to run.
std::string check(const Harness& harness, const Case& which, unsigned draw,
                  const std::function<void(const Built&)>& built = {});

// Parses the model and corrupted copies of it, or random bytes if it is empty. Returns the plugin's fault, if any.
std::string checkParser(const std::filesystem::path& plugin, const std::string& model);

}  // namespace sol::conformance
