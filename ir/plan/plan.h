// A plan is the result of the passes: a network's kernels, its buffers, and the steps that launch those kernels.
#pragma once

#include <sol/plan.h>

#include "ir/core/views.h"

namespace sol::ir {

// What one launch computes: a small graph with one output and at most one anchor, whose ports carry their layouts.
// It knows no arena offset, and numbers its own symbols, so equal layers of different networks give equal kernels.
using Kernel = Graph;

// An anchor is a node that needs loops of its own, such as a matmul or a reduction. The rest of its kernel either
// computes its operands, or is its elementwise epilogue.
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

// Whether a float32 node is a widened bfloat16 tensor, or a view of one.
inline bool holdsBFloat(const Graph& graph, NodeId id) {
  while (graph[id].family() == Family::View) id = graph[id].operands.front();
  return graph[id].op == Op::Cast && graph[id].type.dtype == DType::F32 &&
         graph[graph[id].operands.front()].type.dtype == DType::BF16;
}

// From here on, the structs are those of sol/plan.h, with symbolic sizes.
struct Buffer {
  Type type;
  Axes order;
  Size offset;
  bool parameter = false;
  int texture = -1;
};

struct Texture {
  DType dtype;
  Size width;
  Size height;
};

struct Step {
  SolStepKind kind;
  std::vector<int> buffers;
  bool fillsLast = true;  // Whether its last buffer is its result, which then needs memory.
  int body = 0;
  int kernel = -1;
  Shape sizes;
  Size operations;
  std::vector<int> sampled;

  bool isLaunch() const { return kind == SOL_STEP_LAUNCH; }
};

// In a Derivative, `buffer` and `presence` are positions among the graph's inputs.
struct OutputGradient {
  int output;
  int stage;
  int buffer;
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
  std::vector<OutputGradient> outputGradients;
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
  int prepacking = 0;  // How many of the first steps run only once.
  Size arenaBytes;
  std::vector<Stage> backward;
  std::vector<Texture> textures;
};

}  // namespace sol::ir
