#include "conformance/networks.h"

#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

Shape windowedShape(Value x, const Window& window) {
  Shape shape = x.shape();
  for (size_t i = 0; i < window.extents.size(); ++i) {
    const Size reach = (window.extents[i] - 1) * window.dilations[i];
    shape[i + 2] = (shape[i + 2] + window.padding[i] * 2 - reach - 1) / window.strides[i] + 1;
  }
  return shape;
}

}  // namespace

Graph networkOf(DType dtype, const std::vector<Shape>& shapes, const Formula& formula) {
  Graph graph;
  const Values inputs = mapped(shapes, [&](const Shape& shape) {
    return Value{&graph, graph.addInput({dtype, shape}, axesBetween(0, static_cast<int>(shape.size())), false, true)};
  });
  for (const Value output : formula(inputs)) graph.addOutput(output.id, axesBetween(0, output.rank()), true);
  return graph;
}

Graph madeDifferentiable(const Graph& graph) {
  Graph copy;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.op != Op::Input) {
      copy.add(node);
      continue;
    }
    const Port& port = graph.portOf(node);
    copy.addInput(node.type, port.order, port.parameter, isFloat(node.type.dtype));
  }
  for (const Port& port : graph.outputs()) copy.addOutput(port.node, port.order, isFloat(graph[port.node].type.dtype));
  return copy;
}

Graph withGradients(const Graph& network) {
  const Graph saving = saveAttentionStatistics(flattenBranches(network), {{Op::AttentionForward}});
  return rewrite(differentiate(saving).graph, keepNode);
}

Value convolve(Value x, Value weights, Window window, int64_t groups) {
  window.extents.assign(weights.shape().begin() + 2, weights.shape().end());
  return make(Op::Conv, {x, weights}, attributesOf(window, {groups}), windowedShape(x, window));
}

Value pool(Op op, Value x, const Window& window) {
  return make(op, {x}, attributesOf(window, window.extents), windowedShape(x, window));
}

Value scattered(Graph& graph, const Shape& shape, const Size& size) {
  const Value position = reshape(ramp(graph, product(shape)), shape);
  return binary(Op::Rem, position * position + position * 5 + 2, extent(graph, size));
}

}  // namespace sol::ir
