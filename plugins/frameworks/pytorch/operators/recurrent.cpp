#include <utility>

#include "plugins/frameworks/common/operators/recurrence.h"
#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

// The next state, from the two halves of the gates' sums. A state is [batch, hidden], and an LSTM's has its cell after
// that, in the same dimension.
using Cell = Value (*)(Value fromInput, Value fromState, Value state);

Value gate(Value sums, int number, int of) {
  const Size width = sums.shape()[1] / of;
  return slice(sums, 1, width * number, width);
}

constexpr auto kKinds = std::to_array<std::pair<const char*, Cell>>({
    {"rnn_tanh", [](Value a, Value b, Value) { return tanh(a + b); }},
    {"rnn_relu", [](Value a, Value b, Value) { return make(Op::Relu, {a + b}); }},
    {"gru",
     [](Value a, Value b, Value state) {
       const Value candidate = tanh(gate(a, 2, 3) + sigmoid(gate(a, 0, 3) + gate(b, 0, 3)) * gate(b, 2, 3));
       return (state - candidate) * sigmoid(gate(a, 1, 3) + gate(b, 1, 3)) + candidate;
     }},
    {"lstm",
     [](Value a, Value b, Value state) {
       const auto sum = [&](int number) { return gate(a, number, 4) + gate(b, number, 4); };
       const Size width = a.shape()[1] / 4;
       const Value cell =
           sigmoid(sum(1)) * slice(state, 1, state.shape()[1] - width, width) + sigmoid(sum(0)) * tanh(sum(2));
       return ir::concat({sigmoid(sum(3)) * tanh(cell), cell}, 1);
     }},
});

Value times(Value x, Value weight) { return make(Op::Matmul, {x, transpose(weight, 0, 1)}); }

// `weights` are the state's matrix and bias, and maybe an LSTM's projection.
Value step(Cell cell, Value state, Value fromInput, const std::vector<Value>& weights) {
  const Value next = cell(fromInput, times(slice(state, 1, 0, weights[0].shape()[1]), weights[0]) + weights[1], state);
  return weights.size() == 2 ? next : ir::concat({times(gate(next, 0, 2), weights[2]), gate(next, 1, 2)}, 1);
}

// The hidden state and any cell, joined along their last dimension. `weight` is the state's matrix.
Value joinedState(Call& c, const Size& batch, Value weight) {
  const std::vector<Value> parts = c.tensors("hx");
  for (size_t i = 0; i < parts.size(); ++i) {
    const Shape& shape = parts[i].shape();
    c.sizes.requireEqual(shape.at(shape.size() - 2), batch);
    c.sizes.requireEqual(shape.front(), parts[0].shape().front());
    c.sizes.requireEqual(shape.back(), i == 0 ? weight.shape().at(1) : weight.shape().at(0) / 4);
  }
  return concat(parts, parts.at(0).rank() - 1);
}

void appendSplit(Call& c, Value joined, Results& results) {
  Size start = 0;
  for (const Value part : c.tensors("hx")) {
    results.push_back(slice(joined, joined.rank() - 1, start, part.shape().back()));
    start = start + part.shape().back();
  }
}

Results layers(Call& c, Cell cell) {
  require(!c.has("batch_sizes"), "packed sequences are not supported");
  require(!c.flag("train") || c.literal("dropout") == 0, "its dropout draws random numbers");
  c.ignore("dropout");
  const bool batchFirst = c.flag("batch_first");
  const bool biased = c.flag("has_biases");
  const int directions = c.flag("bidirectional") ? 2 : 1;
  const int64_t count = c.integer("num_layers", 1) * directions;
  Value x = batchFirst ? transpose(c.promoted("input"), 0, 1) : c.promoted("input");
  const std::vector<Value> parameters = c.tensors("params");
  const Value firsts = joinedState(c, x.shape().at(1), parameters.at(1));
  c.sizes.requireEqual(firsts.shape().at(0), count);
  const int64_t each = std::ssize(parameters) / std::max<int64_t>(count, 1);
  require(count > 0 && each >= (biased ? 4 : 2), "a layer lacks some of its parameters");
  std::vector<Value> outputs;
  std::vector<Value> lasts;
  for (int64_t i = 0; i < count; ++i) {
    const auto own = std::span(parameters).subspan(i * each, each);
    std::vector weights{own[1], biased ? own[3] : number(x, 0)};
    if (each % 2 != 0) weights.push_back(own.back());
    const auto inOrder = [&](Value sequence) { return i % directions == 0 ? sequence : flip(sequence, 0); };
    const Value fromInput = matmul(c.sizes, inOrder(x), transpose(own[0], 0, 1));
    const Value states =
        scanRows(take(firsts, 0, i), biased ? fromInput + own[2] : fromInput, weights, std::bind_front(step, cell));
    lasts.push_back(slice(states, 0, x.shape()[0] - 1, 1));
    outputs.push_back(inOrder(slice(states, 2, 0, own[1].shape()[1])));
    if (std::ssize(outputs) == directions) x = concat(std::exchange(outputs, {}), 2);
  }
  Results results = batchFirst ? transpose(x, 0, 1) : x;
  appendSplit(c, concat(lasts, 0), results);
  return results;
}

Results oneStep(Call& c, Cell cell) {
  const Value fromInput = linear(c, c.promoted("input"), "w_ih", "b_ih");
  const Value state = joinedState(c, fromInput.shape().at(0), c.promoted("w_hh"));
  Results results;
  appendSplit(c, step(cell, state, fromInput, {c.promoted("w_hh"), c.promoted("b_hh", 0)}), results);
  return results;
}

}  // namespace

void addRecurrent(Operators& table) {
  for (const auto& [name, cell] : kKinds) {
    table.define(name, [cell](Call& c) { return layers(c, cell); });
    table.define(fmt::format("{}_cell", name), [cell](Call& c) { return oneStep(c, cell); });
  }
}

}  // namespace sol::pytorch
