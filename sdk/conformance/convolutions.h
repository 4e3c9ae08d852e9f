// Convolutions with every kind of window, layout and dtype.
#pragma once

#include <random>

#include "ir/library/arrays.h"
#include "sdk/conformance/edges.h"

namespace sol::ir {

inline Axes channelsLast(int rank) {
  Axes order = axesBetween(0, rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

struct Layer {
  int64_t channels;  // These two are of one group.
  int64_t features;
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

  // Its inputs are the picture, the weights, a factor for each feature and a residual.
  Graph graph() const {
    Graph graph;
    const auto rank = static_cast<int>(pixels.size()) + 2;
    const auto input = [&](const Shape& shape, DType stored, bool last, bool parameter) {
      const NodeId id = graph.addInput({stored, shape}, last ? channelsLast(rank) : axesBetween(0, rank), parameter);
      return cast({&graph, id}, widened(dtype));
    };
    Shape in{batch, channels * groups};
    Shape filters{features * groups, channels};
    Shape out{batch, features * groups};
    for (size_t i = 0; i < pixels.size(); ++i) {
      in.push_back(pixels[i]);
      filters.push_back(window[i]);
      out.push_back((pixels[i] + padding[i] * 2 - (window[i] - 1) * dilations[i] - 1) / strides[i] + 1);
    }
    Shape attributes;
    for (const Shape* part : {&strides, &dilations, &padding})
      attributes.insert(attributes.end(), part->begin(), part->end());
    attributes.push_back(groups);
    const Value x = input(in, dtype, !planarInput, false);
    const Value y = make(Op::Conv, {x, input(filters, dtype, weightsChannelsLast, true)}, attributes, out);
    const Value factors = along(addInput(graph, y.dtype(), {out[1]}), 1, rank);
    // Folding a factor into 16-bit weights would widen them.
    const Value sum = (isHalf(dtype) ? y + factors : y * factors) + input(out, y.dtype(), true, false);
    graph.addOutput((longEpilogue ? sum + make(Op::Tanh, {sum * 0.01}) : sum).id,
                    planarOutput ? axesBetween(0, rank) : channelsLast(rank));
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
