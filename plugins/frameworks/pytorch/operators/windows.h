// What convolutions and pools share.
#pragma once

#include "ir/library/layers.h"
#include "plugins/frameworks/pytorch/call.h"

namespace sol::pytorch {

// Runs `body` on a tensor with a batch dimension, which PyTorch's layers may lack.
inline Value batched(Value x, int spatial, const std::function<Value(Value)>& body) {
  return x.rank() == spatial + 2 ? body(x) : take(body(withAxis(x, 0)), 0, 0);
}

inline Size reachOf(const ir::Window& window, size_t i) { return (window.extents[i] - 1) * window.dilations[i]; }

inline Shape windowedShape(Call& c, Value x, const ir::Window& window, bool roundUp) {
  Shape shape = x.shape();
  for (size_t i = 0; i < window.extents.size(); ++i) {
    Size& size = shape.at(i + 2);
    const Size room = size + window.padding[i] * 2 - reachOf(window, i) - 1;
    // When rounding up, the last window must still start before the far padding.
    size = roundUp ? min(ceilDiv(room, window.strides[i]) + 1, ceilDiv(size + window.padding[i], window.strides[i]))
                   : room / window.strides[i] + 1;
    c.graph.assume(size - 1);
  }
  return shape;
}

}  // namespace sol::pytorch
