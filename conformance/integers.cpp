// Contractions of quantized operands. Bytes cover their whole range, at whose ends some instructions would saturate.
#include "ir/library/integers.h"

#include "conformance/convolutions.h"
#include "conformance/suite.h"
#include "ir/library/arrays.h"
#include "ir/library/functions.h"
#include "ir/library/layers.h"

namespace sol::conformance {
namespace {

using namespace ir;
using Cases = std::vector<Case>;

Size rows() { return Size::symbol(0); }

// In runs of either extreme, and of anything.
void fillBytes(const Graph& graph, std::vector<Tensor>& inputs) {
  std::mt19937 random(inputs.front().elements.size());
  for (size_t position = 0; position < inputs.size(); ++position) {
    const DType dtype = graph[graph.inputs()[position].node].type.dtype;
    if (dtype != DType::U8 && dtype != DType::I8) continue;
    const int lowest = dtype == DType::I8 ? INT8_MIN : 0;
    unsigned run = 0;
    for (size_t i = 0; Scalar& element : inputs[position].elements) {
      if (i++ % 8 == 0) run = random() % 4;
      const auto step = static_cast<int64_t>(run < 2 ? run * UINT8_MAX : random() % 256);
      element = Scalar::ofInteger(dtype, lowest + step);
    }
  }
}

void add(Cases& cases, Case which) {
  which.prepare = [graph = which.graph](std::vector<Tensor>& inputs) { fillBytes(graph(), inputs); };
  cases.push_back(std::move(which));
}

DType byteOf(unsigned bit) { return bit % 2 == 0 ? DType::U8 : DType::I8; }

void addMatmuls(Cases& cases) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    const auto graph = [=] {
      Draws draws(seed);
      const int64_t depth = std::array{7, 1030, 1, 64, 130}.at(seed % 5);
      const int64_t columns = draws.of({1, 16, 37, 80});
      const bool isBatched = seed % 4 == 2;
      Graph made;
      const Value a = addInput(made, byteOf(seed / 3), {2, rows(), depth});
      const Value b =
          seed % 3 == 0 && !isBatched
              ? swapLastAxes(addInput(made, byteOf(seed / 2 + 1), {columns, depth}))
              : addInput(made, byteOf(seed / 2 + 1), isBatched ? Shape{2, depth, columns} : Shape{depth, columns});
      const Value zeros = addInput(made, b.dtype(), {columns});
      const Value zero = addInput(made, a.dtype(), {});
      addOutput(integerMatmul({a, zero}, {b, seed % 3 == 1 ? std::nullopt : std::optional(zeros)}));
      return made;
    };
    add(cases, {fmt::format("integers/matmul-{}", seed),
                graph,
                {{1}, {19}},
                {.frozen = seed % 2 == 1 ? std::set{1, 2} : std::set<int>()}});
  }
}

void addConvolutions(Cases& cases) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    const auto graph = [=] {
      Draws draws(seed + 200);
      Layer layer = draws.layer(draws.of({1, 2, 2, 2, 3}));
      if (seed % 5 == 4) std::tie(layer.groups, layer.channels, layer.features) = std::tuple(21, 1, 1);
      layer.dtype = DType::F32;
      const Graph floats = layer.graph();
      NodeId id = 0;
      while (floats[id].op != Op::Conv) ++id;
      Graph made;
      const auto bytes = [&](size_t position, DType dtype) {
        const Port& port = floats.inputs()[position];
        return Value{&made, made.addInput({dtype, floats[port.node].type.shape}, port.order)};
      };
      const Value x = bytes(0, byteOf(seed / 4));
      const Value weights = bytes(1, byteOf(seed / 6 + 1));
      const Value zeros = along(addInput(made, weights.dtype(), {weights.shape()[0]}), 0, weights.rank());
      const Centred filters{weights, seed % 3 == 0 ? std::optional(zeros) : std::nullopt};
      const Value sums =
          integerConvolution({x, addInput(made, x.dtype(), {})}, filters, floats[id].attributes, floats[id].type.shape);
      addOutput(cast(sums, DType::I32));
      addOutput(addInput(made, DType::Bool, {rows(), Size::symbol(1)}));
      return made;
    };
    add(cases, {fmt::format("integers/convolution-{}", seed),
                graph,
                {{1, 1}, {2, 11}},
                {.frozen = seed % 2 == 1 ? std::set{1, 2} : std::set<int>()}});
  }
}

