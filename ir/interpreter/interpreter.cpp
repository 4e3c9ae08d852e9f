#include "ir/interpreter/interpreter.h"

#include <algorithm>
#include <numeric>

#include "ir/core/verifier.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

using Point = std::vector<int64_t>;

template <class Visit>
void forEachPoint(const Point& shape, Visit&& visit) {
  if (std::ranges::find(shape, 0) != shape.end()) return;
  Point point(shape.size(), 0);
  for (;;) {
    visit(point);
    size_t axis = shape.size();
    while (axis > 0 && ++point[axis - 1] == shape[axis - 1]) point[--axis] = 0;
    if (axis == 0) return;
  }
}

// Null outside the tensor.
const Scalar* find(const Tensor& tensor, const Point& point) {
  int64_t position = 0;
  for (size_t i = 0; i < point.size(); ++i) {
    if (point[i] < 0 || point[i] >= tensor.shape[i]) return nullptr;
    position = position * tensor.shape[i] + point[i];
  }
  return &tensor.elements[position];
}

const Scalar& at(const Tensor& tensor, const Point& point) {
  const Scalar* element = find(tensor, point);
  if (element == nullptr) fail(SOL_INVALID, "a read at [{}] is outside its tensor", fmt::join(point, ", "));
  return *element;
}

// Sums in double precision, so that the oracle's own rounding is negligible.
Scalar combine(Op combiner, DType dtype, Scalar total, Scalar next) {
  if (combiner == Op::Add && isFloat(dtype)) return {0, total.real + next.real};
  return apply(combiner, dtype, dtype, std::array{total, next});
}

// One node, with its sizes and operands at hand.
struct Evaluation {
  const Node& node;
  Point attributes;
  std::vector<const Tensor*> in;
  DType from;

  Scalar element(const Point& point, size_t position, const Point& shape) const {
    Point source = point;
    const size_t rank = point.size();
    switch (node.op) {
      case Op::Constant: return node.value;
      case Op::Iota: return {point[attributes[0]]};
      case Op::Extent: return {attributes[0]};
      case Op::Reshape: return in[0]->elements[position];
      case Op::Permute:
        for (size_t i = 0; i < rank; ++i) source[attributes[i]] = point[i];
        return at(*in[0], source);
      case Op::Slice:
        for (size_t i = 0; i < rank; ++i) source[i] = attributes[i] + point[i] * attributes[rank + i];
        return at(*in[0], source);
      case Op::Broadcast:
        for (size_t i = 0; i < rank; ++i) source[i] = in[0]->shape[i] == 1 ? 0 : point[i];
        return at(*in[0], source);
      case Op::Pad:
        for (size_t i = 0; i < rank; ++i) source[i] -= attributes[i];
        return find(*in[0], source) != nullptr ? at(*in[0], source) : in[1]->elements[0];
      case Op::Concat: return concat(source);
      case Op::Gather: return in[0]->elements.at(target(position));
      case Op::Argsort: return argsort(source);
      case Op::Matmul: return matmul(point);
      case Op::Conv:
      case Op::PoolSum:
      case Op::PoolMax:
      case Op::PoolPlace: return window(point, shape);
      case Op::ConvGradient: return convGradient(point, shape);
      default: break;
    }
    if (node.family() == Family::Reduction || node.family() == Family::Serial) return reduce(point);
    const auto operands = mapped(in, [&](const Tensor* operand) { return operand->elements[position]; });
    return apply(node.op, from, node.type.dtype, operands);
  }

  Scalar concat(Point source) const {
    const int64_t axis = attributes[0];
    size_t part = 0;
    while (source[axis] >= in[part]->shape[axis]) source[axis] -= in[part++]->shape[axis];
    return at(*in[part], source);
  }

  // The position in the first operand that the last operands' coordinates name.
  int64_t target(size_t position) const {
    const Point& shape = in[0]->shape;
    int64_t found = 0;
    for (size_t i = 0; i < shape.size(); ++i) {
      const int64_t coordinate = in[in.size() - shape.size() + i]->elements[position].integer;
      found = found * shape[i] + std::max<int64_t>(std::min(coordinate, shape[i] - 1), 0);
    }
    return found;
  }

  Tensor scatter() const {
    Tensor result = *in[0];
    const DType dtype = node.type.dtype;
    for (size_t i = 0; i < in[1]->elements.size() && !result.elements.empty(); ++i) {
      Scalar& element = result.elements[target(i)];
      const Scalar& update = in[1]->elements[i];
      element =
          node.op == Op::ScatterSet ? update : apply(combinerOf(node.op), dtype, dtype, std::array{element, update});
    }
    return result;
  }

