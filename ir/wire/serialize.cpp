#include "ir/wire/serialize.h"

#include "ir/core/limits.h"
#include "ir/core/size_table.h"
#include "ir/core/verifier.h"
#include "ir/passes/passes.h"
#include "sdk/refusals.h"
#include "sdk/wire.h"

namespace sol::ir {
namespace {

void writePorts(capnp::List<wire::Port>::Builder list, const std::vector<Port>& ports, SizeTable& sizes) {
  for (unsigned i = 0; i < ports.size(); ++i) {
    list[i].setNode(ports[i].node);
    list[i].setParameter(ports[i].parameter);
    list[i].setDifferentiable(ports[i].differentiable);
    list[i].setTexture(ports[i].texture);
    fillList(list[i].initOrder(ports[i].order.size()), ports[i].order);
    list[i].setAlias(ports[i].alias);
    list[i].setAppends(ports[i].appends);
    const std::optional<Subarray>& part = ports[i].subarray;
    if (!part) continue;
    Shape all = part->strides;
    all.insert(all.begin(), {part->offset, part->elements});
    fillList(list[i].initSubarray(all.size()), sizes.rows(all));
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
  writePorts(out.initInputs(graph.inputs().size()), graph.inputs(), sizes);
  writePorts(out.initOutputs(graph.outputs().size()), graph.outputs(), sizes);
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

// Only a kernel has textures and subarrays, and a kernel is trusted.
Port readPort(wire::Port::Reader in, const std::vector<Size>& sizes, bool trusted) {
  Port port{0, vectorOf<int>(in.getOrder()), in.getParameter(), in.getDifferentiable()};
  port.alias = in.getAlias();
  port.appends = in.getAppends();
  if (!trusted) return port;
  port.texture = in.getTexture();
  if (const Shape all = lookUp(sizes, in.getSubarray()); !all.empty())
    port.subarray = Subarray{.offset = all[0], .strides = {all.begin() + 2, all.end()}, .elements = all[1]};
  return port;
}

// Stored graphs, and those of older plugins, have two operators with one result each: "branch", which is an If, and
// "recur", which is a Scan of one state over one sequence that yields the stacked states.
NodeId upgraded(Graph& graph, Node node) {
  if (node.op == Op::Scan && node.regions.size() == 1 && node.operands.size() > 1) {
    Graph body = *node.regions.front();
    if (!body.outputs().empty()) body.addOutput(body.outputs().front());
    node.regions = {std::make_shared<const Graph>(std::move(body))};
    node.attributes = {graph[node.operands[1]].type.shape[0], 1, 1, 0};
  }
  const std::vector<Value> results = addTuple(graph, std::move(node));
  if (results.empty()) fail(SOL_INVALID, "graph: a region has no output");
  return results.back().id;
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
    const std::string_view name = viewOf(entry.getOp());
    const bool isOld = name == "branch" || name == "recur";
    const auto op = !isOld ? opNamed(name) : name == "branch" ? Op::If : Op::Scan;
    if (!op) fail(SOL_INVALID, "graph: unknown operator \"{}\"", name);
    if (static_cast<size_t>(entry.getDtype()) >= kDTypes.size()) fail(SOL_INVALID, "graph: unknown dtype");
    const auto dtype = static_cast<DType>(entry.getDtype());
    Node node{*op, lookUp(ids, entry.getOperands()), lookUp(sizes, entry.getAttributes()),
              Type{dtype, lookUp(sizes, entry.getShape())}};
    if (*op == Op::Input) {
      if (graph.inputs().size() >= inputs.size()) fail(SOL_INVALID, "graph: an input has no port");
      ids.push_back(graph.addInput(node.type, readPort(inputs[graph.inputs().size()], sizes, trusted)));
      continue;
    }
    if (*op == Op::Constant) {
      node.value =
          isFloat(dtype) ? Scalar::ofReal(dtype, entry.getReal()) : Scalar::ofInteger(dtype, entry.getInteger());
    }
    for (const auto region : entry.getRegions())
      node.regions.push_back(std::make_shared<const Graph>(read(region, trusted)));
    node.checkpoint = entry.getCheckpoint();
    ids.push_back(isOld ? upgraded(graph, std::move(node)) : graph.add(std::move(node)));
  }
  for (const Size& size : lookUp(sizes, in.getAssumptions())) graph.assume(size);
  for (const NodeId check : lookUp(ids, in.getChecks())) graph.addCheck(check);
  for (const auto entry : in.getOutputs()) {
    Port port = readPort(entry, sizes, trusted);
    port.node = lookUp(ids, entry.getNode());
    graph.addOutput(std::move(port));
  }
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
