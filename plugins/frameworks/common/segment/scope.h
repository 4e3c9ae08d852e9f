// The values of one block of a segment, while its nodes are translated.
#pragma once

#include "ir/library/control.h"
#include "plugins/frameworks/common/json.h"
#include "plugins/frameworks/common/table.h"

namespace sol::frontend {

// A list of tensors exists only during translation. It has one of these four forms.
struct Items {
  std::vector<Value> items;
};
struct Rows {
  Value stack;  // The items lie along its first dimension.
};
struct Unset {
  Size length;
};
// A state of the loop whose body is being translated. The body may write one item to it.
struct Carried {
  struct Write {
    Value item;
    std::optional<Value> position;  // Without it, the item is appended.
    bool grows = false;
  };

  size_t state;
  std::optional<Write> write;
};
using Item = std::variant<Value, Items, Rows, Unset, Carried>;

Value tensorIn(const Item& item);

class Scope {
 public:
  // A row that a loop's body reads from a list outside, at the position that one of its states holds.
  struct RowRead {
    Value row;  // An input of the body.
    Value stack;
    Value position;
  };

  // For the segment itself. With `tracked`, it has gradients.
  Scope(Sizes& sizes, bool tracked);
  // For a block. Until it is destroyed or left, comparisons of sizes add their assumptions to its graph.
  explicit Scope(Scope* parent);
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() { leave(); }

  // The tensors in a list may belong to an outer scope.
  Item item(const Json& id);
  std::vector<Item> items(const Json& ids);
  void define(const Json& id, const Item& item) { items_.insert_or_assign(id.get<int64_t>(), item); }
  // The value in this scope's graph that stands for one of this or an outer scope.
  Value local(Value x);
  Value addInput(const ir::Type& type) { return {&graph, graph.addInput(type, ir::axesBetween(0, type.rank()))}; }
  // The value of a tensor that has one integer, if it is known before the network runs.
  std::optional<Size> knownNumber(Value x);

  // Fails if the plugin lacks the node's operator.
  static void requireKnown(const Json& node);
  void translate(const Json& node);
  // Adds a block's nodes, and returns what it yields.
  std::vector<Item> translateBlock(const Json& block);

  // Assumptions go to the parent again from now on.
  void leave();
  // Copies the graph into a region, and returns `outputs` there. `own` has the region's value for each input that
  // addInput() has made.
  ir::Values copyInto(ir::Region& region, const std::map<ir::NodeId, Value>& own, const ir::Values& outputs);

  Sizes& sizes;
  ir::Graph graph;
  Folding folding{graph, sizes};
  const bool tracked;
  std::vector<RowRead> rowReads;
  std::set<ir::NodeId> states;  // Of a loop's body: the inputs that change from step to step.

 private:
  Attribute attributeOf(const Json& given);
  std::vector<Item> translateOperator(const Json& node);
  Value capture(Value outside);

  Scope* parent_ = nullptr;
  size_t depth_ = 0;
  bool hasLeft_ = false;
  std::map<int64_t, Item> items_;
  std::map<ir::NodeId, Value> inside_;    // By the parent's node.
  std::map<ir::NodeId, Value> captured_;  // The parent's value for each input that is not the block's own.
};

// JSON has no number for an infinity or a NaN.
double realOf(const Json& given);

// The program's own steps, which docs/formats.md lists.
Item translateListStep(Scope& scope, const Json& node);
std::vector<Item> translateIf(Scope& scope, const Json& node);
std::vector<Item> translateWhile(Scope& scope, const Json& node);

// The items along a new first dimension. The list must have at least one that is set.
Value stackOf(Scope& scope, const Item& list);
Size lengthOf(const Item& list);

}  // namespace sol::frontend
