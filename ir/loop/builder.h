#pragma once

#include <functional>
#include <map>
#include <optional>

#include "ir/core/shape.h"
#include "ir/loop/loop.h"

namespace sol::ir::loop {

class Builder;

struct Value {
  Builder* builder;
  int id;

  DType dtype() const;
  int lanes() const;
};

// A device's preferences for the code that is generated for it.
struct Conventions {
  DType positions = DType::I64;  // Of scalar offsets. A narrower dtype may wrap on the way to a result that fits.
  // Above 1, neighbouring scalars of an input come from one aligned vector of up to this many.
  int widestLoad = 1;
  bool widensFloat16 = false;  // Whether the device has an instruction that converts float16 to float32.
  // Each thread works on scalars, where a branch costs more than it saves, and float64 may be 64 times as slow.
  bool simt = false;
  // If it is not 0, it takes the place of `widestLoad`: vectors of any dtype have up to this many bytes, and 8 lanes.
  int widestBytes = 0;
  bool narrowsFloat16 = false;  // Whether a cast rounds float32 to float16.
  bool narrowsBFloat = false;
  bool approximates = false;  // Whether it has Code::Approximate.

  // The most lanes that one load or store of this dtype takes.
  int widestVector(DType dtype) const {
    if (widestBytes > 0) return std::min(widestBytes / bytesOf(dtype), 8);
    return isFloat(dtype) && dtype != DType::F64 ? widestLoad : 1;
  }
};

// Builds a Function. Pure instructions are deduplicated, and hoisted to the outermost block that has their operands.
//
// Positions stay symbolic Sizes for as long as possible, so that they simplify; lower() turns them into instructions.
class Builder {
 public:
  // `working` is the dtype of real() and of the scratch memory.
  explicit Builder(int inputs, DType working = DType::F32, Conventions conventions = {})
      : working_(working), conventions_(conventions) {
    program_.inputs = inputs;
  }
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  Function finish();
  DType working() const { return working_; }
  const Conventions& conventions() const { return conventions_; }
  int inputs() const { return program_.inputs; }
  const Instruction& operator[](int id) const { return program_.instructions[id]; }

  Value pure(Instruction instruction);
  // Appends the instruction to the current block. It is neither hoisted nor deduplicated.
  Value effect(Instruction instruction);
  // As effect(), but reuses an equal instruction that once() has added to this block or an enclosing one.
  Value once(Instruction instruction);
  // Adds an array in a workgroup's shared memory, and returns its buffer number.
  int addShared(DType dtype, int64_t length);
  // Runs one task of another function. `scratch` and `buffers` come from pointerTo().
  void call(Function callee, const Size& task, Value scratch, const std::vector<Value>& buffers, const Shape& symbols);

  Value constant(DType dtype, Scalar value);
  Value real(double value) { return constant(working_, Scalar::ofReal(working_, value)); }
  Value integer(DType dtype, int64_t value) { return constant(dtype, Scalar::ofInteger(dtype, value)); }

  // A symbolic index from 0 to below `extent` that stands for the run-time `value`. A vector must be of i32.
  Size name(Value value, const Size& extent);
  // Replaces `size`, which must not be negative, by an opaque index, to keep later polynomials small. The default
  // extent is a symbol that nothing else uses, and so sets no bound.
  Size name(const Size& size, const Size& extent = Size::symbol(-1));
  // An index whose lanes are first, first + 1...
  Size consecutive(const Size& first, const Size& extent, int lanes);
  bool varies(const Size& size) const;
  // The first lane of an index made by consecutive(); nothing for any other atom.
  std::optional<Size> firstLane(const Size::Atom& atom) const;

  // A scalar position, or a vector of i32 if the size varies across lanes.
  Value lower(const Size& size);
  Value less(const Size& a, const Size& b);

  Value variable(Value initial);
  Value read(Value variable);
  void assign(Value variable, Value value);

  void loop(const Size& begin, const Size& end, int64_t step, const std::function<void(const Size&)>& body);
  void loop(const Size& count, const std::function<void(const Size&)>& body) { loop(0, count, 1, body); }
  void branch(Value condition, const std::function<void()>& then, const std::function<void()>& otherwise = {});
  // Branches on a < b, at compile time if it can.
  void ifLess(const Size& a, const Size& b, const std::function<void()>& then,
              const std::function<void()>& otherwise = {});

 private:
  struct Binding {
    Value value;
    std::optional<Size> firstLane;
  };

  Value append(Instruction instruction, int depth);
  std::vector<int> block(const std::function<void()>& fill);
  Value lower(const Size::Atom& atom);
  // Combines integers from the outermost loop inwards, so that each partial result is hoisted as far as it can be.
  Value chain(Op op, std::vector<Value> values);

  DType working_;
  Conventions conventions_;
  Function program_;
  std::vector<std::vector<int>> open_{1};
  std::vector<int> depths_;
  std::map<Instruction, int> known_;
  std::map<Instruction, int> inSight_;
  std::vector<Binding> indices_;
};

Value splat(Value x, int lanes);
// Scalar operands are splat to the lanes of the others.
Value compute(Op op, std::vector<Value> operands);
Value cast(Value x, DType dtype);
Value bitcast(Value x, DType dtype);
Value fma(Value a, Value b, Value c);
Value fusedMultiplyAdd(Value a, Value b, Value c);  // Rounded once, even where that is slow.
Value dot(Factors factors, Value a, Value b, Value c);
// The same bits in another number of lanes. Only for a CPU.
Value regrouped(Value x, DType dtype);
Value horizontal(Op op, Value x);
Value zip(Value a, Value b, int half);
Value laneOf(Value x, int lane);
Value join(const std::vector<Value>& scalars);
// Transposes a square matrix in registers. There must be as many vectors as each has lanes.
std::vector<Value> transposed(std::vector<Value> square);
// A scalar of `like`'s dtype.
Value number(Value like, double value);

inline Value operator+(Value a, Value b) { return compute(Op::Add, {a, b}); }
inline Value operator-(Value a, Value b) { return compute(Op::Sub, {a, b}); }
inline Value operator*(Value a, Value b) { return compute(Op::Mul, {a, b}); }
inline Value operator/(Value a, Value b) { return compute(Op::Div, {a, b}); }
inline Value operator&(Value a, Value b) { return compute(Op::And, {a, b}); }
inline Value operator|(Value a, Value b) { return compute(Op::Or, {a, b}); }
inline Value operator<<(Value x, int bits) { return compute(Op::ShiftLeft, {x, number(x, bits)}); }
inline Value operator>>(Value x, int bits) { return compute(Op::ShiftRight, {x, number(x, bits)}); }
inline Value equal(Value a, Value b) { return compute(Op::Equal, {a, b}); }
inline Value less(Value a, Value b) { return compute(Op::Less, {a, b}); }
inline Value select(Value condition, Value a, Value b) { return compute(Op::Select, {condition, a, b}); }

}  // namespace sol::ir::loop
