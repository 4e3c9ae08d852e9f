// The transforms of Winograd's method along one dimension. F(m, r) computes m outputs of a filter of r taps from
// m + r - 1 inputs, with one multiplication at each of as many points.
#pragma once

#include "plugins/devices/cpu/lowering/lowering.h"

namespace sol::cpu {

using Line = std::vector<Value>;

// The points are 0, each of `pairs` with both signs, and infinity.
struct WinogradPoints {
  // The filter transform: evaluates the polynomial with these coefficients at each point.
  Line evaluated(const Line& taps) const;
  // The input transform: weights the inputs by the coefficients of the polynomial that is 0 at all finite points but
  // one.
  Line spread(const Line& x) const;
  // The inverse transform: `count` outputs from the products. It divides by spread()'s polynomials at their own points.
  Line interpolated(const Line& products, int count) const;

  std::span<const double> pairs;
};

// A part of scratch memory for each point, as an odd number of vectors, to spread over the sets of the cache.
inline Size oddVectors(const Size& floats, int lanes) { return (ceilDiv(floats, 2 * lanes) * 2 + 1) * lanes; }

}  // namespace sol::cpu
