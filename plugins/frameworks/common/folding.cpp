#include "plugins/frameworks/common/folding.h"

#include <algorithm>

namespace sol::frontend {
namespace {

using ir::Family;
using ir::Node;
using ir::NodeId;

// The limit on the elements that one network folds in total.
constexpr int64_t kMostElements = 1 << 20;

// Interprets a single node. With `positions`, its operands and its result are i64.
ir::Tensor interpretOne(const ir::Graph& source, Node node, const std::vector<ir::Tensor>& operands,
                        bool positions = false) {
  ir::Graph graph;
  for (NodeId& operand : node.operands) {
    const ir::Type& type = source[operand].type;
    operand = graph.addInput({positions ? DType::I64 : type.dtype, type.shape}, ir::axesBetween(0, type.rank()));
  }
  if (positions) node.type.dtype = DType::I64;
  const int rank = node.type.rank();
  graph.addOutput(graph.add(std::move(node)), ir::axesBetween(0, rank));
  const auto results = interpret(graph, operands, {});
  if (!results) fail(SOL_INTERNAL, "a constant has no value");
  return results->front();
}

// The dtypes in which arithmetic on sizes does not wrap.
bool holdsSizes(DType dtype) { return dtype == DType::I64 || dtype == DType::I32 || dtype == DType::Bool; }

std::optional<Fraction> fractionIn(const Element& element, DType dtype) {
  if (element.divisor != 0) return Fraction{element.integer, element.divisor};
  return isFloat(dtype) ? Fraction::of(element.real) : Fraction{element.integer};
}

}  // namespace

void Folding::declare(Value x, Elements elements) {
  if (product(x.shape()) != std::ssize(elements)) fail(SOL_INVALID, "an input's contents do not fill its shape");
  elements_[x.id] = std::move(elements);
}

bool Folding::knows(Value x) {
  for (auto id = static_cast<NodeId>(knowable_.size()); id <= x.id; ++id) {
    const Node& node = graph_[id];
    const bool simple = node.family() != Family::Control && node.family() != Family::Contraction;
    knowable_.push_back(node.op == Op::Input
                            ? elements_.contains(id)
                            : simple && std::ranges::all_of(node.operands, [&](NodeId i) { return knowable_[i]; }));
  }
  return knowable_[x.id];
}

// An operand that has yet to be folded. A division that rounds down asks whether the signs differ and the remainder is
// not 0. The second answer would tie a plan to some remainders, so such a conjunction ends at a first that is false.
std::optional<NodeId> Folding::nextOperand(NodeId id) {
  const Node& node = graph_[id];
  const auto isInequality = [&](NodeId x) {
    return graph_[x].op == Op::Not && graph_[graph_[x].operands[0]].op == Op::Equal;
  };
  const auto isFalse = [](const Element& element) { return element.integer == 0; };
  std::vector<NodeId> operands = node.operands;
  if (node.op == Op::And && isInequality(operands.front())) std::swap(operands.front(), operands.back());
  for (const NodeId operand : operands) {
    const auto found = elements_.find(operand);
    if (found == elements_.end()) return operand;
    if (node.op != Op::And || !std::ranges::all_of(found->second, isFalse)) continue;
    elements_[id] = found->second;
    break;
  }
  return std::nullopt;
}

const Elements& Folding::of(Value x) {
  require(knows(x), "it needs the contents of a tensor that is not known before the network runs");
  for (std::vector<NodeId> open{x.id}; !open.empty();) {
    const NodeId id = open.back();
    const std::optional<NodeId> missing = elements_.contains(id) ? std::nullopt : nextOperand(id);
    if (missing) {
      open.push_back(*missing);
      continue;
    }
    if (!elements_.contains(id)) elements_[id] = evaluate(graph_[id]);
    open.pop_back();
  }
  return elements_.at(x.id);
}

std::vector<double> Folding::realsOf(Value x) {
  return ir::mapped(of(x), [&](const Element& element) { return fixed(element, x.dtype()).real; });
}

std::optional<Fraction> Folding::fractionOf(Value x) {
  std::optional<Fraction> found = fractionIn(of(x).at(0), x.dtype());
  return found && found->isExact() ? found : std::nullopt;
}

ir::Scalar Folding::fixed(const Element& element, DType dtype) {
  const int64_t integer = sizes_.fix(element.integer);
  if (element.divisor == 0) return {integer, element.real};
  return ir::Scalar::ofReal(dtype, static_cast<double>(integer) / static_cast<double>(element.divisor));
}

ir::Tensor Folding::fixed(NodeId id) {
  ir::Tensor tensor;
  for (const Size& size : graph_[id].type.shape) tensor.shape.push_back(size.constant());
  for (const Element& element : elements_.at(id)) tensor.elements.push_back(fixed(element, graph_[id].type.dtype));
  return tensor;
}

Elements Folding::evaluate(const Node& node) {
  if (node.op == Op::Extent) return {{node.attributes[0]}};
  for (const Shape* sizes : {&node.type.shape, &node.attributes}) {
    for (const Size& size : *sizes) sizes_.fix(size);
  }
  const int64_t count = product(node.type.shape).constant();
  work_ += std::min(count, kMostElements);
  if (work_ >= kMostElements)
    fail(SOL_UNSUPPORTED, "the arithmetic on shapes is past the limit of {} elements", kMostElements);
  if (node.op == Op::Constant) return Elements(count, {node.value.integer, node.value.real});
  if (node.family() == Family::View || node.family() == Family::Assembly || node.op == Op::ScatterSet)
    return rearrange(node);
  if (std::optional<Elements> result = symbolically(node)) return *result;
  if (std::optional<Elements> result = inFractions(node)) return *result;
  std::vector<ir::Tensor> operands;
  operands.reserve(node.operands.size());
  for (const NodeId operand : node.operands) operands.push_back(fixed(operand));
  Elements result;
  for (const ir::Scalar& scalar : interpretOne(graph_, node, operands).elements)
    result.push_back({scalar.integer, scalar.real});
  return result;
}

// Folds a data-movement node by interpreting it on the elements' positions, so that symbolic values survive.
Elements Folding::rearrange(const Node& node) {
  const size_t moved = node.op == Op::Gather ? 1 : node.op == Op::ScatterSet ? 2 : node.operands.size();
  Elements pool;
  std::vector<ir::Tensor> operands;
  for (const NodeId operand : node.operands) {
    if (operands.size() >= moved) {
      operands.push_back(fixed(operand));
      continue;
    }
    ir::Tensor& positions = operands.emplace_back();
    for (const Size& size : graph_[operand].type.shape) positions.shape.push_back(size.constant());
    for (const Element& element : elements_.at(operand)) {
      positions.elements.push_back({std::ssize(pool)});
      pool.push_back(element);
    }
  }
  Elements result;
  for (const ir::Scalar& position : interpretOne(graph_, node, operands, true).elements)
    result.push_back(pool.at(position.integer));
  return result;
}

std::optional<Size> Folding::apply(const Node& node, const Shape& operands) {
  const Size& a = operands.front();
  const Size& b = operands.back();
  if (std::ranges::all_of(operands, &Size::isConstant) && node.family() == Family::Elementwise) {
    std::vector<ir::Scalar> numbers;
    for (const Size& operand : operands) numbers.push_back({operand.constant()});
    return ir::apply(node.op, graph_[node.operands.back()].type.dtype, node.type.dtype, numbers).integer;
  }
  const auto truth = [](bool holds) { return holds ? 1 : 0; };
  // No size is that far from 0, and the difference could overflow.
  const auto less = [&](const Size& x, const Size& y) {
    const auto isHuge = [](const Size& s) { return s.offset() > kMaxElements || s.offset() < -kMaxElements; };
    return isHuge(x) || isHuge(y) ? sizes_.recorded(x) < sizes_.recorded(y) : sizes_.less(x, y);
  };
  // Rounds towards zero. A shift, such as that of a roll, is seldom as long as the variable size that it wraps around.
  const auto quotient = [&] {
    const int64_t sign = less(a, 0) ? -1 : 1;
    return !b.isConstant() && a.isConstant() && less(a * sign, b) ? 0 : a * sign / b * sign;
  };
  switch (node.family() == Family::Reduction ? combinerOf(node.op) : node.op) {
    case Op::Cast: return node.type.dtype == DType::Bool ? truth(!sizes_.equal(a, 0)) : a;
    case Op::Neg: return a * -1;
    case Op::Abs: return less(a, 0) ? a * -1 : a;
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::Div: return less(0, b) ? std::optional(quotient()) : std::nullopt;
    case Op::Rem: return less(0, b) ? std::optional(a - quotient() * b) : std::nullopt;
    case Op::Max: return less(a, b) ? b : a;
    case Op::Min: return less(b, a) ? b : a;
    case Op::Equal: return truth(sizes_.equal(a, b));
    case Op::Less: return truth(less(a, b));
    case Op::LessEqual: return truth(!less(b, a));
    case Op::Select: return sizes_.fix(a) != 0 ? operands[1] : b;
    default: return std::nullopt;
  }
}

std::optional<Elements> Folding::symbolically(const Node& node) {
  const auto suits = [&](NodeId id) { return holdsSizes(graph_[id].type.dtype); };
  if (!holdsSizes(node.type.dtype) || !std::ranges::all_of(node.operands, suits) || infoOf(node.op).isComposite())
    return std::nullopt;
  const int64_t count = product(node.type.shape).constant();
  if (node.family() == Family::Reduction && count == 1 && node.type.dtype != DType::Bool) {
    const Elements& all = elements_.at(node.operands[0]);
    std::optional<Size> total = all.empty() ? std::nullopt : std::optional(all.front().integer);
    for (size_t i = 1; i < all.size() && total; ++i) total = apply(node, {requireShort(*total), all[i].integer});
    return total ? std::optional(Elements{{*total}}) : std::nullopt;
  }
  if (node.family() != Family::Elementwise) return std::nullopt;
  Elements result;
  for (int64_t i = 0; i < count; ++i) {
    Shape operands;
    for (const NodeId operand : node.operands) operands.push_back(elements_.at(operand)[i].integer);
    const std::optional<Size> value = apply(node, operands);
    if (!value) return std::nullopt;
    result.push_back({requireShort(*value)});
  }
  return result;
}

// For an elementwise operator that makes or reads floats, if any of its operands varies.
std::optional<Elements> Folding::inFractions(const Node& node) {
  const auto suits = [](DType dtype) { return holdsSizes(dtype) || dtype == DType::F32 || dtype == DType::F64; };
  if (node.family() != Family::Elementwise || !suits(node.type.dtype)) return std::nullopt;
  if (!isFloat(node.type.dtype) && !isFloat(graph_[node.operands.back()].type.dtype)) return std::nullopt;
  Elements result;
  for (int64_t i = 0; i < product(node.type.shape).constant(); ++i) {
    std::vector<Fraction> operands;
    std::vector<ir::Scalar> numbers;
    for (const NodeId operand : node.operands) {
      const Element& element = elements_.at(operand)[i];
      const DType dtype = graph_[operand].type.dtype;
      if (element.integer.isConstant()) numbers.push_back(fixed(element, dtype));
      if (const auto fraction = fractionIn(element, dtype); fraction && suits(dtype)) operands.push_back(*fraction);
    }
    if (numbers.size() == node.operands.size() && !infoOf(node.op).isComposite()) {
      const ir::Scalar number = ir::apply(node.op, graph_[node.operands.back()].type.dtype, node.type.dtype, numbers);
      result.push_back({number.integer, number.real});
      continue;
    }
    if (numbers.size() == node.operands.size() || operands.size() != node.operands.size()) return std::nullopt;
    const std::optional<Fraction> value = applyExactly(sizes_, node.op, node.type.dtype, operands);
    if (!value) return std::nullopt;
    result.push_back({value->numerator, 0, isFloat(node.type.dtype) ? value->divisor : 0});
  }
  return result;
}

}  // namespace sol::frontend
