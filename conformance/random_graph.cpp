#include "conformance/random_graph.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "conformance/edges.h"
#include "conformance/networks.h"
#include "ir/library/arrays.h"
#include "ir/library/control.h"

namespace sol::ir {
namespace {

constexpr int64_t kMostElements = 30000;

class Generator {
 public:
  explicit Generator(unsigned seed) : random_(seed), real_(seed % 5 == 4 ? DType::F64 : DType::F32) {}

  Graph run() {
    input({Size::symbol(0), Size::symbol(1)});
    Shape shape(between(1, 4));
    std::ranges::generate(shape, [&] { return size(); });
    while (product(shape).nominal() > kMostElements / 8) shape.pop_back();
    values_.push_back(input(shape));
    for (int steps = between(2, 7); steps > 0; --steps) {
      const Value next = step(chance(5) ? oneOf(values_) : values_.back());
      if (next.rank() <= 5 && product(next.shape()).nominal() <= kMostElements) values_.push_back(next);
    }
    for (const Value output : {values_.back(), oneOf(values_), integers()})
      graph_.addOutput(output.id, order(output.rank()));
    for (const Value side : sideResults_) graph_.addOutput(side.id, order(side.rank()));
    for (const auto& [state, next] : states_) {
      graph_.setAlias(positionOf(state.node()), static_cast<int>(graph_.outputs().size()));
      graph_.addOutput(next.id, graph_.portOf(state.node()).order);
    }
    return std::move(graph_);
  }

 private:
  int between(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }
  bool chance(int oneIn) { return between(1, oneIn) == 1; }
  template <class T>
  T oneOf(const std::vector<T>& items) {
    return items[random_() % items.size()];
  }
  Size size() { return oneOf<Size>({1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 33, 70, Size::symbol(0), Size::symbol(1)}); }

  Axes shuffled(int rank) {
    Axes axes = axesBetween(0, rank);
    for (int i = rank - 1; i > 0; --i) std::swap(axes[i], axes[between(0, i)]);
    return axes;
  }
  Axes order(int rank) { return chance(3) ? shuffled(rank) : axesBetween(0, rank); }

  Axes someAxes(int rank) {
    Axes axes = shuffled(rank);
    axes.resize(between(1, rank));
    std::ranges::sort(axes);
    return axes;
  }

  Value input(const Shape& shape, std::optional<DType> dtype = {}) {
    return {&graph_, graph_.addInput({dtype.value_or(real_), shape}, order(static_cast<int>(shape.size())))};
  }

  // An input that broadcasts to `shape`.
  Value partner(Shape shape, std::optional<DType> dtype = {}) {
    for (Size& size : shape) size = chance(3) ? 1 : size;
    return input(shape, dtype);
  }

  Value step(Value x) {
    if (x.rank() == 0) return reshape(x, {1});
    switch (between(0, 19)) {
      case 0: return unary(x);
      case 1:
      case 2: return binary(x);
      case 3:
      case 4: return view(x);
      case 5: return assemble(x);
      case 6: return rows(x);
      case 7: return x.rank() < 2 ? branch(x) : attention(x);
      case 8: return x.rank() < 2 ? gather(x) : matmul(x);
      case 9: return gather(x);
      case 10: return serial(x);
      case 11: return scatter(x);
      case 12: return scanRows(x);
      case 13: return chance(2) ? branch(x) : repeat(x);
      case 14: return updates(x);
      case 15: return state(x);
      case 16: return siblings(x);
      case 17: return norm(x);
      default:
        return x.rank() < 3 ? reshape(x, {1, product(std::span(x.shape()).first(x.rank() - 1)), x.shape().back()})
                            : window(x);
    }
  }

  Value unary(Value x) {
    const Op op = oneOf<Op>({Op::Neg, Op::Tanh, Op::Erf, Op::Relu, Op::Sigmoid, Op::Silu, Op::Gelu, Op::GeluTanh,
                             Op::Exp, Op::Log, Op::Sqrt, Op::Erfc, Op::Sin, Op::Cos, Op::Atan});
    if (op == Op::Exp) return make(op, {make(Op::Tanh, {x})});
    return make(op, {op == Op::Log || op == Op::Sqrt ? make(Op::Abs, {x}) + 0.5 : x});
  }

  Value binary(Value x) {
    Value y = partner(x.shape());
    for (const Value earlier : values_) y = earlier.shape() == x.shape() && chance(2) ? earlier : y;
    const Op op = oneOf<Op>({Op::Add, Op::Sub, Op::Mul, Op::Div, Op::Max, Op::Min, Op::Select, Op::Clamp});
    if (op == Op::Select) return select(partner(x.shape(), DType::Bool), x, y);
    if (op == Op::Clamp) return elementwise(op, {x, number(x, -0.5), y});
    return elementwise(op, {x, op == Op::Div ? make(Op::Abs, {y}) + 1 : y});
  }

