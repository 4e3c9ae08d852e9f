#include <cmath>

#include "plugins/frameworks/common/operators/elementwise.h"
#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {
namespace {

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
    table.define(names, [op](Call& c) { return folded(c, op); });
  table.define("Mean", [](Call& c) { return folded(c, Op::Add) / static_cast<double>(c.operands.size()); });
  table.define("Div", [](Call& c) { return quotient(c, c[0], c[1]); });
  table.define("Mod", modulo);
  table.define("Pow", [](Call& c) { return power(c, c[0], c[1]); }, {.wants = {1}});
  table.define("BitShift", [](Call& c) {
    return c.binary(c.choice("direction", "LEFT RIGHT") == "LEFT" ? Op::ShiftLeft : Op::ShiftRight, c[0], c[1]);
  });
  table.define("Where", [](Call& c) { return c.sizes.elementwise(Op::Select, c.all()); });
  table.define("Clip", clip);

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
  table.define("Einsum", [](Call& c) { return einsum(c.sizes, c.text("equation"), c.all()); });
}

}  // namespace sol::onnx
