// Cases for updates in place, kernels with several outputs, loops and branches, selections, and masked attention.
#include <cmath>

#include "conformance/edges.h"
#include "conformance/networks.h"
#include "conformance/suite.h"
#include "ir/library/arrays.h"
#include "ir/library/control.h"
#include "ir/library/functions.h"

namespace sol::conformance {
namespace {

using namespace ir;
using Cases = std::vector<Case>;
using In = const Values&;

Size rows() { return Size::symbol(0); }
Size columns() { return Size::symbol(1); }
Value times(Value a, Value b) { return make(Op::Matmul, {a, b}); }

// The first `aliased` inputs may share their memory with the outputs of the same numbers.
Graph plainNetwork(const std::vector<Shape>& shapes, const Formula& formula, int aliased = 0) {
  Graph graph;
  const Values inputs = mapped(shapes, [&](const Shape& shape) { return addInput(graph, DType::F32, shape); });
  std::ranges::for_each(formula(inputs), addOutput);
  for (int i = 0; i < aliased; ++i) graph.setAlias(i, i);
  return graph;
}

void addUpdates(Cases& cases) {
  const auto add = [&](const std::string& name, const Formula& formula) {
    const std::vector<Shape> shapes{{rows(), 9, columns()}, {rows(), 1, columns()}, {columns(), columns()}};
    cases.push_back({"updates/" + name, [=] { return plainNetwork(shapes, formula, 1); }, {{1, 1}, {2, 5}, {3, 37}}});
  };
  const auto row = [](Value x, int64_t step) { return slice(x, 1, step, 1); };
  const auto set = [](Value x, int64_t step, Value part) { return update(x, part, {0, step, 0}); };
  add("one-row", [=](In in) { return Values{set(in[0], 4, exp(in[1]))}; });
  add("whole", [=](In in) { return Values{in[0] * 0.9 + in[1], reduce(Op::ReduceSum, in[0], {1})}; });
  add("old-value-is-read-later", [=](In in) { return Values{set(in[0], 2, in[1]), tanh(in[0])}; });
  add("shift", [=](In in) { return Values{set(in[0], 1, slice(in[0], 1, 0, 8))}; });
  add("mirror", [=](In in) { return Values{flip(in[0], 1) + in[0]}; });
  add("swap", [=](In in) { return Values{set(set(in[0], 0, row(in[0], 8)), 8, row(in[0], 0))}; });
  add("of-a-matmul", [=](In in) { return Values{set(in[0], 3, times(row(in[0], 3), in[2]) + row(in[0], 3))}; });
  add("chain", [=](In in) {
    Value x = in[0];
    for (int64_t step = 1; step < 9; ++step) x = set(x, step, tanh(row(x, step - 1) + row(x, step)));
    return Values{x};
  });
  add("fill", [=](In in) {
    Value x = broadcast(number(in[0], 2), in[0].shape());
    Value state = in[1];
    for (int64_t step = 0; step < 7; ++step) x = set(x, step, state = tanh(times(state, in[2])));
    return Values{x + in[0]};
  });
  for (const Op op : {Op::ScatterSet, Op::ScatterSum}) {
    add(std::string(infoOf(op).name), [=](In in) {
      const Value index = broadcast(cast(abs(in[1]) * 8, DType::I64), in[1].shape());
      const Value x = scatter(op, in[0], in[1], coordinatesAlong(index, 1));
      return Values{x, times(x, in[2])};
    });
  }
  const auto unbound = [] {
    return withGradients(networkOf(DType::F32, {{rows(), 20, 6}}, [](In in) {
      Value state = take(in[0], 1, 0);
      for (int64_t step = 1; step < 20; ++step) state = tanh(state + take(in[0], 1, step));
      return Values{state};
    }));
  };
  cases.push_back({"updates/gradient-of-slices", unbound, {{1}, {4}}});
}

void addGroups(Cases& cases) {
  const std::vector<std::vector<int64_t>> sizes{{1, 1}, {5, 1100}, {300, 3}, {37, 70}};
  const Shape shape{rows(), columns()};
  const auto add = [&](const std::string& name, const std::vector<Shape>& shapes, const Formula& formula) {
    cases.push_back({"groups/" + name, [=] { return plainNetwork(shapes, formula); }, sizes});
  };
  add("siblings", {shape, shape}, [](In in) {
    const Value sum = in[0] + in[1];
    return Values{sum, exp(sum), less(sum, in[0]), cast(tanh(sum), DType::F64)};
  });
  add("matmul", {shape, {columns(), 24}}, [](In in) {
    const Value product = times(in[0], in[1]);
    return Values{product, make(Op::Gelu, {product})};
  });
  for (const int64_t width : {5, 64, 1100}) {
    const std::vector<Shape> shapes{{rows(), width}, {rows(), width}, {width}};
    const auto norm = [](In in) {
      const Value sum = in[0] + in[1];
      const Value centred = sum - mean(sum, {1});
      const Value scale = 1 / sqrt(mean(centred * centred, {1}) + 0.1);
      return Values{sum, centred * scale * in[2], scale};
    };
    const auto layer = [](In in) {
      return Values{make(Op::Normalize, {in[0] + in[1], number(in[0], 0.1)}, {1}) * in[2]};
    };
    cases.push_back({fmt::format("groups/norm-{}", width), [=] { return plainNetwork(shapes, norm); }, {{1}, {37}}});
    cases.push_back({fmt::format("groups/norm-gradient-{}", width),
                     [=] { return withGradients(networkOf(DType::F32, shapes, layer)); },
                     {{1}, {37}}});
  }
}

// Of (first state, sequence, weights): two states, of which one is stacked.
Values recurrence(In in, bool reverses) {
  return scan({in[0], in[0] * 0.5}, {in[1]}, reverses, [&](Region& body, In states, In items) {
    const Value weights = body.capture(in[2]) * 0.25;
    const Value gates = times(items[0], weights) + times(states[0], weights);
    const Value cell = states[1] * make(Op::Sigmoid, {gates}) + tanh(gates);
    return Values{tanh(cell), cell, tanh(cell)};
  });
}

// Doubles `x` until its sum has passed a limit, and writes each step's sum to a row of a table.
Values doubling(Value x, Value table) {
  Graph& graph = *x.graph;
  Region body;
  const Value step = body.addInput({DType::I64, {}});
  const Value next = body.addInput(x.node().type) * 2 + 1;
  const Value total = reduce(Op::ReduceSum, next, axesBetween(0, next.rank()));
  const Value written =
      scatter(Op::ScatterSet, body.addInput(table.node().type), reshape(total, {1}), {reshape(step, {1})});
  const Value enters = less(0, extent(graph, x.shape().front() - 1));
  return addWhile(enters, {extent(graph, 0), x, table}, body,
                  {less(reshape(total, {}), 5000), step + 1, next, written});
}

void addLoops(Cases& cases) {
  const std::vector<Shape> shapes{{columns(), 19}, {rows(), columns(), 19}, {19, 19}};
  const std::vector<std::vector<int64_t>> sizes{{1, 1}, {2, 3}, {7, 5}};
  for (const bool reverses : {false, true}) {
    const auto formula = [=](In in) { return recurrence(in, reverses); };
    const std::string name = reverses ? "loops/backwards" : "loops/forwards";
    cases.push_back({name,
                     [=] { return plainNetwork(shapes, formula); },
                     sizes,
                     {.frozen = reverses ? std::set{2} : std::set<int>()}});
    cases.push_back({name + "-gradient", [=] { return withGradients(networkOf(DType::F32, shapes, formula)); }, sizes});
  }
  const auto add = [&](const std::string& name, const Formula& formula) {
    cases.push_back({"loops/" + name, [=] { return plainNetwork(shapes, formula); }, sizes});
  };
  add("no-steps", [](In in) { return recurrence({in[0], slice(in[1], 0, 1, rows() - 1), in[2]}, false); });
  add("states-change-places", [](In in) {
    return scan({in[0], exp(in[0]), -in[0]}, {in[1]}, false, [](Region&, In states, In items) {
      return Values{states[1], states[2], states[0] + items[0], states[0]};
    });
  });
  add("nested", [](In in) {
    return scan({in[0]}, {in[1]}, true, [&](Region& body, In states, In items) {
      const Values inner = recurrence({states[0], broadcast(items[0], {3, columns(), 19}), body.capture(in[2])}, false);
      return Values{inner[1], inner[2]};
    });
  });
  add("while", [](In in) { return doubling(abs(in[0]), take(in[2], 0, 0)); });
  const auto branch = [](In in) {
    Region then;
    Region otherwise;
    const Value product = times(then.capture(in[0]), then.capture(in[2]));
    const Value total = reduce(Op::ReduceSum, otherwise.capture(in[1]), {0});
    const Value condition = equal(extent(*in[0].graph, rows() % 2), 0);
    return addIf(condition, then, {tanh(product), then.capture(in[0])}, otherwise,
                 {take(total, 0, 0), exp(otherwise.capture(in[0]))});
  };
  add("branch", branch);
  cases.push_back(
      {"loops/branch-gradient", [=] { return withGradients(networkOf(DType::F32, shapes, branch)); }, sizes});
}

void addSelections(Cases& cases) {
  for (const DType dtype : {DType::F32, DType::I8, DType::I64}) {
    const auto graph = [=] {
      Graph made;
      const Value x = addInput(made, dtype, matrix());
      const Value ranks = ramp(made, 3, 1, 2) * extent(made, (columns() - 1) / 2);
      addOutput(rankedPositions(x, 1, ranks));
      addOutput(rankedPositions(x, 0, reshape(extent(made, rows() / 2), {1, 1})));
      for (const bool descending : {false, true}) addOutput(sortedPositions(x, 1, descending, columns() / 9 + 1));
      return made;
    };
    cases.push_back({fmt::format("selections/{}", nameOf(dtype)), graph, {{1, 1}, {70, 3}, {2, 1500}}});
  }
}

void addMasks(Cases& cases) {
  using Mask = std::function<Value(Value query, Value key)>;
  const std::vector<std::pair<std::string, Mask>> masks{
      {"window", [](Value query, Value key) { return lessEqual(key, query * 4) & less(query * 4 - 50, key); }},
      {"padding", [](Value query, Value key) { return less(key + query * 0, 70); }},
      {"holes", [](Value query, Value key) { return less(binary(Op::Rem, key + query * 7, 90), query - 2); }}};
  const std::vector<Shape> shapes{{2, rows(), 8}, {1, columns(), 8}, {1, columns(), 12}};
  for (const auto& [name, sees] : masks) {
    const auto formula = [sees = sees](In in) {
      Graph& graph = *in[0].graph;
      const Shape square{rows(), columns()};
      const Value bias = select(sees(iota(graph, square, 0), iota(graph, square, 1)), number(in[0], 0), -HUGE_VAL);
      const auto shared = [](Value x) { return broadcast(x, {2, columns(), x.shape().back()}); };
      return Values{make(Op::Attention, {in[0], shared(in[1]), shared(in[2]), number(in[0], 0.5),
                                         broadcast(bias, {2, rows(), columns()})})};
    };
    const std::vector<std::vector<int64_t>> sizes{{1, 1}, {5, 131}, {70, 200}};
    cases.push_back({"masks/" + name, [=] { return plainNetwork(shapes, formula); }, sizes});
    cases.push_back(
        {"masks/" + name + "-gradient", [=] { return withGradients(networkOf(DType::F32, shapes, formula)); }, sizes});
  }
  const auto decoding = [](In in) {
    const auto shared = [](Value x) { return broadcast(x, {rows(), 4, columns(), 8}); };
    const Value bias = broadcast(select(less(in[3], 0.3), number(in[0], 0), -HUGE_VAL), {rows(), 4, 1, columns()});
    return Values{make(Op::Attention, {in[0], shared(in[1]), shared(in[2]), number(in[0], 0.5), bias})};
  };
  const Shape keys{rows(), 1, columns(), 8};
  cases.push_back({"masks/grouped-heads",
                   [=] { return plainNetwork({{rows(), 4, 1, 8}, keys, keys, {columns()}}, decoding); },
                   {{1, 1}, {3, 150}}});
}

}  // namespace

void addStructureCases(Cases& cases) {
  for (const auto add : {addUpdates, addGroups, addLoops, addSelections, addMasks}) add(cases);
}

}  // namespace sol::conformance
