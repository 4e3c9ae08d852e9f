// Matrix products.
#include <algorithm>

#include "ir/verifier.h"
#include "plugins/frameworks/pytorch/operators/products.h"
#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

// beta * self + alpha * product. A beta of 0 ignores even NaN.
Value addTo(Call& c, Value product) {
  if (c.has("alpha")) product = product * c.promoted("alpha");
  const Value x =
      c.has("beta") ? select(equal(c.promoted("beta"), 0), 0, c.promoted() * c.promoted("beta")) : c.promoted();
  return c.elementwise(Op::Add, {product, x});
}

Value outer(Value a, Value b) { return binary(a.dtype() == DType::Bool ? Op::And : Op::Mul, withAxis(a, 1), b); }

// For each position, how many of the rising `ends` lie at or before it.
Value groupOf(Value positions, Value ends) {
  return take(reduce(Op::ReduceSum, cast(lessEqual(ends, withAxis(positions, 1)), DType::I64), {1}), 1, 0);
}

// The rows of "self" come in groups that end at "offs", and each group has a matrix of its own. To fix the sizes, each
// group is cut into tiles of equal height. Tiles of half an average group waste a third of the work at most.
Value groupedProduct(Call& c) {
  const Value x = c.promoted();
  const Value weights = c.promoted("mat2");
  require(x.rank() == 2 && weights.rank() == 3, "only groups of rows are supported");
  c.ignore("out_dtype");
  ir::Graph& graph = c.graph;
  const Size& rows = x.shape()[0];
  const int64_t groups = c.sizes.fix(weights.shape()[0]);
  const Size height = max(rows / (2 * std::max<int64_t>(groups, 1)), 1);
  const Value step = extent(graph, height);
  const Value ends = c.view(cast(c.tensor("offs"), DType::I64), {groups});
  const Value starts = padAxis(ends, 0, 1, groups, number(ends, 0));
  c.check(lessEqual(starts, ends) & lessEqual(ends, extent(graph, rows)));

  const Value tiles = (ends - starts + step - 1) / step;
  const Value tileEnds = make(Op::ScanSum, {tiles}, {0});
  const Value firstTiles = tileEnds - tiles;
  const Value tile = ramp(graph, min(rows, rows / height + groups));
  const Value owner = groupOf(tile, tileEnds);
  const Value firstRow = lookUp(starts, 0, owner) + (tile - lookUp(firstTiles, 0, owner)) * step;
  const Value products =
      matmul(c, lookUp(x, 0, withAxis(firstRow, 1) + ramp(graph, height)), lookUp(weights, 0, owner));

  const Value row = ramp(graph, rows);
  const Value group = groupOf(row, ends);
  const Value within = row - lookUp(starts, 0, group);
  const std::vector place{lookUp(firstTiles, 0, group) + within / step, binary(Op::Rem, within, step)};
  const Value found = gather(products, coordinatesInPlaceOf(products.shape(), 0, place));
  return select(withAxis(less(group, static_cast<double>(groups)), 1), found, 0);
}

// A tensor with a letter for each dimension.
struct Labelled {
  Value value;
  std::string labels;

  bool has(char label) const { return labels.find(label) != std::string::npos; }
  Shape sizesOf(const std::string& wanted) const { return pick(value.shape(), axesOf(wanted)); }
  Value arranged(const std::string& order) const { return permute(value, axesOf(order)); }

  Axes axesOf(const std::string& wanted) const {
    Axes axes;
    for (const char label : wanted) axes.push_back(static_cast<int>(labels.find(label)));
    return axes;
  }

  std::string those(const std::function<bool(char)>& test) const {
    std::string found;
    std::ranges::copy_if(labels, std::back_inserter(found), test);
    return found;
  }

  // Sums over the dimensions that are not in `needed`.
  Labelled keeping(const std::string& needed) const {
    const auto isNeeded = [&](char label) { return needed.find(label) != std::string::npos; };
    const Axes gone = axesOf(those(std::not_fn(isNeeded)));
    return {gone.empty() ? value : withoutAxes(reduce(Op::ReduceSum, value, gone), gone), those(isNeeded)};
  }
};

Labelled contract(Call& c, Labelled a, Labelled b, const std::string& needed) {
  a = a.keeping(needed + b.labels);
  b = b.keeping(needed + a.labels);
  const auto isNeeded = [&](char label) { return needed.find(label) != std::string::npos; };
  const std::string batch = a.those([&](char label) { return b.has(label) && isNeeded(label); });
  const std::string summed = a.those([&](char label) { return b.has(label) && !isNeeded(label); });
  const std::string rows = a.those([&](char label) { return !b.has(label); });
  const std::string columns = b.those([&](char label) { return !a.has(label); });
  Shape shape = c.commonShape({a.sizesOf(batch), b.sizesOf(batch)});
  const Shape inner = c.commonShape({a.sizesOf(summed), b.sizesOf(summed)});
  const auto matrix = [&](const Labelled& x, const std::string& own) {
    Shape whole = shape;
    Shape merged = shape;
    for (const Shape& part : {x.sizesOf(own), inner}) {
      whole.insert(whole.end(), part.begin(), part.end());
      merged.push_back(product(part));
    }
    return reshape(broadcast(x.arranged(batch + own + summed), whole), merged);
  };
  const Value right = matrix(b, columns);
  const Value turned = transpose(right, right.rank() - 2, right.rank() - 1);
  const Value result = summed.empty() ? matrix(a, rows) * turned : matmul(c, matrix(a, rows), turned);
  for (const Shape& part : {a.sizesOf(rows), b.sizesOf(columns)}) shape.insert(shape.end(), part.begin(), part.end());
  return {reshape(result, shape), batch + rows + columns};
}

