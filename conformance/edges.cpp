#include "conformance/edges.h"

#include <cmath>
#include <random>

#include "ir/library/arrays.h"

namespace sol::ir {
namespace {

constexpr auto kEdgeSizes =
    std::to_array<double>({// Zero, and the subnormal and smallest normal numbers.
                           0.0, 0x1p-1074, 0x3p-1074, 0x1p-1022, 0x1p-149, 0x3p-149, 0x1p-126, 0x1p-24,
                           // Fractions, ties and small integers.
                           0.1, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0,
                           // Near the ends of the dtypes' ranges, and where floats have no fraction left.
                           127.9, 255.0, 65504.0, 0x1p23 + 1, 0x1p31, 0x1p32 - 256, 0x1p52 + 1, 0x1.8p63,
                           0x1.fffffep127, 0x1.fffffffffffffp1023, HUGE_VAL, NAN});

bool takes(Op op, DType dtype) { return dtype != DType::Bool || infoOf(op).domain == Domain::Any; }

}  // namespace

double toleranceOf(const Graph& graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].type.dtype == DType::F32) return 2e-5;
  }
  return 1e-13;
}

std::vector<DType> allDTypes() { return mapped(kDTypes, &DTypeInfo::dtype); }

Value addInput(Graph& graph, DType dtype, const Shape& shape) {
  return {&graph, graph.addInput({dtype, shape}, axesBetween(0, static_cast<int>(shape.size())))};
}

void addOutput(Value value) { value.graph->addOutput(value.id, axesBetween(0, value.rank())); }

std::vector<Scalar> edgeValues(DType dtype) {
  std::set<Scalar> values;
  if (isFloat(dtype)) {
    for (const double size : kEdgeSizes) {
      values.insert({Scalar::ofReal(dtype, size), Scalar::ofReal(dtype, -size)});
    }
    return {values.begin(), values.end()};
  }
  for (const int bit : {0, 1, 3, 4, 5, 6, 7, 8, 15, 16, 24, 31, 32, 53, 63}) {
    const uint64_t power = uint64_t{1} << bit;
    // The last is just past a tie in float32, and becomes one if it is rounded to float64 first.
    for (const uint64_t bits : {power - 1, power, power + 1, -power, power + (power >> 24) + 1}) {
      values.insert(Scalar::ofBits(dtype, bits));
    }
  }
  return {values.begin(), values.end()};
}

Tensor vectorTensor(std::vector<Scalar> elements) { return {{std::ssize(elements)}, std::move(elements)}; }

std::vector<Tensor> allPairs(const std::vector<Scalar>& values) {
  std::vector<Scalar> first;
  std::vector<Scalar> second;
  for (const Scalar& value : values) {
    first.insert(first.end(), values.size(), value);
    second.insert(second.end(), values.begin(), values.end());
  }
  return {vectorTensor(first), vectorTensor(second)};
}

Graph arithmetic(DType dtype) {
  Graph graph;
  const Value a = addInput(graph, dtype, {Size::symbol(0)});
  const Value b = addInput(graph, dtype, {Size::symbol(0)});
  std::vector results{a + b, a - b, a * b, a / b, binary(Op::Rem, a, b), larger(a, b), smaller(a, b), -a};
  for (const Value x : {make(Op::Abs, {a}), cast(less(a, b), dtype), cast(lessEqual(a, b), dtype)})
    results.push_back(x);
  if (isFloat(dtype)) {
    for (const Op op : {Op::Floor, Op::Sqrt, Op::Trunc, Op::Round}) results.push_back(make(op, {a}));
  } else {
    for (const Op op : {Op::ShiftLeft, Op::ShiftRight}) results.push_back(binary(op, a, b));
  }
  // The results share one kernel, which compiles much sooner than one for each.
  addOutput(concat(results, 0));
  return graph;
}

Graph casts(DType from) {
  Graph graph;
  for (const DType to : allDTypes()) addOutput(cast(addInput(graph, from, {Size::symbol(0)}), to));
  return graph;
}

bool converts(Scalar value, DType from, DType to) {
  if (!isFloat(from) || isFloat(to) || to == DType::Bool) return true;
  const double end = std::ldexp(1, 8 * bytesOf(to) - (isSigned(to) ? 1 : 0));
  return std::trunc(value.real) >= (isSigned(to) ? -end : 0) && value.real < end;
}

bool computes(DType dtype) { return dtype != DType::Bool && !isHalf(dtype); }

Shape matrix() { return {Size::symbol(0), Size::symbol(1)}; }

Graph scans(DType dtype) {
  Graph graph;
  const Value x = addInput(graph, dtype, matrix());
  for (const Op op : {Op::ScanSum, Op::ScanMax, Op::ScanMin, Op::ScanProduct, Op::ReduceProduct}) {
    for (const int axis : {0, 1}) {
      if (takes(op, dtype)) addOutput(make(op, {x}, {axis}));
    }
  }
  return graph;
}

Graph sorts(DType dtype) {
  Graph graph;
  const Value x = addInput(graph, dtype, matrix());
  addOutput(sortedPositions(x, 0, false, x.shape()[0]));
  addOutput(sortedPositions(x, 1, true, x.shape()[1]));
  addOutput(sortedPositions(x, 1, false, min(x.shape()[1], 3)));
  return graph;
}

Graph scatters(DType dtype) {
  Graph graph;
  const Value x = addInput(graph, dtype, matrix());
  const Value updates = addInput(graph, dtype, matrix());
  const Value index = addInput(graph, DType::I64, matrix());
  for (const Op op : {Op::ScatterSet, Op::ScatterSum, Op::ScatterMax, Op::ScatterMin, Op::ScatterProduct}) {
    for (const int axis : {0, 1}) {
      if (takes(op, dtype)) addOutput(scatter(op, x, updates, coordinatesAlong(index, axis)));
    }
  }
  return graph;
}

Tensor edgeMatrix(DType dtype, int64_t rows, int64_t columns) {
  std::mt19937 random(rows + columns);
  const std::vector<Scalar> values = edgeValues(dtype);
  Tensor tensor{{rows, columns}, std::vector<Scalar>(rows * columns)};
  for (Scalar& element : tensor.elements) element = values[random() % values.size()];
  return tensor;
}

}  // namespace sol::ir
