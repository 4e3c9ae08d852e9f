// Activations, most of which add a bias first.
#include "plugins/frameworks/onnx/contrib/contrib.h"

namespace sol::onnx {
namespace {

Value quickGelu(Call& c) { return applied("Swish", c, {c[0]}, {{"alpha", std::vector{c.real("alpha", 1.702)}}}); }

// GeGLU: the second half of the features gates the first.
Value splitGelu(Call& c) {
  const Value x = c.binary(Op::Add, c[0], c[1]);
  const Size half = x.shape().at(x.rank() - 1) / 2;
  const std::vector<Value> halves = pieces(c, x, x.rank() - 1, {half, half});
  return halves[0] * make(Op::Gelu, {halves[1]});
}

// All dimensions from the axis on are one row. The bias has fewer rows than the data: each either serves consecutive
// rows, or they repeat in turn.
Value biasSoftmax(Call& c) {
  const Value x = c[0];
  const int axis = c.axis("axis", x.rank(), 1);
  const Size length = product(between(x.shape(), axis, x.rank()));
  const bool isInner = c.flag("is_inner_broadcast");
  const Value rows = c.sizes.view(c[1], {-1, length});
  const Size count = rows.shape()[0];
  const Value data = c.sizes.view(x, isInner ? Shape{count, -1, length} : Shape{-1, count, length});
  return c.sizes.view(softmax(c.binary(Op::Add, data, withAxis(rows, isInner ? 1 : 0)), 2), x.shape());
}

}  // namespace

void addContribActivations(Operators& table) {
  defineContrib(table, "Gelu", [](Call& c) { return make(Op::Gelu, {c[0]}); });
  defineContrib(table, "BiasGelu", [](Call& c) { return make(Op::Gelu, {c.binary(Op::Add, c[0], c[1])}); });
  defineContrib(table, "FastGelu", [](Call& c) { return make(Op::GeluTanh, {plusOptional(c, c[0], 1)}); });
  defineContrib(table, "QuickGelu", quickGelu);
  defineContrib(table, "BiasAdd", [](Call& c) { return folded(c, Op::Add); });
  defineContrib(table, "BiasSplitGelu", splitGelu);
  defineContrib(table, "BiasSoftmax", biasSoftmax);
}

}  // namespace sol::onnx
