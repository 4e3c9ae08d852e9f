#include <cmath>

#include "ir/library/control.h"
#include "ir/library/integers.h"
#include "plugins/frameworks/common/operators/elementwise.h"
#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {
namespace {

// Before opset 7, `axis` names the first operand's dimension at which the second one's dimensions start.
Call& aligned(Call& c) {
  if (c.version >= 7 || !c.has("axis")) return c;
  Shape shape = c.raw(1).shape();
  const int rank = c.raw(0).rank() - c.axis("axis", c.raw(0).rank(), 0);
  require(rank >= c.raw(1).rank(), "its second input has too many dimensions");
  shape.resize(rank, 1);
  c.operands[1] = reshape(c.raw(1), shape);
  return c;
}

Value modulo(Call& c) {
  const auto [a, b] = c.pair();
  if (c.flag("fmod")) return binary(Op::Rem, a, b);
  const Value rest = floorRemainder(a, b);
  return isFloat(a.dtype()) ? select(equal(rest, 0), copySign(rest, b), rest) : rest;
}

Value clip(Call& c) {
  const Value x = c[0];
  const auto bound = [&](const char* name, size_t operand, Op op) {
    if (c.given(operand)) return reshape(c[operand], {});
    return c.has(name) ? c.scalar(name, 0, x) : constant(c.graph, {x.dtype(), {}}, identityOf(op, x.dtype()));
  };
  return limited(x, bound("min", 1, Op::Max), bound("max", 2, Op::Min));
}

Value gemm(Call& c) {
  const auto scaled = [&](Value x, double factor) {
    return factor == 1 ? x : isFloat(x.dtype()) ? x * factor : cast(cast(x, DType::F64) * factor, x.dtype());
  };
  // Opset 29 gives a vector a meaning of its own. Before that, ONNX Runtime takes it for one row.
  if (c.version < 29 && c.raw(0).rank() == 1) c.operands[0] = withAxis(c.raw(0), 0);
  const Value result = scaled(transposedMatmul(c, "transA", "transB"), c.real("alpha", 1));
  const double beta = c.real("beta", 1);
  return c.given(2) && beta != 0 ? c.binary(Op::Add, result, scaled(c[2], beta)) : result;
}

Value groupedMatmul(Call& c) {
  const Value weights = c.flag("transB") ? transpose(c[1], 1, 2) : c[1];
  const Value index = checkedIndex(c[2], weights.shape()[0], false);
  const Value result = take(matmul(c.sizes, unsqueezed(c[0], {1, 2}), lookUp(weights, 0, index)), 2, 0);
  return c.given(3) ? c.binary(Op::Add, result, lookUp(c[3], 0, index)) : result;
}

// Gaussian elimination with partial pivoting, as a scan over the columns of all matrices at once.
Value determinant(Call& c) {
  const Value x = c[0];
  require(x.rank() >= 2, "it needs at least two dimensions");
  const Size size = x.shape().back();
  c.sizes.requireEqual(x.shape()[x.rank() - 2], size);
  const Size count = product(leading(x));
  const auto eliminate = [&](ir::Region& body, const ir::Values& states, const ir::Values& counter) {
    const Value matrices = states[0];
    const Value step = reshape(counter[0], {1});
    const Value row = ramp(body.graph(), size, 1, 3);
    const Value best = placeOfExtreme(select(less(row, step), -1, abs(lookUp(matrices, 2, step))), 1, true);
    const Value pivotRow = gather(matrices, coordinatesAlong(broadcast(best, {count, 1, size}), 1));
    const Value pivot = lookUp(pivotRow, 2, step);
    const Value swapped = select(equal(row, best), lookUp(matrices, 1, step), matrices);
    const Value factors = lookUp(swapped, 2, step) / select(equal(pivot, 0), 1, pivot);
    return ir::Values{swapped - select(less(step, row), factors, 0) * pivotRow,
                      states[1] * select(equal(best, step), pivot, -pivot)};
  };
  const Value ones = broadcast(number(x, 1), {count, 1, 1});
  if (size == 0) return reshape(ones, leading(x));
  const ir::Values ends = ir::scan({reshape(x, {count, size, size}), ones}, {ramp(c.graph, size)}, false, eliminate);
  return reshape(ends[1], leading(x));
}

// Of [batch, heads, ...]. Each head of `shared` serves a run of consecutive heads of `x`.
Value matmulByHeads(Call& c, Value x, Value shared) {
  const int64_t heads = c.sizes.fix(x.shape()[1]);
  const int64_t fewer = c.sizes.fix(shared.shape()[1]);
  require(fewer > 0 && heads % fewer == 0, "its key and value heads do not divide its query heads");
  return matmul(c.sizes, x, repeated(cast(shared, x.dtype()), 1, heads / fewer));
}

// The reader puts FlexAttention's softmax and its modifying graphs between this matmul and the next.
Value flexScores(Call& c) {
  c.narrows = false;
  require(c[0].rank() == 4 && c[1].rank() == 4, "its query and key need four dimensions");
  const Value scale = c.has("scale") ? c.scalar("scale", 1, c[0]) : 1 / sqrt(c.count(c[0].shape()[3], c[0].dtype()));
  return cast(matmulByHeads(c, c[0], transpose(c[1], 2, 3)) * scale, c.dtype("precision", c[0].dtype()));
}

Value flexValues(Call& c) {
  c.narrows = false;
  require(c[0].rank() == 4 && c[1].rank() == 4, "its probabilities and its value need four dimensions");
  return cast(matmulByHeads(c, c[0], c[1]), c.raw(1).dtype());
}

}  // namespace

