#include "plugins/frameworks/common/operators/elementwise.h"
#include "plugins/frameworks/common/operators/matmuls.h"
#include "plugins/frameworks/tensorflow/table.h"

namespace sol::tensorflow {
namespace {

// At a tie, TensorFlow gives the whole gradient to the first.
Value firstAtTies(Value result, Value a, Value b) { return customGradient(result, select(equal(result, a), a, b)); }

Value reduction(Call& c, const std::function<Value(Value, const Axes&)>& function) {
  const Axes axes = settled(wrapped(c.integersIn(1), c[0].rank()));
  const Value result = function(c[0], axes);
  return c.flag("keep_dims") ? result : withoutAxes(result, axes);
}

Value place(Call& c, bool largest) {
  const int axis = wrapped(c.integerIn(1), c[0].rank());
  require(c.sizes.less(0, c[0].shape()[axis]), "it has no elements to choose from");
  return cast(withoutAxes(placeOfExtreme(c[0], axis, largest), {axis}), c.dtype("dtype", DType::I64));
}

// TensorFlow raises for an integer divisor of 0.
Value divided(Call& c, Value (*function)(Value, Value)) {
  const auto [a, b] = c.pair();
  if (!isFloat(b.dtype())) c.check(~equal(c[1], 0));
  return function(a, b);
}

void addFunctions(Operators& table) {
  addElementwise(table, &Names::tensorflow);
  table.unary("StopGradient", ir::detached);
  table.unary("Relu6", [](Value x) { return limited(x, number(x, 0), number(x, 6)); });
  table.unary("Elu", [](Value x) { return elu(x, number(x, 1)); });
  table.unary("Selu", [](Value x) { return elu(x, number(x, 1.6732632423543772)) * 1.0507009873554805; });
  table.unary("L2Loss",
              [](Value x) { return reshape(total(Op::ReduceSum, x * x, ir::axesBetween(0, x.rank())), {}) * 0.5; });
  table.unary("Softmax", [](Value x) { return softmax(x, x.rank() - 1); });
  table.unary("LogSoftmax", [](Value x) { return logSoftmax(x, x.rank() - 1); });
  table.define("LeakyRelu", [](Call& c) { return select(less(0, c[0]), c[0], c[0] * c.real("alpha", 0.2)); });
  table.define("Cast", [](Call& c) {
    c.narrows = false;
    return cast(c[0], c.dtype("dtype", DType::F32));
  });
}

void addReductions(Operators& table) {
  for (const auto& [names, op] : {std::pair("Sum", Op::ReduceSum),
                                  {"Prod", Op::ReduceProduct},
                                  {"Max Any", Op::ReduceMax},
                                  {"Min All", Op::ReduceMin}})
    table.define(names, [op](Call& c) { return reduction(c, std::bind_front(total, op)); }, {.needs = {1}});
  table.define("Mean", [](Call& c) { return reduction(c, average); }, {.needs = {1}});
  table.define("ArgMax", [](Call& c) { return place(c, true); }, {.needs = {1}});
  table.define("ArgMin", [](Call& c) { return place(c, false); }, {.needs = {1}});
  for (const auto& [name, op] : {std::pair("Cumsum", Op::ScanSum), {"Cumprod", Op::ScanProduct}}) {
    const auto scan = [op](Call& c) {
      return running(op, c[0], wrapped(c.integerIn(1), c[0].rank()), c.flag("exclusive"), c.flag("reverse"));
    };
    table.define(name, scan, {.needs = {1}});
  }
  const auto top = [](Call& c) {
    const std::vector<Value> found = firstInOrder(c, c[0], c[0].rank() - 1, c.sizeIn(1), true);
    return Results{found[0], cast(found[1], c.dtype("dtype", DType::I32))};
  };
  table.define("TopKV2", top, {.needs = {1}});
}

}  // namespace

void addArithmetic(Operators& table) {
  addFunctions(table);
  addReductions(table);
  for (const auto& [names, op] : {std::pair("Add AddV2 AddN", Op::Add),
                                  {"Sub", Op::Sub},
                                  {"Mul", Op::Mul},
                                  {"RealDiv", Op::Div},
                                  {"LogicalAnd BitwiseAnd", Op::And},
                                  {"LogicalOr BitwiseOr", Op::Or},
                                  {"BitwiseXor", Op::Xor},
                                  {"Equal", Op::Equal},
                                  {"Less", Op::Less},
                                  {"LessEqual", Op::LessEqual},
                                  {"Atan2", Op::Atan2}})
    table.define(names, [op](Call& c) { return folded(c, op); });
  table.binary("Maximum", [](Value a, Value b) { return firstAtTies(larger(a, b), a, b); });
  table.binary("Minimum", [](Value a, Value b) { return firstAtTies(smaller(a, b), a, b); });
  table.binary("SquaredDifference", [](Value a, Value b) { return (a - b) * (a - b); });
  table.binary("DivNoNan", [](Value a, Value b) { return select(equal(b, 0), 0, a / select(equal(b, 0), 1, b)); });
  table.binary("MulNoNan", [](Value a, Value b) { return select(equal(b, 0), 0, a) * b; });
  table.binary("Xlogy", [](Value a, Value b) { return a * log(select(equal(a, 0), 1, b)); });
  table.define("FloorDiv", [](Call& c) {
    // Of sizes, it has to stay simple enough to fold.
    const bool natural = !isFloat(c[0].dtype()) && product(c.pair().first.shape()) == 1 && c.folding.knows(c[0]) &&
                         c.folding.knows(c[1]) && !c.sizes.less(c.sizeIn(0), 0) && c.sizes.less(0, c.sizeIn(1));
    return natural ? c.binary(Op::Div, c[0], c[1])
                   : divided(c, [](Value a, Value b) { return isFloat(a.dtype()) ? floor(a / b) : floorDivide(a, b); });
  });
  table.define("FloorMod", [](Call& c) { return divided(c, ir::floorRemainder); });
  table.define("Div", [](Call& c) { return divided(c, [](Value a, Value b) { return a / b; }); });
  table.define("Mod TruncateMod",
               [](Call& c) { return divided(c, [](Value a, Value b) { return binary(Op::Rem, a, b); }); });
  table.define("Pow", [](Call& c) { return power(c, c[0], c[1]); }, {.wants = {1}});
  table.define("ClipByValue", [](Call& c) { return c.sizes.elementwise(Op::Clamp, c.all()); });
  table.define("SelectV2", [](Call& c) { return c.sizes.elementwise(Op::Select, c.all()); });
  table.define("Select", [](Call& c) {
    return c.sizes.elementwise(Op::Select, {c[0].rank() == 1 ? along(c[0], 0, c[1].rank()) : c[0], c[1], c[2]});
  });
  table.define("MatMul", [](Call& c) { return transposedMatmul(c, "transpose_a", "transpose_b"); });
  table.define("BatchMatMul BatchMatMulV2", [](Call& c) { return transposedMatmul(c, "adj_x", "adj_y"); });
  table.define("Einsum", [](Call& c) { return einsum(c.sizes, c.text("equation"), c.all()); });
}

}  // namespace sol::tensorflow
