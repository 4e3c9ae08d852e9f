// Lists of tensors, as far as their lengths are known before the network runs. The client runs the others itself.
#include "plugins/frameworks/common/segment/scope.h"

namespace sol::frontend {
namespace {

// A longer list is not taken apart into its items.
constexpr int64_t kMostItems = 4096;

// How a tensor is cut into items, or made of them.
struct Cut {
  explicit Cut(const Json& attributes)
      : axis(attributes.value("axis", int64_t{0})),
        keeps(isSet(attributes, "keeps")),
        reverses(isSet(attributes, "reverse")) {}

  static bool isSet(const Json& attributes, const char* name) {
    const Json given = attributes.value(name, Json(0));
    return given != 0 && given != false;
  }

  int64_t axis;
  bool keeps;  // The items have that axis too.
  bool reverses;
};

bool isGiven(const Item& operand) {
  return !std::holds_alternative<Value>(operand) || std::get<Value>(operand).graph != nullptr;
}

Value withAxisMoved(Value x, int from, int to) {
  Axes order = ir::axesBetween(0, x.rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return permute(x, order);
}

int64_t fewItems(const Size& count) {
  require(count.isConstant() && count.constant() >= 0 && count.constant() <= kMostItems,
          "the list is too long, or its length is variable");
  return count.constant();
}

ir::Values itemsOf(Scope& scope, const Item& list) {
  if (const auto* const own = std::get_if<Items>(&list))
    return ir::mapped(own->items, [&](Value x) { return scope.local(x); });
  const Value stack = stackOf(scope, list);
  ir::Values items;
  for (int64_t i = 0, count = fewItems(lengthOf(list)); i < count; ++i) items.push_back(take(stack, 0, i));
  return items;
}

Size numberIn(Scope& scope, const Item& operand) {
  const std::optional<Size> number = scope.knownNumber(tensorIn(operand));
  if (!number) fail(SOL_UNSUPPORTED, "a position or a length is not known before the network runs");
  return *number;
}

// Resolves a possibly negative position. `beyond` is 1 if it may be one past the end.
Size placeIn(Scope& scope, const Size& length, const Size& position, int beyond = 0) {
  const Size place = scope.sizes.less(position, 0) ? position + length : position;
  require(!scope.sizes.less(place, 0) && scope.sizes.less(place, length + beyond), "its position is out of range");
  return place;
}

Item split(Scope& scope, Value whole, const Item& how, const Cut& cut) {
  require(whole.rank() > 0, "a scalar has no parts");
  const int axis = wrapped(cut.axis, whole.rank());
  if (!isGiven(how) && !cut.keeps) {
    const Value stack = withAxisMoved(whole, axis, 0);
    return Rows{cut.reverses ? flip(stack, 0) : stack};
  }
  require(cut.keeps && !cut.reverses, "this way to cut a tensor is not supported");
  Shape lengths;
  if (isGiven(how) && tensorIn(how).rank() > 0) {
    require(!isFloat(tensorIn(how).dtype()), "its lengths are not integers");
    for (const Element& length : scope.folding.of(tensorIn(how))) lengths.push_back(length.integer);
  } else {
    const Size each = isGiven(how) ? numberIn(scope, how) : 1;
    require(each.isConstant() && each.constant() > 0, "the length of its parts is variable, or not positive");
    lengths.resize(fewItems(whole.shape()[axis] / each), each);
    if (const Size rest = whole.shape()[axis] % each; rest != 0) lengths.push_back(rest);
  }
  return Items{consecutiveSlices(scope.sizes, whole, axis, lengths)};
}

Value joinItems(Scope& scope, const ir::Values& items, int axis) {
  for (const Value x : items) {
    require(x.rank() == items.front().rank(), "its tensors differ in rank");
    for (int i = 0; i < x.rank(); ++i) {
      if (i != axis) scope.sizes.requireEqual(x.shape()[i], items.front().shape()[i]);
    }
  }
  return concat(items, axis);
}

Value join(Scope& scope, const Item& list, const Cut& cut) {
  if (cut.keeps && std::holds_alternative<Items>(list)) {
    const ir::Values items = itemsOf(scope, list);
    require(!items.empty() && !cut.reverses && items.front().rank() > 0, "it joins no tensors with dimensions");
    return joinItems(scope, items, wrapped(cut.axis, items.front().rank()));
  }
  Value stack = stackOf(scope, list);
  if (cut.reverses) stack = flip(stack, 0);
  if (!cut.keeps) return withAxisMoved(stack, 0, wrapped(cut.axis, stack.rank()));
  require(stack.rank() > 1, "it joins no tensors with dimensions");
  const int axis = wrapped(cut.axis, stack.rank() - 1);
  Shape shape = ir::rowOf(stack.node().type).shape;
  shape[axis] = shape[axis] * stack.shape().front();
  return reshape(withAxisMoved(stack, 0, axis), shape);
}

Value get(Scope& scope, const Item& list, Value position) {
  if (const std::optional<Size> known = scope.knownNumber(position)) {
    const Size place = placeIn(scope, lengthOf(list), *known);
    const auto* const own = std::get_if<Items>(&list);
    return own != nullptr ? scope.local(own->items[fewItems(place)]) : take(stackOf(scope, list), 0, place);
  }
  const auto* const rows = std::get_if<Rows>(&list);
  if (rows != nullptr && rows->stack.graph != &scope.graph && scope.states.contains(position.id)) {
    scope.rowReads.push_back({scope.addInput(ir::rowOf(rows->stack.node().type)), rows->stack, position});
    return scope.rowReads.back().row;
  }
  require(product(position.shape()) == 1, "one position is needed");
  return lookUp(stackOf(scope, list), 0, indexInRange(reshape(position, {}), lengthOf(list), true));
}

Carried written(Carried list, const Carried::Write& write) {
  require(!list.write, "it writes to one list twice in a step");
  list.write = write;
  return list;
}

Item set(Scope& scope, const Item& list, Value position, Value item, bool grows) {
  if (const auto* const carried = std::get_if<Carried>(&list)) return written(*carried, {item, position, grows});
  const Size place = placeIn(scope, lengthOf(list), numberIn(scope, position));
  if (std::holds_alternative<Items>(list)) {
    Items changed{itemsOf(scope, list)};
    changed.items[fewItems(place)] = item;
    return changed;
  }
  Shape shape = item.shape();
  shape.insert(shape.begin(), lengthOf(list));
  const Value stack =
      std::holds_alternative<Unset>(list) ? constant(scope.graph, {item.dtype(), shape}, {}) : stackOf(scope, list);
  require(stack.shape() == shape, "its tensors differ in shape");
  Shape starts(shape.size(), 0);
  starts.front() = place;
  return Rows{update(stack, withAxis(item, 0), starts)};
}

Item insert(Scope& scope, const Item& list, Value item, const Item& position) {
  const auto* const carried = std::get_if<Carried>(&list);
  if (carried != nullptr && !isGiven(position)) return written(*carried, {item});
  Items changed{itemsOf(scope, list)};
  const Size length = lengthOf(list);
  const Size place = isGiven(position) ? placeIn(scope, length, numberIn(scope, position), 1) : length;
  changed.items.insert(changed.items.begin() + fewItems(place), item);
  return changed;
}

}  // namespace

Size lengthOf(const Item& list) {
  if (const auto* const own = std::get_if<Items>(&list)) return std::ssize(own->items);
  if (const auto* const rows = std::get_if<Rows>(&list)) return rows->stack.shape().front();
  require(std::holds_alternative<Unset>(list), "it needs a list that no loop around it changes");
  return std::get<Unset>(list).length;
}

Value stackOf(Scope& scope, const Item& list) {
  if (const auto* const rows = std::get_if<Rows>(&list)) return scope.local(rows->stack);
  require(lengthOf(list) != 0 && std::holds_alternative<Items>(list), "it reads a list in which nothing has been set");
  return joinItems(scope, ir::mapped(itemsOf(scope, list), [](Value x) { return withAxis(x, 0); }), 0);
}

Item translateListStep(Scope& scope, const Json& node) {
  const auto op = node.at("op").get<std::string>();
  std::vector<Item> operands = scope.items(node.at("in"));
  if (op == "sol.list") return Items{ir::mapped(operands, tensorIn)};
  operands.resize(3, Value{});
  const Json attributes = node.value("attributes", Json::object());
  const Item& list = operands[0];
  if (op == "sol.split") return split(scope, tensorIn(operands[0]), operands[1], Cut(attributes));
  if (op == "sol.join") return join(scope, list, Cut(attributes));
  if (op == "sol.length") return extent(scope.graph, lengthOf(list));
  if (op == "sol.get") return get(scope, list, tensorIn(operands[1]));
  if (op == "sol.set")
    return set(scope, list, tensorIn(operands[1]), tensorIn(operands[2]), Cut::isSet(attributes, "grows"));
  if (op == "sol.insert") return insert(scope, list, tensorIn(operands[1]), operands[2]);
  if (op == "sol.reserve") {
    const Size length = numberIn(scope, operands[0]);
    require(!scope.sizes.less(length, 0), "a list's length is negative");
    return Unset{length};
  }
  require(op == "sol.erase", "a plan has no such step");
  Items changed{itemsOf(scope, list)};
  const Size place = placeIn(scope, lengthOf(list), isGiven(operands[1]) ? numberIn(scope, operands[1]) : -1);
  changed.items.erase(changed.items.begin() + fewItems(place));
  return changed;
}

}  // namespace sol::frontend
