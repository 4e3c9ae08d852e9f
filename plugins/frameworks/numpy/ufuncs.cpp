// By their own names.
#include <numbers>

#include "plugins/frameworks/numpy/table.h"

namespace sol::numpy {
namespace {

using Unary = Value (*)(Value);
using Binary = Value (*)(Value, Value);

Value truth(Value x) { return cast(x, DType::Bool); }

void addUnary(Operators& table) {
  for (const auto& [names, function] : std::initializer_list<std::pair<const char*, Unary>>{{"absolute fabs", ir::abs},
                                                                                            {"sign", sign},
                                                                                            {"ceil", ceiling},
                                                                                            {"rint", rounded},
                                                                                            {"sqrt", ir::sqrt},
                                                                                            {"exp", ir::exp},
                                                                                            {"expm1", ir::expm1},
                                                                                            {"log", ir::log},
                                                                                            {"log1p", ir::log1p},
                                                                                            {"sin", sine},
                                                                                            {"cos", cosine},
                                                                                            {"tan", tangent},
                                                                                            {"arcsin", ir::asin},
                                                                                            {"arccos", ir::acos},
                                                                                            {"sinh", ir::sinh},
                                                                                            {"cosh", ir::cosh},
                                                                                            {"tanh", ir::tanh},
                                                                                            {"arcsinh", ir::asinh},
                                                                                            {"arccosh", ir::acosh},
                                                                                            {"arctanh", ir::atanh},
                                                                                            {"isnan", ir::isNan},
                                                                                            {"isinf", ir::isInfinite},
                                                                                            {"isfinite", isFinite},
                                                                                            {"signbit", ir::signBit}})
    table.unary(names, function);
  table.unary("positive conjugate", [](Value x) { return x; });
  table.unary("negative", [](Value x) { return -x; });
  table.unary("invert", [](Value x) { return ~x; });
  table.unary("logical_not", [](Value x) { return ~truth(x); });
  table.unary("square", [](Value x) { return x * x; });
  table.unary("reciprocal", [](Value x) { return 1 / x; });
  table.unary("floor", [](Value x) { return isFloat(x.dtype()) ? floor(x) : x; });
  table.unary("trunc", [](Value x) { return isFloat(x.dtype()) ? make(Op::Trunc, {x}) : x; });
  table.unary("arctan", [](Value x) { return make(Op::Atan, {x}); });
  table.unary("exp2", [](Value x) { return binary(Op::Pow, 2, x); });
  table.unary("log2", [](Value x) { return logarithm(x, 2); });
  table.unary("log10", [](Value x) { return logarithm(x, 10); });
  table.unary("deg2rad radians", [](Value x) { return x * (std::numbers::pi / 180); });
  table.unary("rad2deg degrees", [](Value x) { return x * (180 / std::numbers::pi); });
}

}  // namespace

void addUfuncs(Operators& table) {
  addUnary(table);
  for (const auto& [names, op] : {std::pair("subtract", Op::Sub),
                                  {"divide", Op::Div},
                                  {"fmod", Op::Rem},
                                  {"maximum", Op::Max},
                                  {"minimum", Op::Min},
                                  {"bitwise_and", Op::And},
                                  {"bitwise_or", Op::Or},
                                  {"bitwise_xor", Op::Xor},
                                  {"left_shift", Op::ShiftLeft},
                                  {"right_shift", Op::ShiftRight},
                                  {"equal", Op::Equal},
                                  {"less", Op::Less},
                                  {"less_equal", Op::LessEqual},
                                  {"arctan2", Op::Atan2}})
    table.define(names, [op](Call& c) { return c.binary(op, c[0], c[1]); });
  for (const auto& [names, function] : std::initializer_list<std::pair<const char*, Binary>>{
           {"add", [](Value a, Value b) { return a.dtype() == DType::Bool ? a | b : a + b; }},
           {"multiply", [](Value a, Value b) { return a.dtype() == DType::Bool ? a & b : a * b; }},
           {"not_equal", [](Value a, Value b) { return ~equal(a, b); }},
           {"greater", [](Value a, Value b) { return less(b, a); }},
           {"greater_equal", [](Value a, Value b) { return lessEqual(b, a); }},
           {"logical_and", [](Value a, Value b) { return truth(a) & truth(b); }},
           {"logical_or", [](Value a, Value b) { return truth(a) | truth(b); }},
           {"logical_xor", [](Value a, Value b) { return binary(Op::Xor, truth(a), truth(b)); }},
           {"fmax", [](Value a, Value b) { return select(isNan(b), a, select(isNan(a), b, larger(a, b))); }},
           {"fmin", [](Value a, Value b) { return select(isNan(b), a, select(isNan(a), b, smaller(a, b))); }},
           {"floor_divide", ir::floorDivide},
           {"remainder", ir::floorRemainder},
           {"copysign", ir::copySign},
           {"hypot", ir::hypot},
           {"logaddexp", ir::logAddExp}})
    table.binary(names, function);
  const auto raised = [](Call& c) {
    if (!isFloat(c[1].dtype())) c.check(lessEqual(0, c[1]));  // NumPy raises.
    return power(c, c[0], c[1]);
  };
  table.define("power float_power", raised, {.wants = {1}});
}

}  // namespace sol::numpy
