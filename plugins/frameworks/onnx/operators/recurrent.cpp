// Recurrent layers as scans. The states are the hidden one and an LSTM's cell, each [batch, hidden].
#include "ir/library/control.h"
#include "plugins/frameworks/onnx/table.h"
#include "support/text/ascii.h"

namespace sol::onnx {
namespace {

using ir::Values;
using Activation = std::function<Value(Value)>;

// The operands.
enum : uint8_t { kInput, kWeights, kRecurrence, kBias, kLengths, kHidden, kCell, kPeepholes };

// Those of all directions. Each takes from the lists of parameters what it needs.
std::vector<Activation> activationsOf(Call& c, const std::vector<std::string>& usual, int directions) {
  std::vector<std::string> names = c.texts("activations");
  for (int i = 0; i < directions && !c.has("activations"); ++i) names.insert(names.end(), usual.begin(), usual.end());
  std::array parameters{c.reals("activation_alpha"), c.reals("activation_beta")};
  const auto next = [&](int list, double fallback) {
    std::vector<double>& left = parameters.at(list);
    const double value = left.empty() ? fallback : left.front();
    if (!left.empty()) left.erase(left.begin());
    return value;
  };
  std::vector<Activation> found;
  for (std::string name : names) {
    name = lowered(name);
    const std::map<std::string, Value (*)(Value)> plain{
        {"sigmoid", ir::sigmoid}, {"tanh", ir::tanh}, {"relu", relu}, {"softsign", softsign}, {"softplus", softplus}};
    Activation f;
    if (plain.contains(name)) f = plain.at(name);
    if (name == "leakyrelu") f = [a = next(0, 0.01)](Value x) { return select(less(0, x), x, x * a); };
    if (name == "thresholdedrelu") f = [a = next(0, 1)](Value x) { return select(less(a, x), x, 0); };
    if (name == "elu") f = [a = next(0, 1)](Value x) { return elu(x, number(x, a)); };
    if (name == "affine") f = [a = next(0, 1), b = next(1, 0)](Value x) { return x * a + b; };
    if (name == "scaledtanh") f = [a = next(0, 1), b = next(1, 1)](Value x) { return tanh(x * b) * a; };
    if (name == "hardsigmoid")
      f = [a = next(0, 0.2), b = next(1, 0.5)](Value x) { return smaller(larger(x * a + b, 0), 1); };
    if (!f) fail(SOL_UNSUPPORTED, "its activation \"{:.40}\" is not supported", name);
    if (const double most = c.real("clip", 0); most > 0)
      f = [f, most](Value x) { return f(smaller(larger(x, -most), most)); };
    found.push_back(std::move(f));
  }
  require(found.size() >= usual.size() * directions, "it has too few activations");
  return found;
}

// One direction's step. The weights are the state's matrix, its bias, and an LSTM's peepholes.
struct Cell {
  Value gate(Value x, int number, int axis = 1) const { return slice(x, axis, width * number, width); }

  Values operator()(const Values& states, Value fromInput, const Values& weights) const {
    const Value hidden = states[0];
    const auto times = [](Value x, Value matrix) { return make(Op::Matmul, {x, transpose(matrix, 0, 1)}); };
    const Value fromState = times(hidden, weights[0]) + weights[1];
    const auto sum = [&](int number) { return gate(fromInput + fromState, number); };
    if (gates == 1) return {f[0](sum(0))};
    if (gates == 3) {
      const auto opening = [&](int number) { return f[0](gate(fromInput, number) + gate(fromState, number)); };
      const Value kept = resetsLast ? opening(1) * gate(fromState, 2)
                                    : times(opening(1) * hidden, gate(weights[0], 2, 0)) + gate(weights[1], 2, 0);
      return {(1 - opening(0)) * f[1](gate(fromInput, 2) + kept) + opening(0) * hidden};
    }
    const auto opening = [&](int number, Value cell) {
      return f[0](weights.size() > 2 ? sum(number) + gate(weights[2], number, 0) * cell : sum(number));
    };
    const Value before = states[1];
    const Value in = opening(0, before);
    const Value cell = (coupled ? 1 - in : opening(2, before)) * before + in * f[1](sum(3));
    return {opening(1, cell) * f[2](cell), cell};
  }

