#include "ir/loop/builder.h"

#include <algorithm>

namespace sol::ir::loop {
namespace {

// An instruction on `operands`, splat to equal lanes, with the last one's dtype.
Instruction across(Code code, const std::vector<Value>& operands) {
  Instruction instruction{code, operands.back().dtype(), std::ranges::max(operands, {}, &Value::lanes).lanes()};
  for (const Value operand : operands) instruction.operands.push_back(splat(operand, instruction.lanes).id);
  return instruction;
}

// Positions are i32 as vectors.
std::vector<Value> samePosition(Value a, Value b) {
  const DType dtype = a.lanes() > 1 || b.lanes() > 1 ? DType::I32 : a.builder->conventions().positions;
  return {cast(a, dtype), cast(b, dtype)};
}

}  // namespace

DType Value::dtype() const { return (*builder)[id].dtype; }
int Value::lanes() const { return (*builder)[id].lanes; }

Function Builder::finish() {
  program_.body = open_.front();
  return std::move(program_);
}

Value Builder::append(Instruction instruction, int depth) {
  const auto id = static_cast<int>(program_.instructions.size());
  program_.instructions.push_back(std::move(instruction));
  depths_.push_back(depth);
  if (static_cast<size_t>(depth) < open_.size()) open_[depth].push_back(id);
  return {this, id};
}

Value Builder::pure(Instruction instruction) {
  if (const auto found = known_.find(instruction); found != known_.end()) return {this, found->second};
  int depth = 0;
  for (const int operand : instruction.operands) depth = std::max(depth, depths_[operand]);
  const Value value = append(instruction, depth);
  known_.emplace(std::move(instruction), value.id);
  return value;
}

Value Builder::effect(Instruction instruction) {
  return append(std::move(instruction), static_cast<int>(open_.size()) - 1);
}

Value Builder::once(Instruction instruction) {
  if (const auto found = inSight_.find(instruction); found != inSight_.end()) return {this, found->second};
  const Value value = effect(instruction);
  inSight_.emplace(std::move(instruction), value.id);
  return value;
}

int Builder::addShared(DType dtype, int64_t length) {
  program_.shared.emplace_back(dtype, length);
  return kShared + 1 - static_cast<int>(program_.shared.size());
}

void Builder::call(Function callee, const Size& task, Value scratch, const std::vector<Value>& buffers,
                   const Shape& symbols) {
  Instruction instruction{
      .code = Code::Call, .operands = {lower(task).id, scratch.id}, .immediate = std::ssize(program_.callees)};
  for (const Value buffer : buffers) instruction.operands.push_back(buffer.id);
  for (const Size& symbol : symbols) instruction.operands.push_back(lower(symbol).id);
  program_.callees.push_back(std::move(callee));
  effect(std::move(instruction));
}

Value Builder::constant(DType dtype, Scalar value) {
  return pure({.code = Code::Constant, .dtype = dtype, .value = value});
}

Size Builder::name(Value value, const Size& extent) {
  indices_.push_back({value.lanes() > 1 ? value : cast(value, conventions_.positions), std::nullopt});
  return Size::index(static_cast<int>(indices_.size()) - 1, extent);
}

Size Builder::name(const Size& size, const Size& extent) {
  return size.isConstant() ? size : name(lower(size), extent);
}

Size Builder::consecutive(const Size& first, const Size& extent, int lanes) {
  const Value numbers = pure({Code::LaneNumbers, DType::I32, lanes});
  Size index = name(cast(lower(first), DType::I32) + numbers, extent);
  indices_.back().firstLane = first;
  return index;
}

bool Builder::varies(const Size& size) const {
  return size.mentions([&](const Size::Atom& atom) {
    return atom.kind == Size::Atom::Kind::Index && indices_[atom.id].value.lanes() > 1;
  });
}

std::optional<Size> Builder::firstLane(const Size::Atom& atom) const {
  return atom.kind == Size::Atom::Kind::Index ? indices_[atom.id].firstLane : std::nullopt;
}

Value Builder::lower(const Size::Atom& atom) {
  using enum Size::Atom::Kind;
  if (atom.kind == Symbol) return pure({.code = Code::Symbol, .dtype = conventions_.positions, .immediate = atom.id});
  if (atom.kind == Index) return indices_[atom.id].value;
  const Value a = lower(atom.a);
  if (atom.kind != Div) return compute(atom.kind == Min ? Op::Min : Op::Max, samePosition(a, lower(atom.b)));
  Value divisor = lower(atom.b);
  // A named size may be zero, and the division may be hoisted out of the loop that would not have run.
  if (!atom.b.isConstant()) divisor = compute(Op::Max, {divisor, number(divisor, 1)});
  Instruction quotient = across(Code::Quotient, samePosition(a, divisor));
  quotient.immediate = provablyNonNegative(atom.a) ? 1 : 0;
  return pure(std::move(quotient));
}

Value Builder::chain(Op op, std::vector<Value> values) {
  std::ranges::stable_sort(values, {}, [&](Value value) { return depths_[value.id]; });
  Value result = values.front();
  for (size_t i = 1; i < values.size(); ++i) result = compute(op, samePosition(result, values[i]));
  return result;
}

Value Builder::lower(const Size& size) {
  const Value offset = integer(conventions_.positions, size.offset());
  if (size.isConstant()) return offset;
  std::vector<Value> terms;
  for (const Size::Term& term : size.terms()) {
    std::vector<Value> factors;
    if (term.coefficient != 1) factors.push_back(integer(conventions_.positions, term.coefficient));
    for (const Size::Factor& factor : term.factors) factors.push_back(lower(*factor));
    terms.push_back(chain(Op::Mul, std::move(factors)));
  }
  // The constant comes last, where it can become part of an address.
  const Value sum = chain(Op::Add, std::move(terms));
  return size.offset() == 0 ? sum : compute(Op::Add, samePosition(sum, offset));
}

Value Builder::less(const Size& a, const Size& b) {
  const Value left = lower(a);
  return compute(Op::Less, samePosition(left, lower(b)));
}

Value Builder::variable(Value initial) {
  const Value result = effect({.code = Code::Variable,
                               .dtype = initial.dtype(),
                               .lanes = initial.lanes(),
                               .fragment = (*this)[initial.id].fragment});
  assign(result, initial);
  return result;
}

Value Builder::read(Value variable) {
  Instruction instruction = (*this)[variable.id];
  instruction.code = Code::Read;
  instruction.operands = {variable.id};
  return effect(std::move(instruction));
}

void Builder::assign(Value variable, Value value) {
  effect({.code = Code::Assign, .operands = {variable.id, splat(value, variable.lanes()).id}});
}

std::vector<int> Builder::block(const std::function<void()>& fill) {
  open_.emplace_back();
  if (fill) fill();
  std::vector<int> filled = std::move(open_.back());
  open_.pop_back();
  std::erase_if(inSight_, [&](const auto& entry) { return depths_[entry.second] >= std::ssize(open_); });
  return filled;
}

void Builder::loop(const Size& begin, const Size& end, int64_t step, const std::function<void(const Size&)>& body) {
  if (provablyNonNegative(begin - end)) return;
  if (const Size span = end - begin; span.isConstant() && span.offset() <= step) {
    body(begin);
    return;
  }
  // It joins the enclosing block only after its body, which may hoist instructions to before it.
  const Value counter = append({.code = Code::Loop,
                                .dtype = conventions_.positions,
                                .operands = {lower(begin).id, lower(end).id},
                                .immediate = step},
                               static_cast<int>(open_.size()));
  std::vector<int> instructions = block([&] { body(name(counter, end)); });
  program_.instructions[counter.id].body = std::move(instructions);
  open_.back().push_back(counter.id);
}

void Builder::branch(Value condition, const std::function<void()>& then, const std::function<void()>& otherwise) {
  Instruction instruction{.code = Code::If, .operands = {condition.id}};
  instruction.body = block(then);
  instruction.otherwise = block(otherwise);
  effect(std::move(instruction));
}

void Builder::ifLess(const Size& a, const Size& b, const std::function<void()>& then,
                     const std::function<void()>& otherwise) {
  if (provablyLess(a, b)) {
    then();
  } else if (!provablyNonNegative(a - b)) {
    branch(less(a, b), then, otherwise);
  } else if (otherwise) {
    otherwise();
  }
}

Value splat(Value x, int lanes) {
  return x.lanes() == lanes ? x : x.builder->pure({Code::Splat, x.dtype(), lanes, {x.id}});
}

Value compute(Op op, std::vector<Value> operands) {
  Instruction instruction = across(Code::Compute, operands);
  instruction.op = op;
  if (isComparison(op)) instruction.dtype = DType::Bool;
  return operands.front().builder->pure(std::move(instruction));
}

Value cast(Value x, DType dtype) {
  return x.dtype() == dtype ? x : x.builder->pure({Code::Compute, dtype, x.lanes(), {x.id}, Op::Cast});
}

Value bitcast(Value x, DType dtype) { return x.builder->pure({Code::Bitcast, dtype, x.lanes(), {x.id}}); }

Value fma(Value a, Value b, Value c) { return a.builder->pure(across(Code::Fma, {a, b, c})); }

Value fusedMultiplyAdd(Value a, Value b, Value c) {
  Instruction instruction = across(Code::Fma, {a, b, c});
  instruction.immediate = 1;
  return a.builder->pure(std::move(instruction));
}

Value dot(Factors factors, Value a, Value b, Value c) {
  Instruction instruction = across(Code::Dot, {a, b, c});
  instruction.immediate = static_cast<int64_t>(factors);
  return a.builder->pure(std::move(instruction));
}

Value regrouped(Value x, DType dtype) {
  return x.builder->pure({Code::Bitcast, dtype, x.lanes() * bytesOf(x.dtype()) / bytesOf(dtype), {x.id}});
}

Value horizontal(Op op, Value x) {
  return x.lanes() == 1 ? x : x.builder->pure({Code::Horizontal, x.dtype(), 1, {x.id}, op});
}

Value zip(Value a, Value b, int half) {
  Instruction instruction = across(Code::Zip, {a, b});
  instruction.immediate = half;
  return a.builder->pure(std::move(instruction));
}

Value laneOf(Value x, int lane) {
  if (x.lanes() == 1) return x;
  return x.builder->pure({.code = Code::Lane, .dtype = x.dtype(), .operands = {x.id}, .immediate = lane});
}

Value join(const std::vector<Value>& scalars) {
  Builder& b = *scalars.front().builder;
  if (scalars.size() == 1) return scalars.front();
  Instruction joined{Code::Join, scalars.front().dtype(), static_cast<int>(scalars.size())};
  const int source = b[scalars.front().id].code == Code::Lane ? b[scalars.front().id].operands.front() : -1;
  bool whole = source >= 0 && b[source].lanes == joined.lanes;
  for (const Value scalar : scalars) {
    const Instruction& part = b[scalar.id];
    whole = whole && part.code == Code::Lane && part.operands.front() == source &&
            part.immediate == std::ssize(joined.operands);
    joined.operands.push_back(scalar.id);
  }
  return whole ? Value{&b, source} : b.pure(std::move(joined));
}

// Each round rotates the bits of an element's place in the square by one.
std::vector<Value> transposed(std::vector<Value> square) {
  const auto count = static_cast<int>(square.size());
  for (int round = 1; round < count; round *= 2) {
    const std::vector<Value> before = square;
    for (int i = 0; i < count; ++i) square[i] = zip(before[i / 2], before[(i + count) / 2], i % 2);
  }
  return square;
}

Value number(Value like, double value) {
  return like.builder->constant(like.dtype(), Scalar::ofReal(like.dtype(), value));
}

}  // namespace sol::ir::loop
