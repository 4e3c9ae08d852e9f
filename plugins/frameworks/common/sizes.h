#pragma once

#include "ir/core/value.h"
#include "sdk/error.h"

namespace sol::frontend {

using ir::Axes;
using ir::Op;
using ir::Shape;
using ir::Size;
using ir::Value;

inline void require(bool holds, std::string_view complaint) {
  if (!holds) fail(SOL_UNSUPPORTED, "{}", complaint);
}

// Rounds towards zero.
inline int64_t countOf(double real) {
  require(real >= 0 && real <= kMaxElements, "a size is negative, or past the limit");
  return static_cast<int64_t>(real);
}

// Negative axes count from the end. A scalar counts as a vector.
int wrapped(int64_t axis, int rank);

// Thrown when a symbol turns out to be fixed, or to follow from others. Translation then restarts from the beginning.
struct Respecialized {};

// Answers comparisons of symbolic sizes as they came out in the recorded call, and adds assumptions that keep the graph
// from being used where they would come out otherwise.
class Sizes {
 public:
  explicit Sizes(std::vector<int64_t> recorded);

  // Assumptions go to this graph from now on.
  void begin(ir::Graph& graph) { graph_ = &graph; }

  // Renumbers the symbols that are still variable from 0, and fixes those that `keep` refuses. `keep` gets each one's
  // new and old number. False if nothing changes.
  bool renumber(const std::function<bool(size_t now, int before)>& keep);

  const Size& symbol(size_t id) const;
  // A size in terms of the periods that requireEqual() has found. The graph assumes that it equals `size`.
  Size inPeriods(const Size& size);
  int64_t recorded(const Size& size) const { return size.evaluate(recorded_); }

  int64_t fix(const Size& size);
  void requireEqual(const Size& a, const Size& b);
  bool equal(const Size& a, const Size& b);
  bool less(const Size& a, const Size& b);

  // The size that two broadcast to.
  Size broadcast(const Size& a, const Size& b);
  Shape commonShape(const std::vector<Shape>& shapes);

  // Like ir::broadcast, ir::elementwise and ir::reshape, but these resolve variable sizes from the recorded call. A
  // size of -1 is inferred from the others.
  Value expand(Value x, const Shape& shape);
  Value elementwise(Op op, std::vector<Value> operands);
  Value view(Value x, Shape shape);

  // Fails if a node from `first` on is too large at the recorded sizes.
  void requireWithinLimit(ir::NodeId first) const;

  int64_t mostElements = kMaxElements;  // Of one tensor.
  // Sizes that are equal only for some remainders of a symbol, such as h and h / 2 * 2, give that symbol a period and
  // leave it variable. The caller must pass each input's sizes through inPeriods().
  bool findsPeriods = false;

 private:
  Size withPeriods(const Size& size, const std::map<int, int64_t>& periods) const;
  void findPeriods(const Size& gap);
  [[noreturn]] void replace(int symbol, const Size& value);

  std::vector<int64_t> recorded_;
  Shape symbols_;
  std::map<int, int64_t> periods_;  // By symbol. The graph holds for the recorded remainder alone.
  ir::Graph* graph_ = nullptr;
};

}  // namespace sol::frontend
