// Fallbacks: the nodes that the framework's own runtime runs between plans, because the plugin lacks or refuses them.
#pragma once

#include "client/program/lists.h"
#include "client/program/request.h"

namespace sol::program {

struct Fallback {
  int number;
  std::string op;
  std::string name;
  std::string source;       // JSON, as docs/formats.md describes it.
  std::vector<int> stored;  // Each given operand's position among the stored tensors, or -1.
  std::vector<bool> used;   // For each result.
};

// In the order of the program, with those inside blocks.
std::vector<Fallback> fallbacksOf(const Program& program);

// A copy in which the nodes of those numbers are fallbacks too. It fails if one of them has no source.
std::shared_ptr<Program> withFallbacks(const Program& program, const std::vector<int>& numbers);

// The numbers of the nodes that have the operator and the attributes of that one, and so would be refused alike.
std::vector<int> nodesLike(const Program& program, int number);

// One value for each of the node's results. It fails if a gradient would have to pass through the node.
std::vector<Value> runFallback(const Node& node, const std::vector<Value>& operands, const Planner& planner);

}  // namespace sol::program
