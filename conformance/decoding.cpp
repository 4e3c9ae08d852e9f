// What a language model's token takes: attention for a few queries, and the Hadamard transform.
#include <cmath>

#include "conformance/convolutions.h"
#include "conformance/suite.h"
#include "ir/library/functions.h"
#include "ir/library/integers.h"

namespace sol::conformance {
namespace {

using namespace ir;
using Cases = std::vector<Case>;

// Two heads of keys, each shared by some of queries. Odd seeds have a variable number of queries.
Graph fewQueries(unsigned seed) {
  Draws draws(seed + 400);
  const Size queries = seed % 2 == 0 ? Size(draws.of({1, 1, 2})) : Size::symbol(1);
  const Size keys = Size::symbol(0);
  const int64_t sharing = draws.of({1, 3, 5});
  Graph graph;
  const auto cached = [&](int64_t width) {
    Value x = addInput(graph,
                       seed % 3 == 0   ? DType::I8
                       : seed % 3 == 1 ? DType::F32
                                       : DType::BF16,
                       {2, 1, keys, width});
    if (seed % 3 == 0) x = dequantize(x, addInput(graph, DType::F32, {2, 1, keys, 1}) / 100, std::nullopt);
    return broadcast(cast(x, DType::F32), {2, sharing, keys, width});
  };
  const int64_t width = draws.of({5, 16, 40});
  const Value key = cached(width);
  const Value value = cached(draws.of({8, 24, 80}));
  const Value query = addInput(graph, DType::F32, {2, sharing, queries, width});
  Value bias = addInput(graph, DType::F32, {queries, keys});
  if (seed % 4 > 1) {  // Only the middle of the keys shows, so of one key none does.
    const Value place = iota(graph, {queries, keys}, 1) * 4;
    bias = select(less(place, extent(graph, keys * 3)) & lessEqual(extent(graph, keys), place), bias, -HUGE_VAL);
  }
  addOutput(addInput(graph, DType::Bool, {Size::symbol(1)}));
  addOutput(make(Op::Attention, {query, key, value, number(query, 0.3), broadcast(bias, {2, sharing, queries, keys})}));
  return graph;
}

}  // namespace

void addDecodingCases(Cases& cases) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    cases.push_back(
        {fmt::format("decoding/attention-{}", seed), [=] { return fewQueries(seed); }, {{1, 1}, {37, 13}, {530, 2}}});
  }
  for (const int64_t length : {2, 16, 64}) {
    const auto graph = [=] {
      Graph made;
      const Value rotated = make(Op::Hadamard, {tanh(addInput(made, DType::F32, {Size::symbol(0), 3, length}))}, {2});
      addOutput(rotated / (reduce(Op::ReduceMax, abs(rotated), {2}) + 1));
      addOutput(make(Op::Hadamard, {addInput(made, DType::F32, {length, 5})}, {0}));
      return made;
    };
    cases.push_back({fmt::format("decoding/hadamard-{}", length), graph, {{1}, {7}}});
  }
}

}  // namespace sol::conformance
