// A program's branches and loops. A loop whose condition only compares counters with known limits becomes a scan: the
// lists that it reads at a counter are the sequences, and the lists that it writes are the stacked rows.
#include <algorithm>

#include "plugins/frameworks/common/segment/scope.h"

namespace sol::frontend {
namespace {

using ir::NodeId;
using ir::Values;

// Counters and limits stay below this, so that no sum of them overflows.
constexpr int64_t kLargestCount = int64_t{1} << 30;

Value conditionOf(const Item& given) {
  const Value x = tensorIn(given);
  require(product(x.shape()) == 1, "its condition is not one number");
  return cast(reshape(x, {}), DType::Bool);
}

Values tensorsIn(const std::vector<Item>& items) { return ir::mapped(items, tensorIn); }

void requireAlike(Sizes& sizes, Value a, Value b, std::string_view complaint) {
  require(a.dtype() == b.dtype() && a.rank() == b.rank(), complaint);
  for (int axis = 0; axis < a.rank(); ++axis) sizes.requireEqual(a.shape()[axis], b.shape()[axis]);
}

class Loop {
 public:
  Loop(Scope& outer, const Json& block, std::vector<Item> starts)
      : outer_(outer), starts_(std::move(starts)), body_(&outer) {
    require(block.at("in").size() == starts_.size(), "its body takes another number of states");
    for (size_t i = 0; i < starts_.size(); ++i) {
      if (!std::holds_alternative<Value>(starts_[i])) {
        body_.define(block.at("in").at(i), Carried{i});
        continue;
      }
      const Value input = inputs_[i] = body_.addInput(tensorIn(starts_[i]).node().type);
      body_.states.insert(input.id);
      body_.define(block.at("in").at(i), input);
    }
    next_ = body_.translateBlock(block);
    require(next_.size() == starts_.size() + 1, "its body yields another number of states");
    goesOn_ = conditionOf(next_.front());
    next_.erase(next_.begin());
    for (const auto& [i, input] : inputs_) {
      requireAlike(outer.sizes, input, tensorIn(next_[i]), "a state changes its dtype or its rank");
      const std::optional<Size> start = small(outer.knownNumber(tensorIn(starts_[i])));
      if (start && stepFrom(input, tensorIn(next_[i])) == Size(1)) counters_[input.id] = *start;
    }
  }

  // `enters` is the condition before the first step.
  std::vector<Item> finish(Value enters) {
    std::optional<Size> steps;
    const bool isCounted = outer_.knownNumber(enters).has_value() && narrow(goesOn_, steps) && steps;
    return isCounted ? asScan(*steps) : asWhile(enters);
  }

 private:
  // A list that the body writes, with the number of the scan's result that has the items.
  struct Written {
    size_t state;
    Carried::Write write;
    size_t result = 0;
    std::optional<Size> fixedPosition;
  };

  static std::optional<Size> small(const std::optional<Size>& number) {
    return number && number->offset() > -kLargestCount && number->offset() < kLargestCount ? number : std::nullopt;
  }

  Value operandOf(Value x, size_t i) { return {&body_.graph, x.node().operands[i]}; }

  // The known number that has been added to `input` to make `x`.
  std::optional<Size> stepFrom(Value input, Value x) {
    if (x.id == input.id) return 0;
    if (x.dtype() != DType::I32 && x.dtype() != DType::I64) return std::nullopt;
    if (x.node().op == Op::Reshape || x.node().op == Op::Cast) return stepFrom(input, operandOf(x, 0));
    for (size_t i = 0; x.node().op == Op::Add && i < 2; ++i) {
      const std::optional<Size> added = small(body_.knownNumber(operandOf(x, i)));
      const std::optional<Size> before = added ? stepFrom(input, operandOf(x, 1 - i)) : std::nullopt;
      if (before) return *before + *added;
    }
    return std::nullopt;
  }

