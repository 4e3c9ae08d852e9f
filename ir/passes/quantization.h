// The passes for quantized networks. Between them, a quantized layer is a float contraction of dequantized operands,
// whether a framework's plugin has made it so or quantizeLayers() has.
#pragma once

#include <map>
#include <set>

#include "ir/passes/passes.h"

namespace sol::ir {

// What the Op::Calibrated nodes say, by the positions of the weights among the inputs.
struct CalibratedWeights {
  int statistics;  // An input's position.
  bool keepsBits;
};
using Calibration = std::map<int, CalibratedWeights>;

// Removes those nodes, so that no other pass has to look through them.
Graph takeCalibration(const Graph& graph, Calibration& calibration);

// Makes each layer that is to be quantized a contraction with its weights second. It may have been a library call,
// which would need float weights, or have had them first. Dequantized tensors lose any rounding to 16 bits, so that
// their readers see the codes.
Graph exposeLayers(const Graph& graph, const std::set<int>& frozen, const Precision& precision);

// Quantizes the layers with frozen weights, and their inputs if the device multiplies integers. Some purposes add
// inputs or outputs, and change `frozen` to match.
Graph quantizeLayers(const Graph& graph, std::set<int>& frozen, const Precision& precision,
                     const Calibration& calibration, const DeviceTraits& device);

// Gives each contraction of dequantized operands the cheapest form that the device has, and folds the scales and zero
// points behind it into its epilogue. Rounding changes, as it does between any two runtimes.
Graph multiplyIntegers(const Graph& graph, const std::set<int>& frozen, const DeviceTraits& device);

// Makes one grouped matmul of those that have the same input, such as a gate and the projection beside it.
Graph mergeProducts(const Graph& graph, const std::set<int>& frozen);

}  // namespace sol::ir
