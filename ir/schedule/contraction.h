// A matmul, a convolution or the gradient of its weights, seen as a batch of matmuls:
//
//   C[m][n] = the sum over k of A[m][k] * B[k][n]
//
// A is the node's first operand, and B its second. M counts tokens or pixels, N the output's channels in one group, and
// K the input's channels times the window's taps (its positions). For the gradient, B is the output gradient, K counts
// its pixels, and M the elements of one filter.
#pragma once

#include "ir/plan/plan.h"

namespace sol::ir {

inline bool isContraction(const Node& node) {
  return isMatmul(node.op) || isConvolution(node.op) || node.op == Op::ConvGradient;
}

class ContractionShape {
 public:
  ContractionShape(const Kernel& kernel, NodeId anchor) : kernel_(kernel), node_(kernel[anchor]) {
    const std::span<const Size> shape = node_.type.shape;
    const std::span<const Size> second = shapeOf(1);
    if (isMatmul(node_.op)) {
      batches_ = product(shape.first(second.size() - 2));
      m_ = product(shape.first(shape.size() - 1).subspan(second.size() - 2));
      n_ = shape.back();
      channels_ = shapeOf(0).back();
    } else if (const ConvView conv{node_}; isGradient()) {
      batches_ = conv.parts() * conv.groups();
      m_ = product(shape.subspan(1));
      n_ = second[1] / conv.groups();
      channels_ = product(second.subspan(2)) * (conv.parts() == 1 ? second[0] : 1);
    } else {
      batches_ = conv.groups();
      m_ = shape[0] * product(shape.subspan(2));
      n_ = shape[1] / conv.groups();
      channels_ = second[1];
      taps_ = windowOf(kernel, node_).extents;
    }
  }

  const Kernel& kernel() const { return kernel_; }
  const Node& node() const { return node_; }
  bool isGradient() const { return node_.op == Op::ConvGradient; }

  Size batches() const { return batches_; }
  Size m() const { return m_; }
  Size n() const { return n_; }
  Size k() const { return channels_ * product(taps_); }
  // The two factors of K. Only a convolution has taps.
  Size channels() const { return channels_; }
  const Shape& taps() const { return taps_; }

 protected:
  const Shape& shapeOf(int operand) const { return kernel_[node_.operands[operand]].type.shape; }

  const Kernel& kernel_;
  const Node& node_;
  Size batches_;
  Size m_;
  Size n_;
  Size channels_;
  Shape taps_;
};

}  // namespace sol::ir
