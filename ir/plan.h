#pragma once

#include <variant>

#include "ir/graph.h"

namespace sol::ir {

// What one launch computes: a small graph with one output and at most one anchor, whose ports carry their layouts.
// It knows no arena offset, and numbers its own symbols, so equal layers of different networks give equal kernels.
using Kernel = Graph;

// A node that needs loops of its own. The rest of a kernel feeds it, or works on its result element by element.
inline bool isAnchor(const Node& node) {
  const Family family = node.family();
  return family != Family::Leaf && family != Family::Elementwise && family != Family::View &&
         family != Family::Assembly;
}

// A view, or a 16-bit float widened: to read it is to read its operand.
inline bool isAlias(const Graph& graph, const Node& node) {
  const bool widens =
      node.op == Op::Cast && node.type.dtype == DType::F32 && isHalf(graph[node.operands[0]].type.dtype);
  return widens || node.family() == Family::View;
}

// Whether a float32 node shows a bfloat16 tensor, widened.
inline bool holdsBFloat(const Graph& graph, NodeId id) {
  while (graph[id].family() == Family::View) id = graph[id].operands.front();
  return graph[id].op == Op::Cast && graph[id].type.dtype == DType::F32 &&
         graph[graph[id].operands.front()].type.dtype == DType::BF16;
}

struct Buffer {
  Type type;
  Axes order;
  Size offset;  // Of a temporary, in the arena.
  bool parameter = false;
  int image = -1;  // As in plan.capnp.
};

struct Image {
  DType dtype;
  Size width;
  Size height;
};

struct Launch {
  int kernel;
  std::vector<int> buffers;  // The kernel's inputs, then its output.
  Shape sizes;               // The kernel's symbols, in the network's.
  Size operations;           // These two are as in plan.capnp.
  std::vector<int> sampled;
};

struct Check {
  int buffer;
};

// As in plan.capnp. All but `steps` are buffers.
struct Repeat {
  int steps;
  int initial;
  int sequence;
  int result;
  int state;
  int item;
  int next;
};

using Step = std::variant<Launch, Check, Repeat>;

// These three are as in plan.capnp. In a Derivative, a seed names inputs of the graph rather than buffers.
struct Seed {
  int output;
  int stage;
  int cotangent;
  int presence = -1;
};

struct Gradient {
  int of;
  int stage;
  std::vector<int> sources;
  int buffer = -1;
};

struct Stage {
  std::vector<int> inputs;
  std::vector<int> outputs;
  std::vector<Seed> seeds;
  std::vector<Gradient> gradients;
  int firstStep = 0;
  Size arenaBytes;
};

struct Plan {
  std::vector<Buffer> buffers;  // Inputs, outputs, those that pass between backward stages, and temporaries.
  int inputs = 0;
  int outputs = 0;  // The network's, and then what is saved for the backward pass.
  int firstTemporary = 0;
  Shape assumptions;
  std::vector<Kernel> kernels;  // No two are equal.
  std::vector<Step> steps;
  int preparation = 0;  // As in plan.capnp.
  Size arenaBytes;
  std::vector<Stage> backward;
  std::vector<Image> images;
};

}  // namespace sol::ir
