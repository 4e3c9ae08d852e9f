// NumPy's ufuncs, under their own names.
#include "plugins/frameworks/common/operators/elementwise.h"
#include "plugins/frameworks/numpy/table.h"

namespace sol::numpy {
namespace {

Value truth(Value x) { return cast(x, DType::Bool); }

}  // namespace

void addUfuncs(Operators& table) {
  addElementwise(table, &Names::numpy);
  table.unary("positive conjugate", [](Value x) { return x; });
  table.unary("logical_not", [](Value x) { return ~truth(x); });
  table.unary("signbit", ir::signBit);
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
  table.binary("add", [](Value a, Value b) { return a.dtype() == DType::Bool ? a | b : a + b; });
  table.binary("multiply", [](Value a, Value b) { return a.dtype() == DType::Bool ? a & b : a * b; });
  table.binary("logical_and", [](Value a, Value b) { return truth(a) & truth(b); });
  table.binary("logical_or", [](Value a, Value b) { return truth(a) | truth(b); });
  table.binary("logical_xor", [](Value a, Value b) { return binary(Op::Xor, truth(a), truth(b)); });
  table.binary("fmax", [](Value a, Value b) { return select(isNan(b), a, select(isNan(a), b, larger(a, b))); });
  table.binary("fmin", [](Value a, Value b) { return select(isNan(b), a, select(isNan(a), b, smaller(a, b))); });
  table.binary("floor_divide", ir::floorDivide);
  table.binary("remainder", ir::floorRemainder);
  const auto raised = [](Call& c) {
    if (!isFloat(c[1].dtype())) c.check(lessEqual(0, c[1]));  // NumPy raises.
    return power(c, c[0], c[1]);
  };
  table.define("power float_power", raised, {.wants = {1}});
}

}  // namespace sol::numpy
