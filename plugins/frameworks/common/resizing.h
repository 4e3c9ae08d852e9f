#pragma once

#include "plugins/frameworks/common/call.h"

namespace sol::frontend {

struct Interpolation {
  bool cubic = false;
  double slope = -0.75;      // Of the cubic kernel, at a distance of 1.
  double stretch = 1;        // Of the kernel, so that shrinking skips no element.
  bool staysInside = false;  // Taps outside count for nothing. Otherwise the edge elements go on for ever.
};

// These read `axis` at a vector of float32 positions, which count elements. For the first, they are whole.
Value picked(Value x, int axis, Value positions);
Value interpolated(Value x, int axis, Value positions, const Interpolation& how);

}  // namespace sol::frontend
