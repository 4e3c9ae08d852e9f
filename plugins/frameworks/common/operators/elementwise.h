// The elementwise functions that several frameworks define alike, under each one's names.
#pragma once

#include <numbers>

#include "plugins/frameworks/common/operators/arithmetic.h"

namespace sol::frontend {

// What each framework calls one function. Empty if it lacks the function, or if its plugin has another translation.
struct Names {
  std::string_view pytorch;
  std::string_view onnx;
  std::string_view tensorflow;
  std::string_view numpy;
};

template <class Table>
void addElementwise(Table& table, std::string_view Names::* framework) {
  const auto unary = [&](const Names& names, Value (*function)(Value)) { table.unary(names.*framework, function); };
  unary({"abs absolute", "Abs", "Abs", "absolute fabs"}, ir::abs);
  unary({"", "Sign", "Sign", "sign"}, sign);
  unary({"neg negative", "Neg", "Neg", "negative"}, [](Value x) { return -x; });
  unary({"bitwise_not", "Not BitwiseNot", "LogicalNot Invert", "invert"}, [](Value x) { return ~x; });
  unary({"square", "", "Square", "square"}, [](Value x) { return x * x; });
  unary({"reciprocal", "Reciprocal", "Reciprocal Inv", "reciprocal"}, [](Value x) { return 1 / x; });
  unary({"", "Floor", "Floor", ""}, ir::floor);
  unary({"floor", "", "", "floor"}, [](Value x) { return roundedBy(Op::Floor, x); });
  unary({"trunc fix", "", "", "trunc"}, [](Value x) { return roundedBy(Op::Trunc, x); });
  unary({"", "Ceil", "Ceil", "ceil"}, ceiling);
  unary({"", "Round", "Round Rint", "rint"}, rounded);
  unary({"", "IsNaN", "IsNan", "isnan"}, ir::isNan);
  unary({"", "", "IsInf", "isinf"}, ir::isInfinite);
  unary({"", "", "IsFinite", "isfinite"}, isFinite);

  unary({"sqrt", "Sqrt", "Sqrt", "sqrt"}, ir::sqrt);
  unary({"rsqrt", "", "Rsqrt", ""}, [](Value x) { return 1 / sqrt(x); });
  unary({"exp", "Exp", "Exp", "exp"}, ir::exp);
  unary({"exp2", "", "", "exp2"}, [](Value x) { return ir::binary(Op::Pow, 2, x); });
  unary({"expm1 special_expm1", "Expm1", "Expm1", "expm1"}, ir::expm1);
  unary({"", "", "Log", "log"}, ir::log);
  unary({"log1p special_log1p", "Log1p", "Log1p", "log1p"}, ir::log1p);
  unary({"log2", "", "", "log2"}, [](Value x) { return logarithm(x, 2); });
  unary({"log10", "", "", "log10"}, [](Value x) { return logarithm(x, 10); });
  unary({"erf special_erf", "Erf", "Erf", ""}, [](Value x) { return make(Op::Erf, {x}); });
  unary({"erfc special_erfc", "", "Erfc", ""}, [](Value x) { return make(Op::Erfc, {x}); });
  unary({"sin", "Sin", "Sin", "sin"}, sine);
  unary({"cos", "Cos", "Cos", "cos"}, cosine);
  unary({"tan", "Tan", "Tan", "tan"}, tangent);
  unary({"asin arcsin", "Asin", "Asin", "arcsin"}, ir::asin);
  unary({"acos arccos", "Acos", "Acos", "arccos"}, ir::acos);
  unary({"atan arctan", "Atan", "Atan", "arctan"}, [](Value x) { return make(Op::Atan, {x}); });
  unary({"sinh", "Sinh", "Sinh", "sinh"}, ir::sinh);
  unary({"cosh", "Cosh", "Cosh", "cosh"}, ir::cosh);
  unary({"tanh", "Tanh", "Tanh", "tanh"}, ir::tanh);
  unary({"asinh arcsinh", "Asinh", "Asinh", "arcsinh"}, ir::asinh);
  unary({"acosh arccosh", "Acosh", "Acosh", "arccosh"}, ir::acosh);
  unary({"atanh arctanh", "Atanh", "Atanh", "arctanh"}, ir::atanh);
  unary({"deg2rad", "", "", "deg2rad radians"}, [](Value x) { return x * (std::numbers::pi / 180); });
  unary({"rad2deg", "", "", "rad2deg degrees"}, [](Value x) { return x * (180 / std::numbers::pi); });

  unary({"", "Relu", "Relu", ""}, relu);
  unary({"sigmoid special_expit", "Sigmoid", "Sigmoid", ""}, ir::sigmoid);
  unary({"silu", "", "Silu", ""}, [](Value x) { return make(Op::Silu, {x}); });
  unary({"", "Softplus", "Softplus", ""}, softplus);
  unary({"", "Softsign", "Softsign", ""}, softsign);

  const auto binary = [&](const Names& names, auto function) { table.binary(names.*framework, function); };
  binary({"", "", "NotEqual", "not_equal"}, [](Value a, Value b) { return ~equal(a, b); });
  binary({"", "Greater", "Greater", "greater"}, [](Value a, Value b) { return less(b, a); });
  binary({"", "GreaterOrEqual", "GreaterEqual", "greater_equal"}, [](Value a, Value b) { return lessEqual(b, a); });
  binary({"copysign", "", "", "copysign"}, ir::copySign);
  binary({"hypot", "", "", "hypot"}, ir::hypot);
  binary({"logaddexp", "", "", "logaddexp"}, ir::logAddExp);
}

}  // namespace sol::frontend
