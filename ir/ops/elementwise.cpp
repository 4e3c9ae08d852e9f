// The elementwise primitives. ir/core/scalar.cpp gives their values.
#include "ir/library/functions.h"
#include "ir/ops/rows.h"

namespace sol::ir {
namespace {

void requireAlike(const Signature& s, int first) {
  const Type& last = s.type(s.operands() - 1);
  for (int i = 0; i < s.operands(); ++i) {
    s.require(s.shape(i) == last.shape, "the shapes differ");
    s.require(s.type(i).dtype == (i < first ? DType::Bool : last.dtype), "the dtypes differ");
  }
}

Type inferCast(const Signature& s) { return {s.node.type.dtype, inferElementwise(s).shape}; }

Type inferBitcast(const Signature& s) {
  const DType dtype = s.node.type.dtype;
  s.require(bytesOf(dtype) == bytesOf(s.type(0).dtype) && dtype != DType::Bool, "the widths differ");
  return inferCast(s);
}

Type inferHash(const Signature& s) {
  s.require(s.type(0).dtype == DType::U32, "needs u32");
  return inferElementwise(s);
}

Type inferComparison(const Signature& s) { return {DType::Bool, inferElementwise(s).shape}; }

Type inferSelect(const Signature& s) {
  s.requireAttributes(0);
  requireAlike(s, 1);
  return s.type(1);
}

// As for any elementwise operator, except that it may have a tag as an attribute.
Type inferCustomGradient(const Signature& s) {
  s.require(s.node.attributes.size() <= 1, "wrong number of attributes");
  requireAlike(s, 0);
  return s.type(0);
}

// On a tie, each operand gets half of the gradient.
Value ofExtreme(const Pullback& p, size_t operand) {
  const Value own = p.in[operand];
  const Value other = p.in[1 - operand];
  const Value loses = p.node.op == Op::Max ? less(own, other) : less(other, own);
  return select(loses, 0, select(equal(own, other), p.gradient * 0.5, p.gradient));
}

Value ofQuotient(const Pullback& p, size_t operand) {
  return operand == 0 ? p.gradient / p.in[1] : -p.gradient * (p.in[0] / p.in[1] / p.in[1]);
}

Value ofRemainder(const Pullback& p, size_t operand) {
  return operand == 0 ? p.gradient : -p.gradient * make(Op::Trunc, {p.in[0] / p.in[1]});
}

Value ofSelect(const Pullback& p, size_t operand) {
  return operand == 1 ? select(p.in[0], p.gradient, 0) : select(p.in[0], 0, p.gradient);
}

Value passedOn(const Pullback& p, size_t /*operand*/) { return p.gradient; }
Value ofCast(const Pullback& p, size_t /*operand*/) { return cast(p.gradient, widened(p.in[0].dtype())); }

using P = const Pullback&;
constexpr Family kFamily = Family::Elementwise;

// A composite whose value is its first operand.
constexpr OpInfo identity(Op op, std::string_view name, int operands, decltype(OpInfo::infer) infer,
                          LayoutRule layout) {
  OpInfo row = moving(op, name, kFamily, operands, infer, passedOn, layout);
  row.decompose = [](const Node&, const std::vector<Value>& in) { return in.front(); };
  return row;
}

constexpr OpInfo restrictedTo(Domain domain, OpInfo row) {
  row.domain = domain;
  return row;
}

constexpr auto kRows = std::to_array<OpInfo>({
    moving(Op::Cast, "cast", kFamily, 1, inferCast, ofCast),
    restrictedTo(Number, moving(Op::Bitcast, "bitcast", kFamily, 1, inferBitcast, nullptr)),
    restrictedTo(Float, identity(Op::CustomGradient, "surrogate", 2, inferCustomGradient, LayoutRule::Operands)),
    identity(Op::Pack, "pack", 1, inferElementwise, LayoutRule::RowMajor),
    {Op::Neg, "neg", kFamily, 1, Number, Follow, inferElementwise, [](P p, size_t) { return -p.gradient; }},
    {Op::Abs, "abs", kFamily, 1, Number, Follow, inferElementwise,
     [](P p, size_t) { return p.gradient * select(less(p.in[0], 0), -1, cast(less(0, p.in[0]), p.in[0].dtype())); }},
    {Op::Not, "not", kFamily, 1, Bits, Exempt, inferElementwise},
    {Op::Floor, "floor", kFamily, 1, Float, Never, inferElementwise, ofStep},
    {Op::Sqrt, "sqrt", kFamily, 1, Float, Never, inferElementwise,
     [](P p, size_t) { return p.gradient / (p.result * 2); }},
    {Op::Exp, "exp", kFamily, 1, Float, Never, inferElementwise, [](P p, size_t) { return p.gradient * p.result; }},
    {Op::Log, "log", kFamily, 1, Float, Never, inferElementwise, [](P p, size_t) { return p.gradient / p.in[0]; }},
    {Op::Tanh, "tanh", kFamily, 1, Float, Follow, inferElementwise,
     [](P p, size_t) { return p.gradient * (1 - p.result * p.result); }},
    {Op::Erf, "erf", kFamily, 1, Float, Never, inferElementwise,
     [](P p, size_t) { return p.gradient * erfSlope(p.in[0]); }},
    {Op::Erfc, "erfc", kFamily, 1, Float, Never, inferElementwise,
     [](P p, size_t) { return -p.gradient * erfSlope(p.in[0]); }},
    {Op::Sin, "sin", kFamily, 1, Float, Never, inferElementwise,
     [](P p, size_t) { return p.gradient * make(Op::Cos, {p.in[0]}); }},
    {Op::Cos, "cos", kFamily, 1, Float, Never, inferElementwise,
     [](P p, size_t) { return -p.gradient * make(Op::Sin, {p.in[0]}); }},
    {Op::Atan, "atan", kFamily, 1, Float, Never, inferElementwise,
     [](P p, size_t) { return p.gradient / (p.in[0] * p.in[0] + 1); }},
    {Op::Hash, "scramble", kFamily, 1, Integer, Exempt, inferHash},
    {Op::Add, "add", kFamily, 2, Number, Follow, inferElementwise, passedOn},
    {Op::Sub, "sub", kFamily, 2, Number, Follow, inferElementwise,
     [](P p, size_t i) { return i == 0 ? p.gradient : -p.gradient; }},
    {Op::Mul, "mul", kFamily, 2, Number, Follow, inferElementwise,
     [](P p, size_t i) { return p.gradient * p.in[1 - i]; }},
    {Op::Div, "div", kFamily, 2, Number, Follow, inferElementwise, ofQuotient},
    {Op::Rem, "rem", kFamily, 2, Number, Never, inferElementwise, ofRemainder},
    {Op::Max, "max", kFamily, 2, Any, Follow, inferElementwise, ofExtreme},
    {Op::Min, "min", kFamily, 2, Any, Follow, inferElementwise, ofExtreme},
    {Op::And, "and", kFamily, 2, Bits, Exempt, inferElementwise},
    {Op::Or, "or", kFamily, 2, Bits, Exempt, inferElementwise},
    {Op::Xor, "xor", kFamily, 2, Bits, Exempt, inferElementwise},
    {Op::ShiftLeft, "shift_left", kFamily, 2, Integer, Exempt, inferElementwise},
    {Op::ShiftRight, "shift_right", kFamily, 2, Integer, Exempt, inferElementwise},
    {Op::Equal, "equal", kFamily, 2, Any, Exempt, inferComparison},
    {Op::Less, "less", kFamily, 2, Any, Exempt, inferComparison},
    {Op::LessEqual, "less_equal", kFamily, 2, Any, Exempt, inferComparison},
    {Op::Select, "select", kFamily, 3, Any, Follow, inferSelect, ofSelect},
});

}  // namespace

Type inferElementwise(const Signature& s) {
  s.requireAttributes(0);
  requireAlike(s, 0);
  return s.type(0);
}

std::span<const OpInfo> elementwiseRows() { return kRows; }

}  // namespace sol::ir