  Scalar argsort(Point source) const {
    const int64_t axis = attributes[0];
    const int64_t place = source[axis];
    Point order(in[0]->shape[axis]);
    std::iota(order.begin(), order.end(), 0);
    const auto key = [&](int64_t i) { return source[axis] = i, at(*in[0], source); };
    std::ranges::stable_sort(order, [&](int64_t a, int64_t b) {
      return apply(Op::Less, from, DType::Bool, std::array{key(a), key(b)}).integer != 0;
    });
    return {order.at(place)};
  }

  Scalar reduce(const Point& point) const {
    const bool isScan = node.family() == Family::Serial;
    const Point extents =
        mapped(attributes, [&](int64_t axis) { return isScan ? point[axis] + 1 : in[0]->shape[axis]; });
    Scalar total = identityOf(combinerOf(node.op), from);
    forEachPoint(extents, [&](const Point& inner) {
      Point source = point;
      for (size_t i = 0; i < inner.size(); ++i) source[attributes[i]] = inner[i];
      total = combine(combinerOf(node.op), from, total, at(*in[0], source));
    });
    return total;
  }

  Scalar matmul(const Point& point) const {
    Point left = point;
    Point right(point.end() - std::ssize(in[1]->shape), point.end());
    double total = 0;
    for (int64_t k = 0; k < in[0]->shape.back(); ++k) {
      left.back() = right[right.size() - 2] = k;
      total += at(*in[0], left).real * at(*in[1], right).real;
    }
    return {0, total};
  }

  Scalar window(const Point& point, const Point& shape) const {
    const size_t spatial = point.size() - 2;
    const bool conv = node.op == Op::Conv;
    // One filter: its input channels, then its taps.
    Point filter{1};
    if (conv) {
      filter.assign(in[1]->shape.begin() + 1, in[1]->shape.end());
    } else {
      filter.insert(filter.end(), attributes.end() - static_cast<int64_t>(spatial), attributes.end());
    }
    const int64_t firstChannel = conv ? point[1] / (shape[1] / attributes.back()) * filter[0] : point[1];
    Scalar total = identityOf(combinerOf(node.op), from);
    int64_t number = 0;
    int64_t place = -1;
    forEachPoint(filter, [&](const Point& tap) {
      const Scalar* found = tapOf(point, firstChannel + tap[0], std::span(tap).subspan(1));
      const auto holds = [&](Op op, Scalar a) {
        return apply(op, from, DType::Bool, std::array{a, *found}).integer != 0;
      };
      if (found != nullptr && (place < 0 || holds(Op::Less, total) || !holds(Op::Equal, *found))) place = number;
      ++number;
      if (conv) {
        Point weight{point[1]};
        weight.insert(weight.end(), tap.begin(), tap.end());
        total.real += (found == nullptr ? 0 : found->real) * at(*in[1], weight).real;
      } else if (found != nullptr) {
        total = combine(combinerOf(node.op), from, total, *found);
      }
    });
    return node.op == Op::PoolPlace ? Scalar{place} : total;
  }

  Scalar convGradient(const Point& point, const Point& shape) const {
    const int64_t filters = in[1]->shape[1];
    const int64_t filter = point[0] % filters;
    const int64_t channel = filter / (filters / attributes.back()) * shape[1] + point[1];
    double total = 0;
    forEachPoint(in[1]->shape, [&](const Point& position) {
      if (position[1] != filter || (shape[0] > filters && position[0] != point[0] / filters)) return;
      const Scalar* found = tapOf(position, channel, std::span(point).subspan(2));
      total += (found == nullptr ? 0 : found->real) * at(*in[1], position).real;
    });
    return {0, total};
  }

  // What a tap of the window at `position` reads. Null in the padding.
  const Scalar* tapOf(const Point& position, int64_t channel, std::span<const int64_t> tap) const {
    Point source{position[0], channel};
    for (size_t i = 0; i < tap.size(); ++i) {
      source.push_back(position[2 + i] * attributes[i] + tap[i] * attributes[tap.size() + i] -
                       attributes[2 * tap.size() + i]);
    }
    return find(*in[0], source);
  }
};

Point evaluate(const Shape& sizes, std::span<const int64_t> symbols) {
  return mapped(sizes, [&](const Size& size) { return size.evaluate(symbols); });
}

using Tensors = std::vector<Tensor>;

// Runs graphs of primitives at one choice of the symbols.
class Interpreter {
 public:
  explicit Interpreter(std::span<const int64_t> symbols) : symbols_(symbols) {}

  // Whether all checks so far have held. Once one has not, no loop goes on.
  bool holds() const { return holds_; }

