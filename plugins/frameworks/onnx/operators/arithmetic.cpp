#include <cmath>

#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {
namespace {

Value fold(Call& c, Op op) {
  Value result = c[0];
  for (size_t i = 1; i < c.operands.size(); ++i) result = c.binary(op, result, c[i]);
  return result;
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
  const auto operand = [&](size_t i, const char* name) {
    return c.flag(name) ? transpose(c[i], c[i].rank() - 2, c[i].rank() - 1) : c[i];
  };
  const auto scaled = [&](Value x, double factor) {
    return factor == 1 ? x : isFloat(x.dtype()) ? x * factor : cast(cast(x, DType::F64) * factor, x.dtype());
  };
  const Value result = scaled(matmul(c.sizes, operand(0, "transA"), operand(1, "transB")), c.real("alpha", 1));
  const double beta = c.real("beta", 1);
  return c.given(2) && beta != 0 ? c.binary(Op::Add, result, scaled(c[2], beta)) : result;
}

Value groupedProduct(Call& c) {
  const Value weights = c.flag("transB") ? transpose(c[1], 1, 2) : c[1];
  const Value index = checkedIndex(c, c[2], weights.shape()[0], false);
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
    table.define(names, [op](Call& c) { return fold(c, op); });
  table.define("Mean", [](Call& c) { return fold(c, Op::Add) / static_cast<double>(c.operands.size()); });
  table.define("Div", [](Call& c) { return quotient(c, c[0], c[1]); });
  table.define("Mod", modulo);
  table.define("Pow", [](Call& c) { return power(c, c[0], c[1]); }, {.wants = {1}});
  table.binary("Greater", [](Value a, Value b) { return less(b, a); });
  table.binary("GreaterOrEqual", [](Value a, Value b) { return lessEqual(b, a); });
  table.define("BitShift", [](Call& c) {
    return c.binary(c.choice("direction", "LEFT RIGHT") == "LEFT" ? Op::ShiftLeft : Op::ShiftRight, c[0], c[1]);
  });
  table.define("Where", [](Call& c) { return c.sizes.elementwise(Op::Select, c.all()); });
  table.define("Clip", clip);

  table.unary("Neg", [](Value x) { return -x; });
  table.unary("Not BitwiseNot", [](Value x) { return ~x; });
  table.unary("Reciprocal", [](Value x) { return 1 / x; });
  table.unary("Erf", [](Value x) { return make(Op::Erf, {x}); });
  table.unary("Atan", [](Value x) { return make(Op::Atan, {x}); });
  using Function = Value (*)(Value);
  for (const auto& [name, function] : std::initializer_list<std::pair<const char*, Function>>{
           {"Abs", ir::abs},     {"Sign", sign},      {"Floor", ir::floor}, {"Ceil", ceiling},    {"Round", rounded},
           {"Sqrt", ir::sqrt},   {"Exp", ir::exp},    {"Expm1", ir::expm1}, {"Log", carefulLog},  {"Log1p", ir::log1p},
           {"Sin", sine},        {"Cos", cosine},     {"Tan", tangent},     {"Asin", ir::asin},   {"Acos", ir::acos},
           {"Sinh", ir::sinh},   {"Cosh", ir::cosh},  {"Tanh", ir::tanh},   {"Asinh", ir::asinh}, {"Acosh", ir::acosh},
           {"Atanh", ir::atanh}, {"IsNaN", ir::isNan}})
    table.unary(name, function);
  table.define("IsInf", [](Call& c) {
    const auto finds = [&](const char* name, double value) {
      return equal(c[0], value) & scalarOf(c.graph, DType::Bool, c.flag(name, true) ? 1 : 0);
    };
    return finds("detect_positive", HUGE_VAL) | finds("detect_negative", -HUGE_VAL);
  });

  table.define("MatMul", [](Call& c) { return matmul(c.sizes, c[0], c[1]); });
  table.define("Gemm", gemm);
  table.define("GroupedMatMul", groupedProduct);
  table.define("Einsum", [](Call& c) { return einsum(c.sizes, c.text("equation"), c.all()); });
}

}  // namespace sol::onnx
