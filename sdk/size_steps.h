// A table of symbolic sizes, evaluated without the IR.
#pragma once

#include <algorithm>
#include <vector>

#include "sdk/arithmetic.h"

namespace sol {

// As in graph.capnp.
struct SizeStep {
  enum class Kind : uint8_t { Constant, Symbol, Add, Mul, FloorDiv, Min, Max };

  Kind kind;
  int64_t a;
  int64_t b;
};

template <class List>
std::vector<SizeStep> readSizeSteps(const List& list) {
  std::vector<SizeStep> steps;
  for (const auto step : list) steps.push_back({static_cast<SizeStep::Kind>(step.getKind()), step.getA(), step.getB()});
  return steps;
}

// The value of each row. `symbol` gives that of a step that is one.
template <class Symbol>
std::vector<int64_t> evaluateSizes(const std::vector<SizeStep>& steps, const Symbol& symbol) {
  using enum SizeStep::Kind;
  std::vector<int64_t> sizes;
  sizes.reserve(steps.size());
  for (const SizeStep& step : steps) {
    const auto [kind, a, b] = step;
    switch (kind) {
      case Constant: sizes.push_back(a); break;
      case Symbol: sizes.push_back(symbol(step)); break;
      case Add: sizes.push_back(checkedAdd(sizes[a], sizes[b])); break;
      case Mul: sizes.push_back(checkedMul(sizes[a], sizes[b])); break;
      case FloorDiv: sizes.push_back(floorQuotient(sizes[a], sizes[b])); break;
      case Min: sizes.push_back(std::min(sizes[a], sizes[b])); break;
      case Max: sizes.push_back(std::max(sizes[a], sizes[b])); break;
    }
  }
  return sizes;
}

}  // namespace sol
