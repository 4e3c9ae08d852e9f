#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "ir/op.h"
#include "ir/scalar.h"
#include "ir/shape.h"

namespace sol::ir {

class Graph;

using NodeId = int;

struct Node {
  Op op;
  std::vector<NodeId> operands;
  Shape attributes;
  Type type;
  Scalar value;  // Of a constant.
  // Closed graphs: they see their inputs and the symbols, and nothing else.
  std::vector<std::shared_ptr<const Graph>> regions;
  // The nodes that share a number other than 0 are computed again for the backward pass, rather than saved.
  int checkpoint = 0;

  Family family() const { return infoOf(op).family; }
  friend std::strong_ordering operator<=>(const Node&, const Node&) = default;
};

// A tensor that crosses the graph's edge. It is dense in memory.
struct Port {
  NodeId node;
  Axes order;
  bool parameter = false;       // An input that belongs to the model, not to the call.
  bool differentiable = false;  // An input that wants its gradient, or an output that may be given one.
  int image = 0;  // Of a kernel's tensor that lies in an image: the greatest height that the device allows one.
};

// Nodes are immutable, interned and in an order that can be run. add() refuses an ill-typed one, so no graph holds any.
class Graph {
 public:
  // The id of an equal node if there is one.
  NodeId add(Node node);
  NodeId addInput(Type type, Axes order, bool parameter = false, bool differentiable = false);
  void addOutput(NodeId node, Axes order, bool differentiable = false);
  // For the inputs and then the outputs.
  void setImages(std::span<const int> heights);
  // Given to the nodes that are added from now on, unless they have one.
  void setCheckpoint(int checkpoint) { checkpoint_ = checkpoint; }
  // The graph is only valid for symbols at which `size` is not negative.
  void assume(const Size& size);
  // A run whose boolean scalar `condition` is false has no result.
  void addCheck(NodeId condition);

  const Node& operator[](NodeId id) const { return *nodes_.at(id); }
  int size() const { return static_cast<int>(nodes_.size()); }
  const std::vector<Port>& inputs() const { return inputs_; }
  const std::vector<Port>& outputs() const { return outputs_; }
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

// A copy with every node but the inputs, inside regions too, put through `rule`. The copy visits `nodes` in the order
// given, or else all.
Graph rewrite(const Graph& source, const Rule& rule);
Graph rewrite(const Graph& source, const Rule& rule, const std::vector<NodeId>& nodes);

// For rules that consult an analysis of `source`: they also get the node's id there. Regions stay as they are.
using InformedRule = std::function<NodeId(Graph& graph, Node node, NodeId original)>;
Graph rewriteInformed(const Graph& source, const InformedRule& rule);

// How many operands, outputs and checks each node is.
std::vector<int> useCounts(const Graph& graph);

// One more than the highest symbol in its own nodes.
int symbolCount(const Graph& graph);

// Copies a region's nodes into `graph`, and returns its output.
NodeId inlineRegion(Graph& graph, const Graph& region, std::span<const NodeId> arguments, const Rule& rule);

// The geometry of a convolution, its gradient or a pool, for the dimensions after batch and channel.
struct Window {
  Shape extents;
  Shape strides;
  Shape dilations;
  Shape padding;

  // The input coordinate that a tap of an output position reads. It may lie outside the input.
  Size source(size_t axis, const Size& position, const Size& tap) const {
    return position * strides[axis] + tap * dilations[axis] - padding[axis];
  }
};
Window windowOf(const Graph& graph, const Node& node);

}  // namespace sol::ir