  // The value of `x` in the first step, if it grows by 1 in each.
  std::optional<Size> firstValueOf(Value x) {
    for (const auto& [input, start] : counters_) {
      if (const std::optional<Size> added = stepFrom({&body_.graph, input}, x)) return start + *added;
    }
    return std::nullopt;
  }

  // Lowers `steps` to the number for which the condition lets the loop run. False if that is not known.
  bool narrow(Value condition, std::optional<Size>& steps) {
    const Op op = condition.node().op;
    if (const std::optional<Size> known = body_.knownNumber(condition)) {
      if (*known == 0) steps = 1;
      return true;
    }
    if (op == Op::Reshape) return narrow(operandOf(condition, 0), steps);
    if (op == Op::And) return narrow(operandOf(condition, 0), steps) && narrow(operandOf(condition, 1), steps);
    if (op != Op::Less && op != Op::LessEqual) return false;
    const std::optional<Size> first = firstValueOf(operandOf(condition, 0));
    const std::optional<Size> limit = small(body_.knownNumber(operandOf(condition, 1)));
    if (!first || !limit) return false;
    Size own = *limit - *first + (op == Op::Less ? 1 : 2);
    if (outer_.sizes.less(own, 1)) own = 1;
    if (!steps || outer_.sizes.less(own, *steps)) steps = own;
    return true;
  }

  // Adds the states that are tensors to the region.
  void addStates(ir::Region& region, std::map<NodeId, Value>& own, Values& firsts, Values& outputs) {
    for (const auto& [i, input] : inputs_) {
      own[input.id] = region.addInput(input.node().type);
      firsts.push_back(tensorIn(starts_[i]));
      outputs.push_back(tensorIn(next_[i]));
    }
  }

  std::vector<Written> writtenLists() {
    std::vector<Written> lists;
    for (size_t i = 0; i < starts_.size(); ++i) {
      if (inputs_.contains(i)) continue;
      const auto* const list = std::get_if<Carried>(&next_[i]);
      require(list != nullptr && list->state == i, "it replaces one of its lists");
      if (!list->write) continue;
      const std::optional<Value>& position = list->write->position;
      lists.push_back({i, *list->write, 0, position ? body_.knownNumber(*position) : std::nullopt});
    }
    return lists;
  }

  std::vector<Item> asWhile(Value enters) {
    require(inputs_.size() == starts_.size() && body_.rowReads.empty(),
            "it uses a list, and its number of steps depends on a tensor's values");
    require(!outer_.tracked, "it has gradients, and its number of steps depends on a tensor's values");
    ir::Region region;
    std::map<NodeId, Value> own;
    Values firsts;
    Values outputs{goesOn_};
    addStates(region, own, firsts, outputs);
    const Values results = addWhile(enters, firsts, region, body_.copyInto(region, own, outputs));
    return {results.begin(), results.end()};
  }

  Value sequenceFor(const Scope::RowRead& read, const Size& steps) {
    const std::optional<Size> first = firstValueOf(read.position);
    if (!first) fail(SOL_UNSUPPORTED, "it reads a list at a position that is no counter");
    const Value stack = outer_.local(read.stack);
    require(!outer_.sizes.less(*first, 0) && !outer_.sizes.less(stack.shape().front(), *first + steps),
            "it reads past the end of a list");
    return slice(stack, 0, *first, steps);
  }

