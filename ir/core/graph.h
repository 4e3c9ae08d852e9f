#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "ir/core/op.h"
#include "ir/core/scalar.h"
#include "ir/core/shape.h"

namespace sol::ir {

class Graph;

using NodeId = int;

struct Node {
  Op op;
  std::vector<NodeId> operands;
  Shape attributes;
  Type type;     // A tuple's is that of an empty tensor.
  Scalar value;  // Of a constant.
  // The bodies of a branch or a loop. They capture nothing: a region sees only its own inputs and the symbols.
  std::vector<std::shared_ptr<const Graph>> regions;
  // The node's activation checkpoint, or 0. Nodes inside one are recomputed for the backward pass instead of saved.
  int checkpoint = 0;

  Family family() const { return infoOf(op).family; }
  bool isTuple() const { return infoOf(op).inferTuple != nullptr; }
  friend std::strong_ordering operator<=>(const Node&, const Node&) = default;
};

// Where a tensor lies within a larger array. All three count elements.
struct Subarray {
  Size offset;
  Shape strides;
  Size elements;  // Of the whole array.
};

// An input or an output of a graph. It is dense in memory, and `order` is its layout.
struct Port {
  NodeId node;
  Axes order;
  bool parameter = false;       // An input that belongs to the model, not to the call.
  bool differentiable = false;  // An input that wants its gradient, or an output that may be given one.
  int texture = 0;              // For a kernel's tensor in a texture, the device's maximum texture height. Otherwise 0.
  // For an input, -1 or the position of an output. A network's caller may give that output the input's memory. A
  // kernel's always does, and the kernel then reads the input through the output's address.
  int alias = -1;
  // For a kernel's output that is only a part of its buffer. The kernel leaves the rest as it is.
  std::optional<Subarray> subarray;
  // For an input with an alias: the network writes only elements that mean nothing to its caller yet. It may then do so
  // before its checks have passed.
  bool appends = false;
};

// Nodes are immutable, interned and in an order that can be run. add() refuses an ill-typed one, so no graph holds any.
class Graph {
 public:
  // Adds the node and returns its id. If the graph has an equal node already, returns that one's id.
  NodeId add(Node node);
  NodeId addInput(Type type, Axes order, bool parameter = false, bool differentiable = false);
  void addOutput(NodeId node, Axes order, bool differentiable = false);
  // These two take all of the port's fields, but for an input's `node`.
  NodeId addInput(Type type, Port port);
  void addOutput(Port port);
  void setAlias(size_t input, int output, bool appends = false) {
    inputs_.at(input).alias = output;
    inputs_.at(input).appends = appends;
  }
  // Sets Port::texture of each input, and then of each output.
  void setTextures(std::span<const int> heights);
  // Nodes that are added after this call get this checkpoint, unless they have their own.
  void setCheckpoint(int checkpoint) { checkpoint_ = checkpoint; }
  // The graph is only valid for symbols at which `size` is not negative. It also takes on its regions' assumptions.
  void assume(const Size& size);
  // A run in which the one element of `condition` is false has no result.
  void addCheck(NodeId condition);

  const Node& operator[](NodeId id) const { return *nodes_.at(id); }
  int size() const { return static_cast<int>(nodes_.size()); }
  const std::vector<Port>& inputs() const { return inputs_; }
  const std::vector<Port>& outputs() const { return outputs_; }
  const Port& portOf(const Node& input) const { return inputs_.at(input.attributes.front().constant()); }
  const std::set<Size>& assumptions() const { return assumptions_; }
  const std::vector<NodeId>& checks() const { return checks_; }

 private:
  struct ByValue {
    bool operator()(const std::shared_ptr<const Node>& a, const std::shared_ptr<const Node>& b) const {
      return *a < *b;
    }
  };

  NodeId intern(Node node);

  std::vector<std::shared_ptr<const Node>> nodes_;
  std::map<std::shared_ptr<const Node>, NodeId, ByValue> ids_;
  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
  std::set<Size> assumptions_;
  std::vector<NodeId> checks_;
  int checkpoint_ = 0;
};

// Adds to `graph` what should stand for `node`, whose operands are already in it.
using Rule = std::function<NodeId(Graph& graph, Node node)>;
inline NodeId keepNode(Graph& graph, Node node) { return graph.add(std::move(node)); }

// Copies `source`, passing each node except the inputs through `rule`, inside regions too. If `nodes` is given, only
// those are copied, in that order.
Graph rewrite(const Graph& source, const Rule& rule);
Graph rewrite(const Graph& source, const Rule& rule, const std::vector<NodeId>& nodes);

// For rules that consult an analysis of `source`: they also get the node's id there. Regions stay as they are.
using InformedRule = std::function<NodeId(Graph& graph, Node node, NodeId original)>;
Graph rewriteInformed(const Graph& source, const InformedRule& rule);

// For rules that replace tuples. The rule returns a node for each result, or nothing to keep the tuple. A result that
// no Result node reads may be -1. Regions stay as they are.
using TupleRule = std::function<std::optional<std::vector<NodeId>>(Graph& graph, const Node& node, NodeId original)>;
Graph rewriteTuples(const Graph& source, const TupleRule& rule);

// Applies a pass to each of the graph's own regions.
Graph withEachRegion(const Graph& source, const std::function<Graph(const Graph&)>& pass);

// For each node, how often it is used as an operand, an output or a check.
std::vector<int> useCounts(const Graph& graph);

// One more than the highest symbol id that its nodes and ports mention, not counting those inside regions.
int symbolCount(const Graph& graph);

// Copies a region's nodes and checks into `graph`, and returns its outputs.
std::vector<NodeId> inlineRegion(Graph& graph, const Graph& region, std::span<const NodeId> arguments);

// Whether a run of the node's regions may fail a check.
bool hasChecks(const Node& node);

}  // namespace sol::ir
