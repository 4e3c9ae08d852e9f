// Arithmetic on the Vector Engine's registers, which have 256 words of 64 bits.
//
// LLVM 22 cannot select casts or gathers for its own vector types, so all goes through the instructions' intrinsics. A
// float32 lies in the upper half of its word. Anything else, booleans too, is extended to the whole word.
#pragma once

#include <llvm/IR/IRBuilder.h>

#include "ir/core/scalar.h"

namespace sol::ve {

using llvm::Value;

inline constexpr int kLanes = 256;

class Vectors {
 public:
  // With `emulated`, a register is memory, and an instruction a call of ve_NAME(result, operands...), for tests.
  Vectors(llvm::IRBuilder<>& b, bool emulated) : b_(b), emulated_(emulated) {}

  // Sets the vector length of the instructions that follow.
  void setLanes(int lanes) { lanes_ = lanes; }
  // Emits an instruction by its intrinsic's name. If the name ends in "l", the vector length is added as an operand.
  Value* call(const std::string& name, std::vector<Value*> operands);
  // A register's copy in memory, for variables.
  Value* newVariable(llvm::Instruction* preamble);
  Value* read(Value* variable);
  void assign(Value* variable, Value* x);

  Value* constant(int64_t word) { return splat(b_.getInt64(word)); }
  Value* splat(Value* word) { return call("vbrdl_vsl", {word}); }
  Value* maskOf(Value* condition) { return call("vfmklne_mvl", {condition}); }
  Value* select(Value* condition, Value* x, Value* y) { return call("vmrg_vvvml", {y, x, maskOf(condition)}); }
  // Makes the upper bits of an integer agree with its dtype.
  Value* extended(Value* x, DType dtype);

  Value* unary(ir::Op op, DType dtype, Value* x);
  Value* binary(ir::Op op, DType dtype, Value* x, Value* y);
  Value* fma(DType dtype, Value* x, Value* y, Value* sum) {
    return call(dtype == DType::F32 ? "vfmads_vvvvl" : "vfmadd_vvvvl", {sum, x, y});
  }
  Value* cast(Value* x, DType from, DType to);
  Value* bitcast(Value* x, DType from, DType to);

 private:
  Value* newRegister();
  Value* shifted(const char* instruction, Value* x, int bits) {
    return call(std::string(instruction) + "_vvsl", {x, b_.getInt64(bits)});
  }
  Value* apply(const std::string& instruction, Value* x, Value* y) { return call(instruction + "_vvvl", {x, y}); }
  Value* real(double value) { return constant(std::bit_cast<int64_t>(value)); }
  Value* compare(ir::Op op, DType dtype, Value* x, Value* y);
  Value* floorOf(Value* wide);
  Value* toFloat(Value* x, DType from, DType to);

  llvm::IRBuilder<>& b_;
  bool emulated_;
  int lanes_ = kLanes;
};

}  // namespace sol::ve
