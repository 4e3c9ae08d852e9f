// Cases for the kernels that a training step spends its time in, between its contractions.
#include "conformance/edges.h"
#include "conformance/networks.h"
#include "conformance/suite.h"
#include "ir/library/arrays.h"
#include "ir/library/layers.h"
#include "ir/passes/passes.h"

namespace sol::conformance {
namespace {

using namespace ir;
using Cases = std::vector<Case>;

Size rows() { return Size::symbol(0); }

Value addImages(Graph& graph, DType dtype, int64_t channels) {
  return cast(Value{&graph, graph.addInput({dtype, {rows(), channels, 5, 7}}, Axes{0, 2, 3, 1})}, DType::F32);
}

// Batch norm's statistics, far from 0, and the two sums of its gradient with an output for each element.
Graph columns(DType dtype, int64_t channels) {
  Graph graph;
  const Axes axes{0, 2, 3};
  const Value x = addImages(graph, dtype, channels);
  const Value slope = addImages(graph, dtype, channels);
  const Moments moments = momentsOf(x + 30, axes);
  const Value masked = cast(select(less(x, 0), 0, slope + slope * x), dtype);
  graph.addOutput(masked.id, Axes{0, 2, 3, 1});
  for (const Value each : {moments.mean, moments.variance, reduce(Op::ReduceSum, cast(masked, DType::F32) * x, axes)})
    addOutput(each);
  addOutput(reshape(reduce(Op::ReduceSum, slope, axes), {channels}));
  return graph;
}

// A sum, and its layer norm with the statistics.
Graph normedSum(int64_t width) {
  Graph graph;
  const Value sum =
      addInput(graph, DType::F32, {rows(), width}) + cast(addInput(graph, DType::BF16, {rows(), width}), DType::F32);
  addOutput(sum);
  addOutput(cast(make(Op::Normalize, {sum, number(sum, 0.1)}, {1}), DType::BF16));
  addOutput(momentsOf(sum, {1}).mean);
  return graph;
}

// Over rows of an odd length that start at whole vectors, as a padded vocabulary's do.
Graph logSumOfExponentials(int64_t classes) {
  Graph graph;
  const Value x = cast(slice(addInput(graph, DType::BF16, {rows(), classes + 7}), 1, 0, classes), DType::F32) * 8;
  const Value largest = reduce(Op::ReduceMax, x, {1});
  addOutput(largest);
  addOutput(make(Op::Log, {reduce(Op::ReduceSum, make(Op::Exp, {x - largest}), {1})}));
  return graph;
}

Graph gradientOf(const std::vector<Shape>& shapes, const Formula& formula) {
  return rewrite(differentiate(networkOf(DType::F32, shapes, formula), {.simt = true}).graph, keepNode);
}

Graph embeddingGradient(int64_t tokens) {
  return gradientOf({{tokens, 24}, {rows(), 24}}, [=](const Values& in) {
    return Values{lookUp(in[0], 0, scattered(*in[0].graph, {rows()}, tokens)) * in[1]};
  });
}

Graph poolGradient(const Window& window) {
  return gradientOf({{rows(), 9, 10, 8}},
                    [=](const Values& in) { return Values{pool(Op::PoolMax, permute(in[0], {0, 3, 1, 2}), window)}; });
}

// The sizes of an adaptive pool's bins, which are differences of quotients that a compiler knows to be small.
Graph binSizes() {
  Graph graph;
  const Value starts = ramp(graph, 3) * 7;
  addOutput(addInput(graph, DType::F32, {3}) * cast((starts + 9) / 3 - starts / 3, DType::F32));
  return graph;
}

}  // namespace

void addTrainingCases(Cases& cases) {
  cases.push_back({"training/bins", binSizes});
  for (const auto& [dtype, channels] :
       {std::pair(DType::BF16, 24), std::pair(DType::F16, 264), std::pair(DType::F32, 5)}) {
    cases.push_back({fmt::format("training/columns-{}", nameOf(dtype)),
                     [dtype = dtype, channels = channels] { return columns(dtype, channels); },
                     {{1}, {channels > 100 ? 5 : 41}}});
  }
  for (const int64_t width : {40, 777})
    cases.push_back({fmt::format("training/norm-{}", width), [=] { return normedSum(width); }, {{1}, {11}}});
  for (const int64_t classes : {17, 9001})
    cases.push_back(
        {fmt::format("training/classes-{}", classes), [=] { return logSumOfExponentials(classes); }, {{3}}});
  for (const int64_t tokens : {2, 50})
    cases.push_back(
        {fmt::format("training/embedding-{}", tokens), [=] { return embeddingGradient(tokens); }, {{5}, {333}}});
  for (int number = 0;
       const Window& window : {Window{{3, 3}, {2, 2}, {1, 1}, {1, 1}}, Window{{2, 3}, {3, 1}, {1, 1}, {0, 0}}})
    cases.push_back({fmt::format("training/pool-{}", number++), [=] { return poolGradient(window); }, {{2}}});
}

}  // namespace sol::conformance
