// A kernel is a small graph with at most one anchor, the node that needs loops of its own. A device writes those loops.
// The SDK supplies each element of what feeds the anchor (elementOf), and of what follows it (writeOutput).
#include <utility>

#include "ir/loop/elements.h"
#include "toy.h"

namespace toy {
namespace {

using namespace sol;
using namespace sol::ir;
using loop::Value;
using Body = std::function<void(const Shape&)>;

class Loops {
 public:
  explicit Loops(const Kernel& kernel) : kernel_(kernel), b_(static_cast<int>(kernel.inputs().size())) {}

  loop::Function finish() {
    const std::optional<NodeId> anchor = loop::anchorOf(kernel_);
    const Shape& shape = kernel_[anchor.value_or(kernel_.outputs().front().node)].type.shape;
    const Node* node = anchor ? &kernel_[*anchor] : nullptr;
    if (node != nullptr && node->op == Op::Argsort) {
      sort(*node);
    } else {
      forEach(shape, [&](const Shape& at) {
        writeOutput(b_, kernel_, at, {}, node != nullptr ? anchorAt(*node, at) : std::nullopt);
      });
    }
    if (node != nullptr && node->family() == Family::Scatter) {
      b_.ifLess(0, product(shape), [&] {
        forEach(shapeOf(*node, 1), [&](const Shape& at) { applyUpdate(b_, kernel_, *node, at, {}, std::nullopt); });
      });
    }
    return b_.finish();
  }

 private:
  const Shape& shapeOf(const Node& node, int operand) const { return kernel_[node.operands[operand]].type.shape; }
  Value element(const Node& node, int operand, const Shape& at) {
    return elementOf(b_, kernel_, node.operands[operand], at, {});
  }

  // Sizes are symbolic, so these loops serve every batch.
  void forEach(const Shape& extents, const Body& body, const Shape& outer = {}) {
    if (outer.size() == extents.size()) return body(outer);
    b_.loop(extents[outer.size()], [&](const Size& index) {
      Shape at = outer;
      at.push_back(index);
      forEach(extents, body, at);
    });
  }

  Value fold(Op op, DType dtype, const Shape& extents, const std::function<Value(const Shape&)>& term) {
    // One long sum in float32 would drift too far.
    const DType wide = op == Op::Add && dtype == DType::F32 ? DType::F64 : dtype;
    const Value total = b_.variable(b_.constant(wide, identityOf(op, wide)));
    forEach(extents,
            [&](const Shape& at) { b_.assign(total, loop::compute(op, {b_.read(total), cast(term(at), wide)})); });
    return cast(b_.read(total), dtype);
  }

  // The anchor's element at `at`. Returns nothing for convolutions and pools, which the SDK computes itself.
  std::optional<Value> anchorAt(const Node& node, const Shape& at) {
    if (node.op == Op::Matmul) return matmul(node, at);
    if (node.op == Op::ConvGradient) return weightGradient(node, at);
    if (node.family() == Family::Scatter) return element(node, 0, at);  // The updates follow.
    if (node.family() != Family::Reduction && node.family() != Family::Serial) return std::nullopt;
    const Axes axes = axesOf(node);
    const Shape extents = node.family() == Family::Reduction
                              ? pick(shapeOf(node, 0), axes)
                              : Shape{b_.name(at[axes[0]] + 1, shapeOf(node, 0)[axes[0]] + 1)};
    return fold(combinerOf(node.op), node.type.dtype, extents, [&](const Shape& along) {
      Shape source = at;
      for (size_t i = 0; i < axes.size(); ++i) source[axes[i]] = along[i];
      return element(node, 0, source);
    });
  }

  Value matmul(const Node& node, const Shape& at) {
    return fold(Op::Add, node.type.dtype, {shapeOf(node, 0).back()}, [&](const Shape& step) {
      Shape left = at;
      left.back() = step[0];
      Shape right = shapeOf(node, 1).size() == 2 ? Shape{0, at.back()} : at;
      right[right.size() - 2] = step[0];
      return element(node, 0, left) * element(node, 1, right);
    });
  }

  // `at` indexes the output: the filter (counted over all parts), the input channel and the kernel tap.
  Value weightGradient(const Node& node, const Shape& at) {
    const Size& groups = ir::ConvView{node}.groups();
    const Size& parts = ir::ConvView{node}.parts();
    Shape extents = shapeOf(node, 1);
    const Size filters = std::exchange(extents[1], 1);
    if (parts != 1) extents[0] = 1;
    return fold(Op::Add, node.type.dtype, extents, [&](Shape pixel) {
      if (parts != 1) pixel[0] = at[0] / filters;
      pixel[1] = at[0] % filters;
      Shape position = pixel;
      position[1] = pixel[1] / (filters / groups) * node.type.shape[1] + at[1];
      const auto [source, inside] = windowSource(b_, kernel_, node, position, {at.begin() + 2, at.end()}, {});
      return inside.fill(elementOf(b_, kernel_, node.operands[0], source, inside), b_.constant(node.type.dtype, {})) *
             element(node, 1, pixel);
    });
  }

  // A rank sort: each key's position is the number of keys that sort before it.
  void sort(const Node& node) {
    const auto axis = axisOf(node);
    forEach(shapeOf(node, 0), [&](const Shape& at) {
      const Value key = element(node, 0, at);
      const Value place = fold(Op::Add, DType::I64, {shapeOf(node, 0)[axis]}, [&](const Shape& other) {
        Shape there = at;
        there[axis] = other[0];
        const Value candidate = element(node, 0, there);
        return cast(less(candidate, key) | (equal(candidate, key) & b_.less(other[0], at[axis])), DType::I64);
      });
      b_.branch(less(place, b_.lower(node.type.shape[axis])), [&] {
        Shape target = at;
        target[axis] = b_.name(place, node.type.shape[axis]);
        writeOutput(b_, kernel_, target, {}, b_.lower(at[axis]));
      });
    });
  }

  const Kernel& kernel_;
  loop::Builder b_;
};

}  // namespace

loop::Function loopsOf(const Kernel& kernel) { return Loops(kernel).finish(); }

}  // namespace toy