  Size width;
  int gates;
  std::span<const Activation> f;
  bool resetsLast;
  bool coupled;
};

// The last states, and then the hidden state of each step.
Values runOne(Call& c, const Cell& cell, Value x, const Values& firsts, int direction, bool backwards) {
  const auto own = [&](size_t operand) { return take(c[operand], 0, direction); };
  const Size sums = cell.width * cell.gates;
  const Value biases = c.given(kBias) ? own(kBias) : broadcast(number(x, 0), {sums * 2});
  Values weights{own(kRecurrence), slice(biases, 0, sums, sums)};
  if (c.given(kPeepholes)) weights.push_back(own(kPeepholes));
  Values sequences{c.binary(Op::Add, matmul(c.sizes, x, transpose(own(kWeights), 0, 1)), slice(biases, 0, 0, sums))};
  const Size& length = x.shape()[0];
  // Past the end of a sequence, its states stay as they are.
  const bool ragged = c.given(kLengths);
  if (ragged) {
    const Value lengths = c.sizes.view(checkedIndex(c[kLengths], length + 1, false), {x.shape()[1], 1});
    sequences.push_back(less(ramp(c.graph, length, 0, 3), lengths));
  }
  Values results =
      ir::scan(firsts, sequences, backwards, [&](ir::Region& body, const Values& states, const Values& rows) {
        Values next = cell(states, rows[0], mapped(weights, [&](Value weight) { return body.capture(weight); }));
        for (size_t i = 0; ragged && i < next.size(); ++i) next[i] = select(rows[1], next[i], states[i]);
        next.push_back(next[0]);
        return next;
      });
  for (size_t i = 0; ragged && i < results.size(); ++i)
    results[i] = select(i < firsts.size() ? take(sequences[1], 0, 0) : sequences[1], results[i], 0);
  return results;
}

Results layer(Call& c, int gates, const std::vector<std::string>& usual) {
  c.ignore({"hidden_size"});
  const std::string direction = c.choice("direction", "forward reverse bidirectional");
  const int directions = direction == "bidirectional" ? 2 : 1;
  const bool batchFirst = c.flag("layout");
  const auto timeFirst = [&](Value x) { return batchFirst ? transpose(x, 0, 1) : x; };
  const Value x = timeFirst(c[kInput]);
  require(x.rank() == 3 && c.sizes.less(0, x.shape()[0]), "it needs a sequence of matrices that is not empty");
  const Size width = c.sizes.fix(c[kRecurrence].shape().back());
  const auto initial = [&](size_t i) {
    return c.sizes.expand(c.given(i) ? timeFirst(c[i]) : number(x, 0), {directions, x.shape()[1], width});
  };
  Values firsts{initial(kHidden)};
  if (gates == 4) firsts.push_back(initial(kCell));
  const std::vector<Activation> all = activationsOf(c, usual, directions);
  Values outputs;
  std::vector<Values> lasts(firsts.size());
  for (int i = 0; i < directions; ++i) {
    const Cell cell{width, gates, std::span(all).subspan(i * usual.size()), c.flag("linear_before_reset"),
                    c.flag("input_forget")};
    const Values own = mapped(firsts, [&](Value first) { return take(first, 0, i); });
    const Values results = runOne(c, cell, x, own, i, i == 1 || direction == "reverse");
    outputs.push_back(withAxis(results.back(), 1));
    for (size_t state = 0; state < lasts.size(); ++state) lasts[state].push_back(withAxis(results[state], 0));
  }
  Results results = batchFirst ? permute(concat(outputs, 1), {2, 0, 1, 3}) : concat(outputs, 1);
  for (const Values& state : lasts) results.push_back(timeFirst(concat(state, 0)));
  return results;
}

}  // namespace

void addRecurrent(Operators& table) {
  table.define("RNN", [](Call& c) { return layer(c, 1, {"Tanh"}); });
  table.define("GRU", [](Call& c) { return layer(c, 3, {"Sigmoid", "Tanh"}); });
  table.define("LSTM", [](Call& c) { return layer(c, 4, {"Sigmoid", "Tanh", "Tanh"}); });
}

}  // namespace sol::onnx
