// A plan is the result of the passes: a network's kernels, its buffers, and the steps that launch those kernels.
#pragma once

#include <sol/plan.h>

#include "ir/core/views.h"

namespace sol::ir {

// What one launch computes: a small graph whose ports carry their layouts. It knows no arena offset, and numbers its
// own symbols, so equal layers of different networks give equal kernels.
//
// It has at most one anchor, or else several reductions of the same rows. Its outputs have one shape, except that those
// of reductions may have the rows' shape or the results', and that a tuple's outputs are its results, in their order.
//
// On a device that asks for them, a kernel may also be a chain of stages over channels-last images. Each stage is a
// convolution, a pool or a matmul with its epilogue, and its result is the first operand of the next one's anchor. The
// last stage may instead be the sum of each row of the image, and the stage before it may then have an output too.
using Kernel = Graph;

// An anchor is a node that needs loops of its own, such as a matmul or a reduction. The rest of its kernel either
// computes its operands, or is its elementwise epilogue.
inline bool isAnchor(const Node& node) {
  const Family family = node.family();
  return family != Family::Leaf && family != Family::Elementwise && family != Family::View &&
         family != Family::Assembly && family != Family::Result;
}

// Why a node is materialized, which is where a fusion group ends.
enum class Cut : uint8_t {
  None,  // It is computed inside the kernels that need it.
  Port,
  Check,
  Frozen,
  Control,
  Library,
  Whole,
  Base,
  Shared,
  Reread,
  Full,
  Moved,
  SecondAnchor,
  Overwritten,
  NextStep,
  Copy,
};

inline std::string_view textOf(Cut cut) {
  switch (cut) {
    case Cut::None: break;
    case Cut::Port: return "its result is returned, saved for the backward pass, or handed to the next step";
    case Cut::Check: return "its result is a condition that the plan checks";
    case Cut::Frozen: return "its result is frozen, and is computed only once";
    case Cut::Control: return "a loop or a branch takes its result";
    case Cut::Library: return "a library call takes its result";
    case Cut::Whole: return "its operator writes its results itself, with no epilogue";
    case Cut::Base: return "its result is updated in place";
    case Cut::Shared: return "several kernels read its result";
    case Cut::Reread: return "the next kernel reads each element of its result several times";
    case Cut::Full: return "the next kernel has as many operators as the device takes";
    case Cut::Moved: return "the next kernel reads its result at other coordinates";
    case Cut::SecondAnchor: return "the next kernel has a matmul, a window or a reduction of its own";
    case Cut::Overwritten: return "what it reads is about to be updated in place";
    case Cut::NextStep: return "the next step of an unrolled loop reuses this kernel";
    case Cut::Copy: return "it copies a tensor to where another step needs it";
  }
  return "";
}

// A view, or a 16-bit float widened: to read it is to read its operand.
inline bool isAlias(const Graph& graph, const Node& node) {
  const bool widens =
      node.op == Op::Cast && node.type.dtype == DType::F32 && isHalf(graph[node.operands[0]].type.dtype);
  return widens || node.family() == Family::View;
}

// A reshape that only adds or drops dimensions of size 1.
inline bool squeezes(const Graph& graph, const Node& node) {
  if (node.op != Op::Reshape) return false;
  const auto proper = [](Shape shape) { return std::erase(shape, Size(1)), shape; };
  return proper(node.type.shape) == proper(graph[node.operands.front()].type.shape);
}

// Whether a node is computed from codes wherever it is read, so that only those lie in memory.
inline bool isPrologue(const Node& node) { return node.op == Op::Dequantize || node.op == Op::Unpack; }

// Whether a float32 node stands for codes, perhaps through views.
inline bool isDequantized(const Graph& graph, NodeId id) {
  while (graph[id].family() == Family::View) id = graph[id].operands.front();
  const Node& node = graph[id];
  if (node.op != Op::Cast || !isFloat(node.type.dtype)) return node.op == Op::Dequantize;
  const DType from = graph[node.operands.front()].type.dtype;
  return from == DType::I8 || from == DType::U8 || (isFloat(from) && isDequantized(graph, node.operands.front()));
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
  int alias = -1;
  bool isView = false;  // Whether steps give it an address, so that it needs no room in the arena.
};

struct Texture {
  DType dtype;
  Size width;
  Size height;
};

struct Step {
  SolStepKind kind;
  std::vector<int> buffers;
  int body = 0;
  int kernel = -1;
  Shape sizes;
  int outputs = 1;
  Size elements;
  Size operations;
  std::vector<int> sampled;
  Cut cut = Cut::Copy;

  bool isLaunch() const { return kernel >= 0; }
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