  Value view(Value x) {
    const int axis = between(0, x.rank() - 1);
    Shape shape = x.shape();
    const int step = between(1, 3);
    const Size start = provablyLess(1, shape[axis]) ? between(0, 1) : 0;
    switch (between(0, 4)) {
      case 0: return permute(x, shuffled(x.rank()));
      case 1: return slice(x, axis, start, ceilDiv(shape[axis] - start, step), step);
      case 2: return reshape(x, pick(shape, shuffled(x.rank())));
      case 3: return reshape(x, {product(std::span(shape).first(axis)), product(std::span(shape).subspan(axis))});
      default: shape.insert(shape.begin(), size()); return broadcast(x, shape);
    }
  }

  Value assemble(Value x) {
    Shape shape = x.shape();
    if (chance(2)) {
      const int axis = between(0, x.rank() - 1);
      shape[axis] = size();
      return make(Op::Concat, {input(shape), x, unary(x)}, {axis});
    }
    Shape before;
    for (Size& size : shape) {
      before.emplace_back(chance(2) ? between(provablyLess(1, size) ? -1 : 0, 3) : 0);
      size = size + before.back() + between(0, 1);
    }
    return make(Op::Pad, {x, input({})}, before, shape);
  }

  // The coordinates are sometimes out of range, and then clamped.
  Value gather(Value x) {
    const int along = between(0, x.rank() - 1);
    Shape shape = x.shape();
    shape[along] = size();
    std::vector<Value> operands{x};
    for (int axis = 0; axis < x.rank(); ++axis) {
      operands.push_back(axis == along ? broadcast(partner(shape, DType::I64), shape) : iota(graph_, shape, axis));
    }
    return make(Op::Gather, operands);
  }

  // Keys are inputs, because a rounding could swap two computed ones.
  Value serial(Value x) {
    const int axis = between(0, x.rank() - 1);
    if (chance(2)) return make(oneOf<Op>({Op::ScanSum, Op::ScanMax, Op::ScanMin}), {x}, {axis});
    if (chance(3)) return make(chance(2) ? Op::ScanProduct : Op::ReduceProduct, {make(Op::Tanh, {x})}, {axis});
    const Value keys = input(x.shape(), oneOf<DType>({real_, DType::I16}));
    const Size count = chance(2) ? x.shape()[axis] : min(x.shape()[axis], 2);
    return ir::gather(x, coordinatesAlong(sortedPositions(keys, axis, chance(2), count), axis));
  }

  Value scatter(Value x) {
    const int axis = between(0, x.rank() - 1);
    const Op op = oneOf<Op>({Op::ScatterSet, Op::ScatterSum, Op::ScatterMax, Op::ScatterMin});
    Shape shape = x.shape();
    shape[axis] = size();
    const Value index = broadcast(partner(x.shape(), DType::I64), x.shape());
    return ir::scatter(op, input(shape), x, coordinatesAlong(index, axis));
  }

  // One state is also stacked, one is only carried, and one is a table that each step updates.
  Value scanRows(Value x) {
    const Shape shape(x.shape().begin() + 1, x.shape().end());
    const Value weights = unary(partner(shape));
    const Values firsts{input(shape), input(shape), withAxis(input(shape), 0)};
    const Values results = scan(
        {firsts[0], firsts[1], concat({firsts[2], firsts[2]}, 0)}, {x, unary(x)}, chance(2),
        [&](Region& body, const Values& states, const Values& rows) {
          const Value kept = !shape.empty() && chance(2) ? mean(states[0], someAxes(x.rank() - 1)) : states[0];
          const Value cell = states[1] * 0.5 + rows[1] * kept * 0.125;
          const Value next = make(Op::Tanh, {kept * body.capture(weights) * 0.25 + rows[0] + cell});
          Shape starts(x.rank());
          starts[0] = 1;
          const Value table = update(states[2], withAxis(take(states[2], 0, between(0, 1)) * 0.5 + next, 0), starts);
          return Values{next, cell, table, next, cell * 2};
        });
    sideResults_.push_back(results[between(0, 2)]);
    return results[between(3, 4)];
  }

  // Runs from none to a few times, and swaps two states in each.
  Value repeat(Value x) {
    const Value left = input({}, DType::I64);
    const Value other = input(x.shape());
    Region body;
    const Values states = mapped(Values{left, x, other}, [&](Value first) { return body.addInput(first.node().type); });
    const Value next = make(Op::Tanh, {states[1] + body.capture(other)});
    const Values results =
        addWhile(less(0, left), {left, x, other}, body, {less(5, states[0]), states[0] - 5, states[2], next});
    return results[1] - results[2];
  }

