#include "ir/wire/serialize.h"

#include "ir/core/limits.h"
#include "ir/core/size_table.h"
#include "ir/core/verifier.h"
#include "ir/passes/passes.h"
#include "sdk/refusals.h"
#include "sdk/wire.h"

namespace sol::ir {
namespace {

void writePorts(capnp::List<wire::Port>::Builder list, const std::vector<Port>& ports) {
  for (unsigned i = 0; i < ports.size(); ++i) {
    list[i].setNode(ports[i].node);
    list[i].setParameter(ports[i].parameter);
    list[i].setDifferentiable(ports[i].differentiable);
    list[i].setTexture(ports[i].texture);
    fillList(list[i].initOrder(ports[i].order.size()), ports[i].order);
  }
}

void write(wire::Graph::Builder out, const Graph& graph) {
  SizeTable sizes;
  auto nodes = out.initNodes(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    auto entry = nodes[id];
    entry.setOp(std::string(infoOf(node.op).name));
    fillList(entry.initOperands(node.operands.size()), node.operands);
    fillList(entry.initAttributes(node.attributes.size()), sizes.rows(node.attributes));
    entry.setDtype(static_cast<wire::DType>(node.type.dtype));
    fillList(entry.initShape(node.type.shape.size()), sizes.rows(node.type.shape));
    entry.setInteger(node.value.integer);
    entry.setReal(node.value.real);
    entry.setCheckpoint(node.checkpoint);
    auto regions = entry.initRegions(node.regions.size());
    for (unsigned i = 0; i < node.regions.size(); ++i) write(regions[i], *node.regions[i]);
  }
  writePorts(out.initInputs(graph.inputs().size()), graph.inputs());
  writePorts(out.initOutputs(graph.outputs().size()), graph.outputs());
  const Shape assumptions(graph.assumptions().begin(), graph.assumptions().end());
  fillList(out.initAssumptions(assumptions.size()), sizes.rows(assumptions));
  fillList(out.initChecks(graph.checks().size()), graph.checks());
  sizes.write(out.initSizes(sizes.size()));
}

template <class T>
const T& lookUp(const std::vector<T>& table, uint32_t row) {
  if (row >= table.size()) fail(SOL_INVALID, "graph: entry {} is used before it is defined", row);
  return table[row];
}

template <class T>
std::vector<T> lookUp(const std::vector<T>& table, capnp::List<uint32_t>::Reader rows) {
  return mapped(rows, [&](uint32_t row) { return lookUp(table, row); });
}

Graph read(wire::Graph::Reader in, bool trusted) {
  if (const std::vector<Refusal> refusals = readRefusals(in.getRefusals()); !refusals.empty()) {
    const Refusal& first = refusals.front();
    throw Error(first.status, fmt::format("{}: {}", first.subject, first.reason), refusals);
  }
  const std::vector<Size> sizes = readSizes(in.getSizes(), trusted);
  Graph graph;
  std::vector<NodeId> ids;
  const auto inputs = in.getInputs();  // Once: every call counts the whole list against the traversal limit.
  for (const auto entry : in.getNodes()) {
    const auto op = opNamed(viewOf(entry.getOp()));
    if (!op) fail(SOL_INVALID, "graph: unknown operator \"{}\"", viewOf(entry.getOp()));
    if (static_cast<size_t>(entry.getDtype()) >= kDTypes.size()) fail(SOL_INVALID, "graph: unknown dtype");
    const auto dtype = static_cast<DType>(entry.getDtype());
    Node node{*op, lookUp(ids, entry.getOperands()), lookUp(sizes, entry.getAttributes()),
              Type{dtype, lookUp(sizes, entry.getShape())}};
    if (*op == Op::Input) {
      if (graph.inputs().size() >= inputs.size()) fail(SOL_INVALID, "graph: an input has no port");
      const auto port = inputs[graph.inputs().size()];
      ids.push_back(
          graph.addInput(node.type, vectorOf<int>(port.getOrder()), port.getParameter(), port.getDifferentiable()));
      continue;
    }
    if (*op == Op::Constant) {
      node.value =
          isFloat(dtype) ? Scalar::ofReal(dtype, entry.getReal()) : Scalar::ofInteger(dtype, entry.getInteger());
    }
    for (const auto region : entry.getRegions())
      node.regions.push_back(std::make_shared<const Graph>(read(region, trusted)));
    node.checkpoint = entry.getCheckpoint();
    ids.push_back(graph.add(std::move(node)));
  }
  for (const Size& size : lookUp(sizes, in.getAssumptions())) graph.assume(size);
  for (const NodeId check : lookUp(ids, in.getChecks())) graph.addCheck(check);
  for (const auto port : in.getOutputs()) {
    graph.addOutput(lookUp(ids, port.getNode()), vectorOf<int>(port.getOrder()), port.getDifferentiable());
  }
  if (!trusted) return graph;
  std::vector<int> textures;
  for (const auto ports : {inputs, in.getOutputs()}) {
    for (const auto port : ports) textures.push_back(port.getTexture());
  }
  graph.setTextures(textures);
  return graph;
}

size_t countNodes(wire::Graph::Reader in, size_t depth) {
  if (depth > kMaxNesting) fail(SOL_INVALID, "the network's regions are nested past the limit of {}", kMaxNesting);
  size_t count = in.getNodes().size();
  for (const auto node : in.getNodes()) {
    for (const auto region : node.getRegions()) count += countNodes(region, depth + 1);
  }
  return count;
}

// Variable sizes count as 1. The client checks each call's own.
void requireSmallTensors(const Graph& graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    double elements = 1;
    for (const Size& size : graph[id].type.shape)
      elements *= size.isConstant() ? static_cast<double>(size.offset()) : 1;
    if (elements > kMaxElements) {
      fail(SOL_UNSUPPORTED, "a tensor of {:.0f} elements is past the limit of {}", elements, kMaxElements);
    }
    for (const auto& region : graph[id].regions) requireSmallTensors(*region);
  }
}

}  // namespace

std::string toBytes(const Graph& graph) {
  return encode<wire::Graph>([&](auto out) { write(out, graph); });
}

Graph fromBytes(std::string_view bytes) { return read(*Decoded<wire::Graph>(bytes), true); }

Graph checkedNetwork(std::string_view bytes, size_t maxNodes) {
  const Decoded<wire::Graph> message(bytes);
  if (const size_t nodes = countNodes(*message, 0); nodes > maxNodes) {
    fail(SOL_INVALID, "a network of {} nodes is past the limit of {} (limits.nodes)", nodes, maxNodes);
  }
  Graph graph = removeDeadCode(read(*message, false));
  requireSmallTensors(graph);
  verifyNetwork(graph);
  return graph;
}

}  // namespace sol::ir