  Tensors run(const Graph& graph, std::span<const Tensor> inputs) {
    Tensors values(graph.size());
    std::map<NodeId, Tensors> tuples;
    for (NodeId id = 0; id < graph.size(); ++id) {
      const Node& node = graph[id];
      if (node.op == Op::Input) {
        values[id] = inputs[positionOf(node)];
        if (values[id].shape != evaluate(node.type.shape, symbols_))
          fail(SOL_INVALID, "an input is not of type {}", node.type.text());
      } else if (node.op == Op::Result) {
        values[id] = tuples.at(node.operands.front())[numberOf(node)];
      } else if (node.isTuple()) {
        tuples[id] = control(graph, node, mapped(node.operands, [&](NodeId operand) { return values[operand]; }));
      } else {
        values[id] = primitive(graph, node, values);
      }
      if (std::ranges::count(graph.checks(), id) > 0) holds_ = holds_ && isTrue(values[id]);
    }
    return mapped(graph.outputs(), [&](const Port& port) { return values[port.node]; });
  }

 private:
  static bool isTrue(const Tensor& condition) { return condition.elements[0].integer != 0; }

  Tensor primitive(const Graph& graph, const Node& node, const Tensors& values) const {
    Evaluation evaluation{node, evaluate(node.attributes, symbols_), {}, node.type.dtype};
    for (const NodeId operand : node.operands) {
      evaluation.in.push_back(&values[operand]);
      evaluation.from = graph[operand].type.dtype;
    }
    if (node.family() == Family::Scatter) return evaluation.scatter();
    Tensor result{evaluate(node.type.shape, symbols_)};
    forEachPoint(result.shape, [&](const Point& point) {
      const Scalar element = evaluation.element(point, result.elements.size(), result.shape);
      result.elements.push_back(isFloat(node.type.dtype) ? Scalar::ofReal(node.type.dtype, element.real) : element);
    });
    return result;
  }

  Tensors control(const Graph& graph, const Node& node, Tensors in) {
    if (node.op == Op::Scan) return scan(ScanView{node}, inferResults(graph, node), in);
    if (node.op == Op::If) return run(*node.regions[isTrue(in[0]) ? 0 : 1], std::span(in).subspan(1));
    const WhileView loop{node};
    while (holds_ && isTrue(in[0])) std::ranges::move(run(loop.body(), std::span(in).subspan(1)), in.begin());
    return {in.begin() + 1, in.begin() + 1 + loop.states()};
  }

  Tensors scan(const ScanView& loop, const std::vector<Type>& types, const Tensors& in) {
    Tensors results = mapped(types, [&](const Type& type) {
      return Tensor{evaluate(type.shape, symbols_), std::vector<Scalar>(product(type.shape).evaluate(symbols_))};
    });
    Tensors arguments = in;
    const int64_t steps = loop.steps().evaluate(symbols_);
    for (int64_t done = 0; done < steps && holds_; ++done) {
      const int64_t row = loop.reverses() ? steps - 1 - done : done;
      for (int i = loop.states(); i < loop.firstArgument(); ++i) {
        const int64_t length = std::ssize(in[i].elements) / steps;
        const auto first = in[i].elements.begin() + row * length;
        arguments[i] = {{in[i].shape.begin() + 1, in[i].shape.end()}, {first, first + length}};
      }
      const Tensors outputs = run(loop.body(), arguments);
      std::copy_n(outputs.begin(), loop.states(), arguments.begin());
      for (size_t i = loop.states(); i < outputs.size(); ++i)
        std::ranges::copy(outputs[i].elements, results[i].elements.begin() + row * std::ssize(outputs[i].elements));
    }
    std::copy_n(arguments.begin(), loop.states(), results.begin());
    return results;
  }

  std::span<const int64_t> symbols_;
  bool holds_ = true;
};

}  // namespace

std::optional<std::vector<Tensor>> interpret(const Graph& graph, std::span<const Tensor> inputs,
                                             std::span<const int64_t> symbols) {
  if (inputs.size() != graph.inputs().size()) {
    fail(SOL_INVALID, "the graph takes {} inputs, got {}", graph.inputs().size(), inputs.size());
  }
  if (std::ranges::any_of(graph.assumptions(), [&](const Size& size) { return size.evaluate(symbols) < 0; })) {
    return std::nullopt;
  }
  Interpreter interpreter(symbols);
  Tensors outputs = interpreter.run(decompose(graph, {}), inputs);
  return interpreter.holds() ? std::optional(std::move(outputs)) : std::nullopt;
}

}  // namespace sol::ir
