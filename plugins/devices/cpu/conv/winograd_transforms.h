// The transforms of Winograd's method. Along one dimension, F(m, r) computes m outputs of a filter of r taps from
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

// In two dimensions, a tile has 6 x 6 inputs, and as many points.
inline constexpr int kTileSide = 6;
inline constexpr int kTilePoints = kTileSide * kTileSide;
// These points round less than 1 and 2 would.
inline constexpr std::array kTilePairs{0.625, 1.5};
inline constexpr WinogradPoints kTileTransforms{kTilePairs};
// With fewer channels, the transforms cost more than the method saves.
inline constexpr int64_t kFewestTiledChannels = 32;

// Whether such tiles may serve a convolution, or the gradient of its weights, with that many channels in a group.
bool suitsSquareTiles(const Site& site, const Size& channels);

// Applies `transform` down the columns of a square and then along its rows.
void bothWays(int side, const std::function<Value(int y, int x)>& source,
              const std::function<Line(const Line&)>& transform,
              const std::function<void(int y, int x, Value value)>& sink);

// A part of scratch memory for each point, as an odd number of vectors, to spread over the sets of the cache.
inline Size oddVectors(const Size& floats, int lanes) { return (ceilDiv(floats, 2 * lanes) * 2 + 1) * lanes; }

}  // namespace sol::cpu
