#include "ir/library/calls.h"

namespace sol::ir {
namespace {

bool isWidened(Value x, DType from) {
  while (x.node().family() == Family::View) x.id = x.node().operands.front();
  return x.node().op == Op::Cast && x.dtype() == widened(from) && (*x.graph)[x.node().operands[0]].type.dtype == from;
}

}  // namespace

Value storedAs(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  Node node = x.node();
  if (node.op == Op::Cast && isWidened(x, dtype)) return {x.graph, node.operands.front()};
  // Casting before a slice would convert elements that nobody reads.
  if (node.family() != Family::View || (node.op == Op::Slice && !isWidened(x, dtype))) return cast(x, dtype);
  node.operands.front() = storedAs({x.graph, node.operands.front()}, dtype).id;
  node.type.dtype = dtype;
  node.checkpoint = 0;
  return {x.graph, x.graph->add(std::move(node))};
}

Value libraryMatmul(Value a, Value b, std::optional<Value> bias) {
  Shape shape = a.shape();
  shape.back() = b.shape().back();
  // Merges all dimensions before the last `kept`.
  const auto merged = [](Value x, int kept) {
    Shape own(x.shape().end() - kept, x.shape().end());
    own.insert(own.begin(), product(std::span(x.shape()).first(x.rank() - kept)));
    return reshape(x, own);
  };
  std::vector operands = b.rank() == 2 ? std::vector{merged(a, 1), b} : std::vector{merged(a, 2), merged(b, 2)};
  if (bias) operands.push_back(*bias);
  return reshape(resultsOf(make(Op::LibraryMatmul, operands, {0})).front(), shape);
}

Value libraryConvolution(Value x, Value weights, Window window, int64_t groups, std::optional<Shape> outputPadding) {
  // Libraries take no channels-last tensors with one spatial dimension.
  if (x.rank() == 3) {
    for (Shape* part : {&window.extents, &window.strides, &window.dilations}) part->insert(part->begin(), 1);
    window.padding.insert(window.padding.begin(), 0);
    if (outputPadding) outputPadding->insert(outputPadding->begin(), 0);
    const Value flat = libraryConvolution(withAxis(x, 2), withAxis(weights, 2), window, groups, outputPadding);
    return reshape(flat, pick(flat.shape(), {0, 1, 3}));
  }
  Shape last = outputPadding.value_or(Shape(window.extents.size()));
  last.insert(last.end(), {outputPadding ? 1 : 0, groups});
  return resultsOf(make(Op::LibraryConv, {x, weights}, attributesOf(window, last))).front();
}

}  // namespace sol::ir
