#pragma once

#include "plugins/frameworks/common/call.h"

namespace sol::frontend {

struct Interpolation {
  bool cubic = false;
  double slope = -0.75;      // Of the cubic kernel, at a distance of 1.
  double stretch = 1;        // Widens the kernel for antialiasing.
  bool staysInside = false;  // Taps outside get no weight. Otherwise the edge elements are replicated.
  // If the stretch depends on variable sizes, this float32 scalar has it, and `stretch` is an upper bound.
  std::optional<Value> variableStretch;
};

// Both sample `axis` at a vector of float32 positions, in elements. For picked(), those are whole numbers.
Value picked(Value x, int axis, Value positions);
Value interpolated(Value x, int axis, Value positions, const Interpolation& how);

}  // namespace sol::frontend
