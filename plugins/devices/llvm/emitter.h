// Loop IR to LLVM IR, one instruction at a time: what the CPU and the GPUs have in common.
#pragma once

#include <llvm/IR/IRBuilder.h>

#include "ir/loop/loop.h"

namespace sol::codegen {

using ir::Op;
using ir::loop::Code;
using ir::loop::Instruction;
using llvm::Value;

// Adds a SolEntry of runtime/host/batch.h, without a body.
llvm::Function* addEntry(llvm::Module& module, const std::string& symbol);

class Emitter {
 public:
  Emitter(llvm::Function& function, const ir::loop::Function& program)
      : function_(function), program_(program), b_(function.getContext()), values_(program.instructions.size()) {}
  virtual ~Emitter() = default;

  void run();

 protected:
  // Emits arithmetic and variables. A device's subclass adds its arguments, its memory and its vectors.
  virtual Value* instruction(const Instruction& in);

  llvm::Type* typeOf(DType dtype, int lanes);
  // Booleans are bits in registers, and bytes in memory.
  llvm::Type* storedType(DType dtype, int lanes);
  // Null if there is none.
  Value* operand(const Instruction& in, size_t i);
  Value* binary(Op op, DType dtype, Value* x, Value* y);

  llvm::Function& function_;
  const ir::loop::Function& program_;
  llvm::IRBuilder<> b_;
  llvm::Instruction* preamble_ = nullptr;  // Variables and buffer addresses go before it.

 private:
  llvm::BasicBlock* newBlock();
  void block(const std::vector<int>& ids);
  void loop(int id, const Instruction& in);
  void branch(const Instruction& in);
  Value* floorQuotient(Value* x, Value* y);
  Value* compute(const Instruction& in);
  Value* cast(Value* x, DType from, const Instruction& in);

  std::vector<Value*> values_;
};

}  // namespace sol::codegen
