// Convolutions with every kind of window, layout and dtype.
#pragma once

#include <random>

#include "conformance/edges.h"
#include "conformance/networks.h"
#include "ir/library/arrays.h"

namespace sol::ir {

struct Layer {
  int64_t channels;  // Input channels of one group.
  int64_t features;  // Output channels of one group.
  Shape pixels;
  Shape window;
  Shape strides{1, 1};
  Shape dilations{1, 1};
  Shape padding{1, 1};
  int64_t groups = 1;
  Size batch = Size::symbol(0);
  DType dtype = DType::F32;
  bool planarInput = false;
  bool weightsChannelsLast = false;
  bool longEpilogue = false;
  bool planarOutput = false;

  // Its inputs are the image, the weights, a factor for each feature and a residual.
  Graph graph() const {
    Graph graph;
    const auto rank = static_cast<int>(pixels.size()) + 2;
    const Axes channelsLast = withAxisAt(rank, 1, rank - 1);
    const auto input = [&](const Shape& shape, DType stored, bool last, bool parameter) {
      const NodeId id = graph.addInput({stored, shape}, last ? channelsLast : axesBetween(0, rank), parameter);
      return cast({&graph, id}, widened(dtype));
    };
    Shape in{batch, channels * groups};
    Shape filters{features * groups, channels};
    in.insert(in.end(), pixels.begin(), pixels.end());
    filters.insert(filters.end(), window.begin(), window.end());
    const Value x = input(in, dtype, !planarInput, false);
    const Value weights = input(filters, dtype, weightsChannelsLast, true);
    const Value y = convolve(x, weights, {window, strides, dilations, padding}, groups);
    const Value factors = along(addInput(graph, y.dtype(), {y.shape()[1]}), 1, rank);
    // Folding a factor into 16-bit weights would widen them.
    const Value sum = (isHalf(dtype) ? y + factors : y * factors) + input(y.shape(), y.dtype(), true, false);
    graph.addOutput((longEpilogue ? sum + make(Op::Tanh, {sum * 0.01}) : sum).id,
                    planarOutput ? axesBetween(0, rank) : channelsLast);
    return graph;
  }
};

class Draws {
 public:
  explicit Draws(unsigned seed) : random_(seed) {}

  template <class T>
  T of(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  Layer layer(int dimensions) {
    Layer layer{of({1, 3, 6, 16, 18, 34}), of({2, 5, 16, 24, 70}), {}, {}, {}, {}, {}, of({1, 1, 1, 3})};
    const bool pointwise = of({true, false, false});
    for (int i = 0; i < dimensions; ++i) {
      layer.window.emplace_back(pointwise ? 1 : dimensions == 3 ? of({1, 2}) : of({1, 2, 3, 3, 5}));
      layer.strides.emplace_back(of({1, 1, 2, 3}));
      layer.dilations.emplace_back(of({1, 1, 1, 2}));
      layer.padding.emplace_back(of({0, 0, pointwise ? 0 : 1, 2}));
      const Size least = (layer.window[i] - 1) * layer.dilations[i] + 1;
      layer.pixels.push_back(least + (dimensions == 3 ? of({0, 3}) : of<Size>({0, 4, 7, Size::symbol(1) - 1})));
    }
    layer.dtype = of({DType::F32, DType::F32, DType::BF16, DType::BF16, DType::F64, DType::F16});
    layer.planarInput = of({false, false, true});
    layer.weightsChannelsLast = of({false, false, true});
    layer.planarOutput = of({false, false, false, true});
    layer.longEpilogue = of({false, true});
    return layer;
  }

 private:
  std::mt19937 random_;
};

}  // namespace sol::ir
