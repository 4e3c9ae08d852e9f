// What Winograd's method shares with the channels-last GEMM, whose place it may take.
#pragma once

#include "plugins/devices/cpu/gemm/blocking.h"
#include "plugins/devices/cpu/gemm/contraction.h"

namespace sol::cpu {

extern const KernelKind kChannelsLastGemm;

// With fewer pixels than this, a thread would wait for its weights to come from memory.
inline constexpr int kPixelsWorthAThread = 80;

// What decides the schedule.
struct Extents {
  double pixels;   // M, or Winograd's tiles.
  double vectors;  // N.
  int64_t tasks;   // Those that one batch is to have.
  // Further registers: one for a product before it is added, and a row of them for Words::isBiased.
  bool needsProduct;
  bool needsBiases;
  bool readsRows;  // As PackedB::isReadInRows() says.
};
Extents extentsOf(const Contraction& contraction, const Machine& machine, bool winograd);

Schedule channelsLastHeuristic(const Site& site, bool winograd);
// With `inSquares`, the knob `winograd` stands for the method in two dimensions.
BlockingSpace channelsLastSpace(const Site& site, const ir::Search& search, bool inSquares);
// The tuning traits of a convolution for which either method may be chosen.
inline std::string transformableTraits(const Site& site, const ir::Search& search) {
  return kChannelsLastGemm.traits(site, search) + " transformable";
}

}  // namespace sol::cpu