// The dimensions of an ellipsis get the characters from 1 up, from right to left.
std::string spelledOut(std::string labels, int rank) {
  const size_t dots = labels.find("...");
  if (dots == std::string::npos) return labels;
  labels.erase(dots, 3);
  for (int i = 1; std::ssize(labels) < rank; ++i) labels.insert(dots, 1, static_cast<char>(i));
  return labels;
}

Value einsum(Call& c) {
  c.ignore("path");
  std::string equation = c.text("equation", "");
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  std::string rest = equation.substr(0, arrow) + ",";
  std::vector<Labelled> operands;
  std::multiset<char> all;
  for (const Value x : c.tensors("tensors")) {
    const std::string labels = spelledOut(rest.substr(0, rest.find(',')), x.rank());
    rest.erase(0, rest.find(',') + 1);
    require(std::ssize(labels) == x.rank() && std::set(labels.begin(), labels.end()).size() == labels.size(),
            "a repeated subscript is not supported");
    operands.push_back({x, labels});
    all.insert(labels.begin(), labels.end());
  }
  std::string output = arrow == std::string::npos ? "..." : equation.substr(arrow + 2);
  int unnamed = 0;
  for (const char label : std::set(all.begin(), all.end())) {
    unnamed += label <= ir::kMaxRank ? 1 : 0;
    if (arrow == std::string::npos && label > ir::kMaxRank && all.count(label) == 1) output += label;
  }
  output = spelledOut(output, static_cast<int>(output.size()) - 3 + unnamed);
  Labelled result = operands.at(0);
  for (size_t i = 1; i < operands.size(); ++i) {
    std::string needed = output;
    for (size_t later = i + 1; later < operands.size(); ++later) needed += operands[later].labels;
    result = contract(c, result, operands[i], needed);
  }
  require(std::ranges::all_of(output, [&](char label) { return result.has(label); }), "an output subscript is unknown");
  return result.keeping(output).arranged(output);
}

Value cross(Call& c) {
  const auto [a, b] = c.pair();
  const int axis = c.axis("dim", a.rank(), -1);
  c.sizes.requireEqual(a.shape().at(axis), 3);
  const auto turned = [&](Value x, int by) {
    return ir::concat({slice(x, axis, by, 3 - by), slice(x, axis, 0, by)}, axis);
  };
  return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1);
}

}  // namespace

Value withLeading(Value x, Shape shape) {
  require(x.rank() >= 2, "it needs matrices");
  shape.insert(shape.end(), x.shape().end() - 2, x.shape().end());
  return broadcast(x, shape);
}

Value matmul(Call& c, Value a, Value b) {
  Value left = a.rank() == 1 ? reshape(a, {1, a.shape()[0]}) : a;
  Value right = b.rank() == 1 ? reshape(b, {b.shape()[0], 1}) : b;
  c.sizes.requireEqual(left.shape().at(left.rank() - 1), right.shape().at(right.rank() - 2));
  if (right.rank() > 2) {
    const Shape batch = c.commonShape({leading(left), leading(right)});
    left = withLeading(left, batch);
    right = withLeading(right, batch);
  }
  const int last = left.rank() - 1;
  const Value result =
      isFloat(a.dtype())
          ? make(Op::Matmul, {left, right})
          : take(reduce(Op::ReduceSum, withAxis(left, last + 1) * withAxis(right, right.rank() - 2), {last}), last, 0);
  Shape shape = result.shape();
  if (a.rank() == 1) shape.erase(shape.end() - 2);
  if (b.rank() == 1) shape.pop_back();
  return reshape(result, shape);
}

Value linear(Call& c, Value x, const std::string& weight, const std::string& bias) {
  const Value matrix = c.promoted(weight);
  const Value result = matmul(c, x, transpose(matrix, 0, matrix.rank() - 1));
  return c.has(bias) ? c.elementwise(Op::Add, {result, c.promoted(bias)}) : result;
}

void addProducts(Operators& table) {
  define(table, "linear", [](Call& c) { return linear(c, c.promoted("input"), "weight", "bias"); });
  define(table, "matmul linalg_matmul mm bmm mv dot vdot",
         [](Call& c) { return matmul(c, c.promoted(), c.promoted(c.which({"other", "mat2", "vec", "tensor"}))); });
  define(table, "addmm addmv baddbmm", [](Call& c) {
    return addTo(
        c, matmul(c, c.promoted(c.which({"mat1", "mat", "batch1"})), c.promoted(c.which({"mat2", "vec", "batch2"}))));
  });
  define(table, "addbmm", [](Call& c) {
    return addTo(c, take(reduce(Op::ReduceSum, matmul(c, c.promoted("batch1"), c.promoted("batch2")), {0}), 0, 0));
  });
  define(table, "outer ger", [](Call& c) { return outer(c.promoted(), c.promoted("vec2")); });
  define(table, "addr", [](Call& c) { return addTo(c, outer(c.promoted("vec1"), c.promoted("vec2"))); });
  define(table, "_grouped_mm", groupedProduct);
  define(table, "einsum", einsum);
  define(table, "linalg_cross", cross);
  define(table, "bilinear", [](Call& c) {
    const Value a = c.promoted("input1");
    const std::string batch = spelledOut("...", a.rank() - 1);
    const Labelled half = contract(c, {a, batch + "i"}, {c.promoted("weight"), "oij"}, batch + "oj");
    const Value result = contract(c, half, {c.promoted("input2"), batch + "j"}, batch + "o").arranged(batch + "o");
    return c.has("bias") ? result + c.promoted("bias") : result;
  });
}

}  // namespace sol::pytorch
