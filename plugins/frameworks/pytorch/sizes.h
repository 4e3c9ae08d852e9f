#pragma once

#include "ir/graph.h"

namespace sol::pytorch {

using ir::Shape;
using ir::Size;

// Thrown once a symbol has turned out to be fixed, or to follow from others. The trace is then read again from its
// start.
struct Respecialized {};

// Decides questions about variable sizes the way they came out in the recorded call, and keeps the graph from being
// used where they would come out otherwise.
class Sizes {
 public:
  explicit Sizes(std::vector<int64_t> recorded);

  // Assumptions go to this graph from now on.
  void begin(ir::Graph& graph) { graph_ = &graph; }

  // Numbers the symbols that are still variable from 0, and fixes those that `keep` refuses. It gets their new and
  // their old number. False if that changes nothing.
  bool renumber(const std::function<bool(size_t now, int before)>& keep);

  const Size& symbol(size_t id) const;
  int64_t recorded(const Size& size) const { return size.evaluate(recorded_); }

  int64_t fix(const Size& size);
  void requireEqual(const Size& a, const Size& b);
  bool equal(const Size& a, const Size& b);
  bool less(const Size& a, const Size& b);

  // The size that two broadcast to.
  Size broadcast(const Size& a, const Size& b);

 private:
  [[noreturn]] void replace(int symbol, const Size& value);

  std::vector<int64_t> recorded_;
  Shape symbols_;
  ir::Graph* graph_ = nullptr;
};

}  // namespace sol::pytorch
