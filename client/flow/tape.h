#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>

#include "client/flow/array.h"

namespace sol::flow {

// What one call has to keep for its gradients. It serves one thread at a time.
class Tape {
 public:
  // By the numbers of their variables.
  class Gradients {
   public:
    void add(int64_t variable, Array term);
    // Nothing for a variable at which the pass stops.
    std::optional<Array> take(int64_t variable);

    std::set<int64_t> stops;

   private:
    std::map<int64_t, Array> sums_;
  };
  // Moves the gradients of a step's results to its operands.
  using Pullback = std::function<void(Gradients&)>;

  // `wanted` says which of the call's inputs get gradients.
  explicit Tape(std::vector<bool> wanted) : wanted_(std::move(wanted)) {}

  void watchInputs(std::span<Array> inputs);
  void watch(Array& x) { x.variable = isFloat(x.dtype) ? ++variables_ : 0; }
  void record(Pullback pullback) { pullbacks_.push_back(std::move(pullback)); }
  void end(std::span<const Array> outputs);

  // From a gradient for any of the outputs to one for each input that they depend on. Unless it `stays` for another
  // pass, each step lets go of what it has saved. What reaches an output in `stops` goes no further, and follows the
  // inputs' gradients.
  std::vector<std::optional<Array>> backward(std::vector<std::optional<Array>> cotangents, bool stays,
                                             const std::vector<size_t>& stops = {});

 private:
  std::vector<bool> wanted_;
  std::vector<int64_t> inputs_;
  std::vector<Array> outputs_;  // Without their data.
  std::vector<Pullback> pullbacks_;
  int64_t variables_ = 0;
  bool spent_ = false;
};

}  // namespace sol::flow