  std::vector<Item> asScan(const Size& steps) {
    ir::Region region;
    std::map<NodeId, Value> own;
    Values firsts;
    Values outputs;
    addStates(region, own, firsts, outputs);
    std::vector<Written> lists = writtenLists();
    for (Written& list : lists) {  // Of the items that go to one position, only the last counts, so it is a state.
      if (!list.fixedPosition) continue;
      const Value item = list.write.item;
      list.result = std::ranges::find(outputs, item.id, &Value::id) - outputs.begin();
      if (list.result < outputs.size()) continue;
      region.addInput(item.node().type);
      firsts.push_back(constant(outer_.graph, item.node().type, {}));
      outputs.push_back(item);
    }
    for (Written& list : lists) {
      if (list.fixedPosition) continue;
      list.result = outputs.size();
      outputs.push_back(list.write.item);
    }
    Values sequences;
    for (const Scope::RowRead& read : body_.rowReads) {
      own[read.row.id] = region.addInput(read.row.node().type);
      sequences.push_back(sequenceFor(read, steps));
    }
    const Values results =
        addScan(outer_.graph, steps, firsts, sequences, false, region, body_.copyInto(region, own, outputs));
    std::vector<Item> ends = starts_;
    for (size_t number = 0; const auto& [i, input] : inputs_) {
      const Value last = results[number++];
      ends[i] = last;
      if (const auto counter = counters_.find(input.id); counter != counters_.end())
        ends[i] = reshape(cast(extent(outer_.graph, counter->second + steps), last.dtype()), last.shape());
    }
    for (const Written& list : lists) ends[list.state] = Rows{filled(list, results[list.result])};
    return ends;
  }

  // The list's items after the loop.
  Value filled(const Written& list, Value rows) {
    const Item& before = starts_[list.state];
    const Size length = lengthOf(before);
    std::optional<Size> first = length;
    if (list.write.position) first = list.fixedPosition ? list.fixedPosition : firstValueOf(*list.write.position);
    if (!first) fail(SOL_UNSUPPORTED, "it writes to a list at a position that is no counter");
    if (list.fixedPosition) rows = withAxis(rows, 0);
    const Size end = *first + rows.shape().front();
    const bool grows = outer_.sizes.less(length, end);
    require(!outer_.sizes.less(*first, 0) && (!grows || list.write.grows || !list.write.position),
            "it writes past the end of a list");
    Shape shape = rows.shape();
    shape.front() = grows ? end : length;
    Value all = constant(outer_.graph, {rows.dtype(), shape}, {});
    if (length != 0 && !std::holds_alternative<Unset>(before))
      all = padAxis(stackOf(outer_, before), 0, 0, shape.front(), number(rows, 0));
    requireAlike(outer_.sizes, take(all, 0, 0), take(rows, 0, 0), "its tensors differ in dtype or rank");
    Shape starts(shape.size(), 0);
    starts.front() = *first;
    return update(all, rows, starts);
  }

  Scope& outer_;
  const std::vector<Item> starts_;
  Scope body_;
  std::map<size_t, Value> inputs_;  // Of the states that are tensors, by their numbers.
  std::vector<Item> next_;
  Value goesOn_{};
  std::map<NodeId, Size> counters_;  // The first value of each input that grows by 1 in each step.
};

}  // namespace

std::vector<Item> translateIf(Scope& scope, const Json& node) {
  const Value condition = conditionOf(scope.item(node.at("in").at(0)));
  const Json& blocks = node.at("blocks");
  if (const std::optional<Size> known = scope.knownNumber(condition))
    return scope.translateBlock(blocks.at(*known != 0 ? 0 : 1));
  std::array<ir::Region, 2> regions;
  std::array<Values, 2> outputs;
  for (size_t i = 0; i < regions.size(); ++i) {
    Scope branch(&scope);
    outputs[i] = branch.copyInto(regions[i], {}, tensorsIn(branch.translateBlock(blocks.at(i))));
  }
  require(outputs[0].size() == outputs[1].size(), "its branches yield different numbers of tensors");
  for (size_t i = 0; i < outputs[0].size(); ++i)
    requireAlike(scope.sizes, outputs[0][i], outputs[1][i], "its branches yield different dtypes or ranks");
  const Values results = addIf(condition, regions[0], outputs[0], regions[1], outputs[1]);
  return {results.begin(), results.end()};
}

std::vector<Item> translateWhile(Scope& scope, const Json& node) {
  std::vector<Item> starts = scope.items(node.at("in"));
  const Value enters = conditionOf(starts.at(0));
  starts.erase(starts.begin());
  if (scope.knownNumber(enters) == Size(0)) return starts;
  return Loop(scope, node.at("blocks").at(0), std::move(starts)).finish(enters);
}

}  // namespace sol::frontend
