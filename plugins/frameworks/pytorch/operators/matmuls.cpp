// Matmuls.
#include "plugins/frameworks/pytorch/library.h"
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

Value addProduct(Call& c) {
  const Value a = c.promoted(c.which({"mat1", "mat", "batch1"}));
  const Value b = c.promoted(c.which({"mat2", "vec", "batch2"}));
  if (!c.has("alpha") && !c.has("beta")) return biasedProduct(c, a, b, c.promoted());
  // In float16, the library's product could overflow before alpha has scaled it.
  return addTo(c, matmul(c.sizes, a, b, c.stored == DType::F16 ? Product() : productOf(c)));
}

Value outer(Value a, Value b) { return binary(a.dtype() == DType::Bool ? Op::And : Op::Mul, withAxis(a, 1), b); }

// For each position, how many of the rising `ends` lie at or before it.
Value groupOf(Value positions, Value ends) {
  return take(reduce(Op::ReduceSum, cast(lessEqual(ends, withAxis(positions, 1)), DType::I64), {1}), 1, 0);
}

// The rows of "self" come in groups that end at "offs", and each group has a matrix of its own. To fix the sizes, each
// group is cut into tiles of equal height. Tiles of half an average group waste a third of the work at most.
Value groupedMatmul(Call& c) {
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
      matmul(c.sizes, lookUp(x, 0, withAxis(firstRow, 1) + ramp(graph, height)), lookUp(weights, 0, owner));

  const Value row = ramp(graph, rows);
  const Value group = groupOf(row, ends);
  const Value within = row - lookUp(starts, 0, group);
  const std::vector place{lookUp(firstTiles, 0, group) + within / step, binary(Op::Rem, within, step)};
  const Value found = gather(products, coordinatesInPlaceOf(products.shape(), 0, place));
  return select(withAxis(less(group, static_cast<double>(groups)), 1), found, 0);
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

Value linear(Call& c, Value x, const std::string& weight, const std::string& bias) {
  const Value matrix = c.promoted(weight);
  const Value turned = transpose(matrix, 0, matrix.rank() - 1);
  return c.has(bias) ? biasedProduct(c, x, turned, c.promoted(bias)) : matmul(c.sizes, x, turned, productOf(c));
}

void addMatmuls(Operators& table) {
  table.define("linear", [](Call& c) { return linear(c, c.promoted("input"), "weight", "bias"); });
  table.define("matmul linalg_matmul mm bmm mv dot vdot", [](Call& c) {
    return matmul(c.sizes, c.promoted(), c.promoted(c.which({"other", "mat2", "vec", "tensor"})), productOf(c));
  });
  table.define("addmm addmv baddbmm", addProduct);
  table.define("addbmm", [](Call& c) {
    return addTo(c,
                 take(reduce(Op::ReduceSum, matmul(c.sizes, c.promoted("batch1"), c.promoted("batch2")), {0}), 0, 0));
  });
  table.define("outer ger", [](Call& c) { return outer(c.promoted(), c.promoted("vec2")); });
  table.define("addr", [](Call& c) { return addTo(c, outer(c.promoted("vec1"), c.promoted("vec2"))); });
  table.define("_grouped_mm", groupedMatmul);
  table.define("einsum", [](Call& c) {
    c.ignore("path");
    return einsum(c.sizes, c.text("equation", ""), c.tensors("tensors"), productOf(c));
  });
  table.define("linalg_cross", cross);
  table.define("bilinear", [](Call& c) {
    const Value result =
        einsum(c.sizes, "...i,oij,...j->...o", {c.promoted("input1"), c.promoted("weight"), c.promoted("input2")});
    return c.has("bias") ? result + c.promoted("bias") : result;
  });
}

}  // namespace sol::pytorch