  // A slice of `x` that is one element thick along `axis`, and where it starts.
  std::pair<Value, Shape> someSlice(Value x, int axis) {
    const Size& length = x.shape()[axis];
    Shape starts(x.rank());
    starts[axis] = length.isConstant() ? between(0, static_cast<int>(length.constant()) - 1)
                   : chance(2)         ? 0
                                       : length - 1;
    return {slice(x, axis, starts[axis], 1), starts};
  }

  // A chain of updates, whose parts may read any earlier link, and whose links may be read later.
  Value updates(Value x) {
    const int axis = between(0, x.rank() - 1);
    if (!provablyLess(0, x.shape()[axis])) return x;
    Values links{chance(3) ? broadcast(number(x, 1), x.shape()) : x};
    for (int steps = oneOf<int>({1, 4, 6, 40}); steps > 0; --steps) {
      const auto [own, starts] = someSlice(links.back(), axis);
      const Value other = someSlice(chance(4) ? oneOf(links) : chance(2) ? x : links.back(), axis).first;
      const Value part =
          oneOf<Value>({other, own * 0.5 + other * 0.5, make(Op::Tanh, {other}), mean(links.back(), {axis})});
      links.push_back(update(links.back(), part, starts));
    }
    return chance(3) ? links.back() + oneOf(links) : links.back();
  }

  // An input that the caller lets the network update in place, and whose old or new value is read.
  Value state(Value x) {
    const int axis = between(0, x.rank() - 1);
    if (!provablyLess(0, x.shape()[axis])) return x;
    const Value before = input(x.shape());
    const auto [part, starts] = someSlice(x, axis);
    const Value index = broadcast(partner(part.shape(), DType::I64), part.shape());
    const Value after = oneOf<Value>({before * 0.5 + x, flip(before, axis) + x, update(before, part, starts),
                                      ir::scatter(Op::ScatterSum, before, part, coordinatesAlong(index, axis))});
    states_.emplace_back(before, after);
    return oneOf<Value>({after, after - before, before * x});
  }

  // Several results that read each other and one tensor.
  Value siblings(Value x) {
    const Value first = unary(x);
    const Value second = binary(first) + x;
    sideResults_.push_back(chance(2) ? first : second);
    return first * second;
  }

  // Reductions of the same rows that feed each other, as a norm's backward pass has.
  Value norm(Value x) {
    const Axes axes = chance(3) ? someAxes(x.rank()) : Axes{x.rank() - 1};
    const Value y = chance(2) ? make(Op::Normalize, {x, number(x, 0.1)}, {axes.begin(), axes.end()}) : unary(x);
    const Value along = mean(x * y, axes);
    sideResults_.push_back(oneOf<Value>({y, along, make(Op::Tanh, {along})}));
    return (x - mean(x, axes) - y * along) / (mean(y * y, axes) + 1);
  }

  Value rows(Value x) {
    const Axes axes = someAxes(x.rank());
    switch (between(0, 4)) {
      case 0: return mean(x, axes);
      case 1: return reduce(Op::ReduceMax, x, axes);
      case 2: return x - reduce(Op::ReduceMin, x, axes);
      case 3: return make(Op::Softmax, {x}, {axes.front()});
      default: return make(Op::Normalize, {x, number(x, 0.1)}, {axes.begin(), axes.end()});
    }
  }

  Value matmul(Value x) {
    Shape shape = chance(3) ? x.shape() : Shape(2);
    shape[shape.size() - 2] = x.shape().back();
    shape.back() = size();
    return make(Op::Matmul, {x, input(shape)}) * 0.25;
  }

  Value attention(Value query) {
    Shape shape = query.shape();
    shape[shape.size() - 2] = size();
    const Value key = input(shape);
    Shape scores = query.shape();
    scores.back() = shape[shape.size() - 2];
    shape.back() = size();
    const Value value = input(shape);
    const Value bias =
        chance(2) ? partner(scores)
                  : elementwise(Op::Select, {partner(scores, DType::Bool), number(key, 0), number(key, -HUGE_VAL)});
    return make(Op::Attention, {query, key, value, number(key, 0.3), broadcast(bias, scores)});
  }

  Value window(Value x) {
    const int spatial = x.rank() - 2;
    const bool conv = !chance(4) && x.shape()[1].isConstant();
    Window window;
    for (int i = 0; i < spatial; ++i) {
      const int extent = oneOf<int>({1, 1, 2, 3, 3, spatial > 2 ? 2 : 5});
      const int dilation = conv && chance(4) ? 2 : 1;
      const int reach = (extent - 1) * dilation;
      window.extents.emplace_back(extent);
      window.dilations.emplace_back(dilation);
      window.padding.emplace_back(provablyLess(reach, x.shape()[i + 2]) && chance(2) ? 0 : (reach + 1) / 2);
      window.strides.emplace_back(oneOf<int>({1, 1, 2, 3}));
    }
    if (!conv) return pool(chance(2) ? Op::PoolMax : Op::PoolSum, x, window);
    const int64_t channels = x.shape()[1].constant();
    const auto groups = oneOf<int64_t>({1, 1, channels, channels % 2 == 0 ? 2 : 1});
    Shape filters = window.extents;
    filters.insert(filters.begin(), {groups * oneOf<int>({1, 2, 3, 7, groups == 1 ? 25 : 4}), channels / groups});
    return convolve(x, input(filters), window, groups) * 0.25;
  }

