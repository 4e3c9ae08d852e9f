#include "plugins/frameworks/common/operators/matmuls.h"

#include <algorithm>

#include "ir/core/verifier.h"
#include "ir/library/layers.h"

namespace sol::frontend {
namespace {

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

Labelled contract(Sizes& sizes, Labelled a, Labelled b, const std::string& needed, const Product& multiply) {
  a = a.keeping(needed + b.labels);
  b = b.keeping(needed + a.labels);
  const auto isNeeded = [&](char label) { return needed.find(label) != std::string::npos; };
  const std::string batch = a.those([&](char label) { return b.has(label) && isNeeded(label); });
  const std::string summed = a.those([&](char label) { return b.has(label) && !isNeeded(label); });
  const std::string rows = a.those([&](char label) { return !b.has(label); });
  const std::string columns = b.those([&](char label) { return !a.has(label); });
  Shape shape = sizes.commonShape({a.sizesOf(batch), b.sizesOf(batch)});
  const Shape inner = sizes.commonShape({a.sizesOf(summed), b.sizesOf(summed)});
  const auto matrix = [&](const Labelled& x, const std::string& own) {
    Shape whole = shape;
    Shape merged = shape;
    for (const Shape& part : {x.sizesOf(own), inner}) {
      whole.insert(whole.end(), part.begin(), part.end());
      merged.push_back(product(part));
    }
    return reshape(broadcast(x.arranged(batch + own + summed), whole), merged);
  };
  const Value turned = swapLastAxes(matrix(b, columns));
  const Value result = summed.empty() ? matrix(a, rows) * turned : matmul(sizes, matrix(a, rows), turned, multiply);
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

// Each letter once.
Labelled diagonalOf(Sizes& sizes, const Labelled& x) {
  std::string labels;
  for (const char label : x.labels) labels += std::string(labels.find(label) == std::string::npos ? 1 : 0, label);
  if (labels == x.labels) return x;
  const Shape shape = x.sizesOf(labels);
  std::vector<Value> coordinates;
  for (size_t i = 0; i < x.labels.size(); ++i) {
    const auto axis = static_cast<int>(labels.find(x.labels[i]));
    sizes.requireEqual(x.value.shape()[i], shape[axis]);
    coordinates.push_back(iota(*x.value.graph, shape, axis));
  }
  return {gather(x.value, coordinates), labels};
}

}  // namespace

Value withLeading(Value x, Shape shape) {
  require(x.rank() >= 2, "it needs matrices");
  shape.insert(shape.end(), x.shape().end() - 2, x.shape().end());
  return broadcast(x, shape);
}

Value matmul(Sizes& sizes, Value a, Value b, const Product& multiply) {
  Value left = a.rank() == 1 ? reshape(a, {1, a.shape()[0]}) : a;
  Value right = b.rank() == 1 ? reshape(b, {b.shape()[0], 1}) : b;
  sizes.requireEqual(left.shape().at(left.rank() - 1), right.shape().at(right.rank() - 2));
  if (right.rank() > 2) {
    const Shape batch = sizes.commonShape({leading(left), leading(right)});
    left = withLeading(left, batch);
    right = withLeading(right, batch);
  }
  const int last = left.rank() - 1;
  const bool isDot = a.rank() == 1 && b.rank() == 1;
  const auto contracted = [&] { return multiply ? multiply(left, right) : make(Op::Matmul, {left, right}); };
  const Value result =
      isFloat(a.dtype()) && !isDot
          ? contracted()
          : take(reduce(Op::ReduceSum, withAxis(left, last + 1) * withAxis(right, right.rank() - 2), {last}), last, 0);
  Shape shape = result.shape();
  if (a.rank() == 1) shape.erase(shape.end() - 2);
  if (b.rank() == 1) shape.pop_back();
  return reshape(result, shape);
}

Value transposedMatmul(Call& c, const char* first, const char* second) {
  const auto operand = [&](size_t i, const char* name) { return c.flag(name) ? swapLastAxes(c[i]) : c[i]; };
  return matmul(c.sizes, operand(0, first), operand(1, second));
}

Value einsum(Sizes& sizes, std::string equation, const std::vector<Value>& tensors, const Product& multiply) {
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  std::string rest = equation.substr(0, arrow) + ",";
  std::vector<Labelled> operands;
  std::multiset<char> all;
  for (const Value x : tensors) {
    const std::string labels = spelledOut(rest.substr(0, rest.find(',')), x.rank());
    rest.erase(0, rest.find(',') + 1);
    require(std::ssize(labels) == x.rank(), "an operand has another number of dimensions than subscripts");
    operands.push_back(diagonalOf(sizes, {x, labels}));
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
    result = contract(sizes, result, operands[i], needed, multiply);
  }
  require(std::ranges::all_of(output, [&](char label) { return result.has(label); }), "an output subscript is unknown");
  return result.keeping(output).arranged(output);
}

}  // namespace sol::frontend
