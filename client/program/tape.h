#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>

#include "client/program/array.h"

namespace sol::program {

// A reverse-mode autodiff tape for one call of a program. It serves one thread at a time.
class Tape {
 public:
  // The accumulated gradients, by variable number.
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

  // Maps gradients for any of the outputs to gradients for the inputs. Unless `stays` keeps the tape for another pass,
  // each step frees what it has saved. A gradient that reaches an output in `stops` is not propagated further, and is
  // returned after the inputs' gradients.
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

}  // namespace sol::program