  // With a reduction in it, it is too costly to become a selection.
  Value branch(Value x) {
    Region then;
    Region otherwise;
    const Value a = then.capture(x);
    const Value b = otherwise.capture(x);
    const Value other = chance(3) ? -b : b - mean(b, {0});
    const Values results = addIf(input({}, DType::Bool), then, {make(Op::Tanh, {a}), a}, otherwise, {other, other});
    return results[0] + results[1];
  }

  // Exact arithmetic, apart from the floats, where a rounding could flip a comparison.
  Value integers() {
    const Shape shape{size(), size()};
    const auto dtype =
        oneOf<DType>({DType::U8, DType::I8, DType::U16, DType::I16, DType::U32, DType::I32, DType::U64, DType::I64});
    const Value a = cast(make(Op::Floor, {make(Op::Abs, {input(shape)}) * 50}), dtype);
    const Value b = make(oneOf<Op>({Op::Neg, Op::Abs, Op::Not}), {partner(shape, dtype)});
    Value x = elementwise(oneOf<Op>({Op::Add, Op::Sub, Op::Mul, Op::Max, Op::Min, Op::And, Op::Or, Op::Xor, Op::Div,
                                     Op::Rem, Op::ShiftLeft, Op::ShiftRight}),
                          {a, b});
    if (chance(2)) x = make(oneOf<Op>({Op::Equal, Op::Less, Op::LessEqual}), {x, cast(iota(graph_, shape, 1), dtype)});
    if (chance(2)) return cast(x, oneOf<DType>({DType::Bool, DType::I32, real_}));
    const Op op = x.dtype() == DType::Bool ? Op::ReduceMin : oneOf<Op>({Op::ReduceSum, Op::ReduceMax});
    return reduce(op, x, someAxes(2));
  }

  std::mt19937 random_;
  DType real_;
  Graph graph_;
  std::vector<Value> values_;
  std::vector<Value> sideResults_;
  std::vector<std::pair<Value, Value>> states_;  // Inputs, with the outputs that may overwrite them.
};

}  // namespace

Graph randomGraph(unsigned seed) { return Generator(seed).run(); }

std::vector<Tensor> randomInputs(const Graph& graph, std::span<const int64_t> symbols, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<Tensor> inputs;
  for (const Port& port : graph.inputs()) {
    const Type& type = graph[port.node].type;
    Tensor& tensor = inputs.emplace_back();
    for (const Size& size : type.shape) tensor.shape.push_back(size.evaluate(symbols));
    tensor.elements.resize(product(type.shape).evaluate(symbols));
    for (Scalar& element : tensor.elements) {
      const auto draw = static_cast<int64_t>(random() % 2001);
      element = isFloat(type.dtype)
                    ? Scalar::ofReal(type.dtype, static_cast<double>(draw - 1000) / 1000)
                    : Scalar::ofInteger(type.dtype, type.dtype == DType::Bool ? draw % 3 : draw % 23 - 3);
    }
  }
  return inputs;
}

std::string difference(const Outputs& got, const Outputs& wanted, double tolerance) {
  if (!got || !wanted) return got.has_value() == wanted.has_value() ? "" : "only one has a result";
  for (size_t output = 0; output < wanted->size(); ++output) {
    const Tensor& ours = got->at(output);
    const Tensor& theirs = wanted->at(output);
    if (ours.shape != theirs.shape) return fmt::format("output {} has another shape", output);
    double largest = 1;
    for (const Scalar& element : theirs.elements) {
      if (std::isfinite(element.real)) largest = std::max(largest, std::fabs(element.real));
    }
    for (size_t i = 0; i < theirs.elements.size(); ++i) {
      const Scalar a = ours.elements[i];
      const Scalar b = theirs.elements[i];
      const bool close = a.real == b.real || (std::isnan(a.real) && std::isnan(b.real)) ||
                         std::fabs(a.real - b.real) <= tolerance * largest;
      if (a.integer != b.integer || !close) {
        return fmt::format("output {} element {} is {}/{}, not {}/{}", output, i, a.real, a.integer, b.real, b.integer);
      }
    }
  }
  return "";
}

}  // namespace sol::ir
