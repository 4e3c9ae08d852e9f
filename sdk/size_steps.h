// A table of symbolic sizes, evaluated without the IR.
#pragma once

#include <algorithm>
#include <vector>

#include "sdk/arithmetic.h"
#include "sdk/schemas/graph.capnp.h"

namespace sol {

// As in graph.capnp.
struct SizeStep {
  wire::SizeStep::Kind kind;
  int64_t a;
  int64_t b;
};

inline std::vector<SizeStep> readSizeSteps(capnp::List<wire::SizeStep>::Reader list) {
  std::vector<SizeStep> steps;
  for (const auto step : list) steps.push_back({step.getKind(), step.getA(), step.getB()});
  return steps;
}

// The value of each row. `symbol` gives that of a step that is one.
template <class Symbol>
std::vector<int64_t> evaluateSizes(const std::vector<SizeStep>& steps, const Symbol& symbol) {
  using enum wire::SizeStep::Kind;
  std::vector<int64_t> sizes;
  sizes.reserve(steps.size());
  for (const SizeStep& step : steps) {
    const auto [kind, a, b] = step;
    switch (kind) {
      case CONSTANT: sizes.push_back(a); break;
      case SYMBOL: sizes.push_back(symbol(step)); break;
      case ADD: sizes.push_back(checkedAdd(sizes[a], sizes[b])); break;
      case MUL: sizes.push_back(checkedMul(sizes[a], sizes[b])); break;
      case FLOOR_DIV: sizes.push_back(floorQuotient(sizes[a], sizes[b])); break;
      case MIN: sizes.push_back(std::min(sizes[a], sizes[b])); break;
      case MAX: sizes.push_back(std::max(sizes[a], sizes[b])); break;
    }
  }
  return sizes;
}

}  // namespace sol
