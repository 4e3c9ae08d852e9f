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

struct Buffer {
  Type type;
  Axes order;
  Size offset;  // Of a temporary, in the arena.
};

struct Launch {
  int kernel;
  std::vector<int> buffers;  // The kernel's inputs, then its output.
  Shape sizes;               // The kernel's symbols, in the network's.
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

struct Plan {
  std::vector<Buffer> buffers;  // Inputs, then outputs, then temporaries.
  int inputs = 0;
  int outputs = 0;
  Shape assumptions;
  std::vector<Kernel> kernels;  // No two are equal.
  std::vector<Step> steps;
  Size arenaBytes;
};

}  // namespace sol::ir