void addArithmetic(Operators& table) {
  for (const auto& [names, op] : {std::pair("Add Sum", Op::Add),
                                  {"Sub", Op::Sub},
                                  {"Mul", Op::Mul},
                                  {"Max", Op::Max},
                                  {"Min", Op::Min},
                                  {"And BitwiseAnd", Op::And},
                                  {"Or BitwiseOr", Op::Or},
                                  {"Xor BitwiseXor", Op::Xor},
                                  {"Equal", Op::Equal},
                                  {"Less", Op::Less},
                                  {"LessOrEqual", Op::LessEqual}})
    table.define(names, [op](Call& c) { return folded(aligned(c), op); });
  table.define("Mean", [](Call& c) { return folded(c, Op::Add) / static_cast<double>(c.operands.size()); });
  table.define("Div", [](Call& c) {
    aligned(c);
    return quotient(c, c[0], c[1]);
  });
  table.define("Mod", modulo);
  table.define("Pow", [](Call& c) { return power(c, c[0], c[1]); }, {.wants = {1}});
  table.define("BitShift", [](Call& c) {
    return c.binary(c.choice("direction", "LEFT RIGHT") == "LEFT" ? Op::ShiftLeft : Op::ShiftRight, c[0], c[1]);
  });
  table.define("Where", [](Call& c) { return c.sizes.elementwise(Op::Select, c.all()); });
  table.define("Clip", clip);
  table.define("ai.onnx.ml::Binarizer", [](Call& c) {
    const Value x = isFloat(c[0].dtype()) ? c[0] : cast(c[0], DType::F64);
    return cast(less(c.real("threshold", 0), x), c[0].dtype());
  });

  addElementwise(table, &Names::onnx);
  table.unary("Log", carefulLog);
  table.define("IsInf", [](Call& c) {
    const auto finds = [&](const char* name, double value) {
      return equal(c[0], value) & scalarOf(c.graph, DType::Bool, c.flag(name, true) ? 1 : 0);
    };
    return finds("detect_positive", HUGE_VAL) | finds("detect_negative", -HUGE_VAL);
  });

  table.define("MatMul", [](Call& c) { return matmul(c.sizes, c[0], c[1]); });
  table.define("Gemm", gemm);
  table.define("GroupedMatMul", groupedMatmul);
  table.define("FlexAttentionScores", flexScores);
  table.define("FlexAttentionValues", flexValues);
  table.define("Det", determinant);
  table.define("Einsum", [](Call& c) { return einsum(c.sizes, c.text("equation"), c.all()); });
}

}  // namespace sol::onnx
