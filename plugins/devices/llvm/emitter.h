// Loop IR to LLVM IR, one instruction at a time: what the CPU and the GPUs have in common.
#pragma once

#include <llvm/IR/IRBuilder.h>

#include "ir/kernel/loop.h"

namespace sol::codegen {

using ir::loop::Instruction;

class Emitter {
 public:
  Emitter(llvm::Function& function, const ir::loop::Program& program)
      : function_(function), program_(program), b_(function.getContext()), values_(program.instructions.size()) {}
  virtual ~Emitter() = default;

  void run();

 protected:
  // Knows arithmetic and variables. A device adds its arguments, its memory and its vectors.
  virtual llvm::Value* instruction(const Instruction& in);

  llvm::Type* typeOf(DType dtype, int lanes);
  // Booleans are bits in registers, and bytes in memory.
  llvm::Type* storedType(DType dtype, int lanes);
  // Null if there is none.
  llvm::Value* operand(const Instruction& in, size_t i);
  llvm::Value* binary(ir::Op op, DType dtype, llvm::Value* x, llvm::Value* y);

  llvm::Function& function_;
  const ir::loop::Program& program_;
  llvm::IRBuilder<> b_;
  llvm::Instruction* preamble_ = nullptr;  // Variables and buffer addresses go before it.

 private:
  llvm::BasicBlock* newBlock();
  void block(const std::vector<int>& ids);
  void loop(int id, const Instruction& in);
  void branch(const Instruction& in);
  llvm::Value* floorQuotient(llvm::Value* x, llvm::Value* y);
  llvm::Value* compute(const Instruction& in);
  llvm::Value* cast(llvm::Value* x, DType from, const Instruction& in);

  std::vector<llvm::Value*> values_;
};

}  // namespace sol::codegen