// Frozen weights, by an input that is either floats or bytes.
void addDequantized(Cases& cases) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    const auto graph = [=] {
      Draws draws(seed + 300);
      const bool hasNibbles = seed % 3 != 0;
      const int64_t group = draws.of({32, 32, 64});
      const int64_t depth = draws.of({1, 3, 5}) * group - (seed % 2 == 0 ? draws.of({0, 9}) : 0);
      const int64_t groups = ceilDiv(Size(depth), group).constant();
      const int64_t columns = draws.of({5, 32, 70});
      Graph made;
      const auto nibbles = [&](const Shape& shape) { return binary(Op::And, addInput(made, DType::U8, shape), 15); };
      const Value codes = hasNibbles ? nibbles({columns, depth}) : addInput(made, DType::I8, {columns, depth});
      const Value scales = addInput(made, DType::F32, {columns, hasNibbles ? groups : 1});
      const Value zeros = nibbles(scales.shape());
      const Value zero = seed % 4 == 1 ? zeros : number(zeros, GroupedMatmulView::kMiddle);
      const Value weights =
          hasNibbles ? dequantizeGroups(codes, scales, zero, 1, group, 4) : dequantize(codes, scales, std::nullopt);
      Value x = addInput(made, seed % 2 == 0 ? DType::F32 : DType::I8, {rows(), depth});
      if (seed % 2 == 1) {
        const Value own = addInput(made, DType::F32, {rows(), hasNibbles ? groups : 1});
        x = hasNibbles ? dequantizeGroups(x, own, std::nullopt, 1, group) : dequantize(x, own, std::nullopt);
      }
      addOutput(make(Op::Relu, {make(Op::Matmul, {x, swapLastAxes(weights)}) + addInput(made, DType::F32, {columns})}));
      return made;
    };
    add(cases, {fmt::format("integers/dequantized-{}", seed), graph, {{1}, {3}, {45}}, {.frozen = {0, 1, 2}}});
  }
}

// Frozen weights with a scale for each group. With an odd seed, each of a batch chooses among three matrices.
void addGroups(Cases& cases) {
  for (unsigned seed = 0; seed < 8; ++seed) {
    const auto graph = [=] {
      Draws draws(seed + 500);
      const bool hasNibbles = seed % 4 == 3;
      const int64_t depth = draws.of({1, 3}) * 64;
      const int64_t columns = draws.of({5, 32, 70});
      Graph made;
      const Value bytes = addInput(made, hasNibbles ? DType::U8 : DType::I8, {3, columns, depth});
      const Value codes = hasNibbles ? binary(Op::And, bytes, 15) : bytes;
      const Value scales = addInput(made, DType::F32, {3, columns, depth / 64});
      const Value stack =
          swapLastAxes(dequantizeGroups(codes, scales, number(codes, hasNibbles ? 8 : 0), 2, 64, hasNibbles ? 4 : 0));
      const Value own = addInput(made, DType::F32, {2, rows(), depth / 64});
      const Value x = dequantizeGroups(addInput(made, DType::I8, {2, rows(), depth}), own, std::nullopt, 2, 64);
      const Value choices = cast(binary(Op::And, addInput(made, DType::U8, {2}), 3), DType::I64);
      addOutput(make(Op::Matmul, {x, seed % 2 == 1 ? lookUp(stack, 0, choices) : take(stack, 0, 1)}));
      return made;
    };
    add(cases, {fmt::format("integers/groups-{}", seed), graph, {{1}, {3}, {5}, {23}}, {.frozen = {0, 1}}});
  }
}

}  // namespace

void addIntegerCases(std::vector<Case>& cases) {
  for (const auto each : {addMatmuls, addConvolutions, addDequantized, addGroups}) each(cases);
}

}  // namespace sol::conformance
