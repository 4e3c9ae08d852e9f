// Recurrent layers as scans. Each input projection is one matmul before its scan.
#include <utility>

#include "ir/library/control.h"
#include "plugins/frameworks/pytorch/operators/packing.h"
#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

using ir::Values;

struct Cell {
  const char* name;
  // The next states, from the two halves of the gates' sums. The states are the hidden one, and an LSTM's cell.
  Values (*next)(Value fromInput, Value fromState, const Values& states);
  // Whether it only needs the sum of the two halves, so that both biases can be added before the scan.
  bool addsHalves = true;
};

Value gate(Value sums, int number, int of) {
  const Size width = sums.shape()[1] / of;
  return slice(sums, 1, width * number, width);
}

constexpr auto kCells = std::to_array<Cell>({
    {"rnn_tanh", [](Value a, Value b, const Values&) { return Values{tanh(a + b)}; }},
    {"rnn_relu", [](Value a, Value b, const Values&) { return Values{make(Op::Relu, {a + b})}; }},
    {"gru",
     [](Value a, Value b, const Values& states) {
       const Value candidate = tanh(gate(a, 2, 3) + sigmoid(gate(a, 0, 3) + gate(b, 0, 3)) * gate(b, 2, 3));
       return Values{(states[0] - candidate) * sigmoid(gate(a, 1, 3) + gate(b, 1, 3)) + candidate};
     },
     false},
    {"lstm",
     [](Value a, Value b, const Values& states) {
       const auto sum = [&](int number) { return gate(a + b, number, 4); };
       const Value cell = sigmoid(sum(1)) * states.at(1) + sigmoid(sum(0)) * tanh(sum(2));
       return Values{sigmoid(sum(3)) * tanh(cell), cell};
     }},
});

Value times(Value x, Value weight) { return make(Op::Matmul, {x, transpose(weight, 0, 1)}); }

// The hidden state and any cell. `weight` is the state's matrix.
Values firstStates(Call& c, const Size& batch, Value weight) {
  const Values states = c.tensors("hx");
  for (size_t i = 0; i < states.size(); ++i) {
    const Shape& shape = states[i].shape();
    c.sizes.requireEqual(shape.at(shape.size() - 2), batch);
    c.sizes.requireEqual(shape.front(), states[0].shape().front());
    c.sizes.requireEqual(shape.back(), i == 0 ? weight.shape().at(1) : weight.shape().at(0) / 4);
  }
  return states;
}

// One direction of one layer: the last states, and then the hidden state of each step. `parameters` are the two
// matrices, any two biases, and any projection. `active` is [steps, batch, 1], and false where a sequence has ended.
Values runLayer(Call& c, const Cell& cell, Value x, std::optional<Value> active, const Values& firsts,
                std::span<const Value> parameters, bool reverses) {
  const bool biased = parameters.size() >= 4;
  Values sequences{matmul(c.sizes, x, transpose(parameters[0], 0, 1))};
  if (biased) sequences[0] = sequences[0] + (cell.addsHalves ? parameters[2] + parameters[3] : parameters[2]);
  if (active) sequences.push_back(*active);
  return ir::scan(firsts, sequences, reverses, [&](ir::Region& body, const Values& states, const Values& rows) {
    Value fromState = times(states[0], body.capture(parameters[1]));
    if (biased && !cell.addsHalves) fromState = fromState + body.capture(parameters[3]);
    Values next = cell.next(rows[0], fromState, states);
    if (parameters.size() % 2 != 0) next[0] = times(next[0], body.capture(parameters.back()));
    for (size_t i = 0; active && i < next.size(); ++i) next[i] = select(rows[1], next[i], states[i]);
    next.push_back(next[0]);
    return next;
  });
}

// The output of the last layer, time first, and then the last states.
Results runLayers(Call& c, const Cell& cell, Value x, std::optional<Value> active) {
  require(!c.flag("train") || c.literal("dropout") == 0, "its dropout draws random numbers");
  c.ignore("dropout");
  const int directions = c.flag("bidirectional") ? 2 : 1;
  const int64_t count = c.integer("num_layers", 1) * directions;
  const Values parameters = c.tensors("params");
  const Values firsts = firstStates(c, x.shape().at(1), parameters.at(1));
  c.sizes.requireEqual(firsts.at(0).shape().at(0), count);
  const int64_t each = std::ssize(parameters) / std::max<int64_t>(count, 1);
  require(count > 0 && each / 2 == (c.flag("has_biases") ? 2 : 1), "a layer lacks some of its parameters");
  Values outputs;
  std::vector<Values> lasts(firsts.size());
  for (int64_t i = 0; i < count; ++i) {
    const Values own = mapped(firsts, [&](Value first) { return take(first, 0, i); });
    const Values results =
        runLayer(c, cell, x, active, own, std::span(parameters).subspan(i * each, each), i % directions != 0);
    for (size_t state = 0; state < lasts.size(); ++state) lasts[state].push_back(withAxis(results[state], 0));
    outputs.push_back(results.back());
    if (std::ssize(outputs) == directions) x = concat(std::exchange(outputs, {}), 2);
  }
  Results results = x;
  for (const Values& state : lasts) results.push_back(concat(state, 0));
  return results;
}

Results layers(Call& c, const Cell& cell) {
  if (c.has("batch_sizes")) {
    const Value x = c.promoted("data");
    const Packing packing(c.tensor("batch_sizes"), x.shape().at(0), c.tensors("hx").at(0).shape().at(1));
    Results results = runLayers(c, cell, packing.padded(c, x, number(x, 0)), packing.active(3));
    results[0] = packing.packed(results[0]);
    return results;
  }
  const auto timeFirst = [&](Value x) { return c.flag("batch_first") ? transpose(x, 0, 1) : x; };
  Results results = runLayers(c, cell, timeFirst(c.promoted("input")), std::nullopt);
  results[0] = timeFirst(results[0]);
  return results;
}

Results oneStep(Call& c, const Cell& cell) {
  const Value fromInput = linear(c, c.promoted("input"), "w_ih", "b_ih");
  const Values states = firstStates(c, fromInput.shape().at(0), c.promoted("w_hh"));
  const Value fromState = times(states.at(0), c.promoted("w_hh")) + c.promoted("b_hh", 0);
  Results results;
  for (const Value state : cell.next(fromInput, fromState, states)) results.push_back(state);
  return results;
}

}  // namespace

void addRecurrent(Operators& table) {
  for (const Cell& cell : kCells) {
    table.define(cell.name, [&cell](Call& c) { return layers(c, cell); });
    table.define(fmt::format("{}_cell", cell.name), [&cell](Call& c) { return oneStep(c, cell); });
  }
}

}  // namespace sol::pytorch
