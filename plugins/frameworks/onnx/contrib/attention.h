// What ONNX Runtime's attention operators share.
#pragma once

#include "plugins/frameworks/onnx/contrib/contrib.h"
#include "plugins/frameworks/onnx/operators/attention.h"

namespace sol::onnx {

// Each is [batch, head, token, width].
struct Heads {
  Value query;
  Value key;
  Value value;

  // Keys and values may have fewer heads than the queries.
  void requireMatching(Call& c) const {
    for (const Value x : {key, value}) c.sizes.requireEqual(x.shape()[0], query.shape()[0]);
    for (const int axis : {1, 2}) c.sizes.requireEqual(value.shape()[axis], key.shape()[axis]);
    c.sizes.requireEqual(key.shape()[3], query.shape()[3]);
  }
};

// The factor of the scores. The attribute's default, 0, stands for 1 / sqrt(width).
inline Value scaleOf(Call& c, Value query) {
  const double scale = c.real("scale", 0);
  return scale == 0 ? 1 / sqrt(c.count(query.shape().back(), query.dtype())) : number(query, scale);
}

}  // namespace sol::onnx
