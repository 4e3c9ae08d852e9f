#include "plugins/devices/llvm/emitter.h"

#include <llvm/IR/Module.h>

namespace sol::codegen {

namespace Intrinsic = llvm::Intrinsic;

llvm::Function* addEntry(llvm::Module& module, const std::string& symbol) {
  llvm::IRBuilder<> types(module.getContext());
  auto* type = llvm::FunctionType::get(
      types.getVoidTy(), {types.getPtrTy(), types.getPtrTy(), types.getInt64Ty(), types.getPtrTy()}, false);
  llvm::Function* function = llvm::Function::Create(type, llvm::Function::ExternalLinkage, symbol, module);
  function->addFnAttr(llvm::Attribute::NoUnwind);
  return function;
}

void Emitter::run() {
  llvm::BasicBlock* entry = newBlock();
  llvm::BasicBlock* start = newBlock();
  b_.SetInsertPoint(entry);
  preamble_ = b_.CreateBr(start);
  b_.SetInsertPoint(start);
  block(program_.body);
  b_.CreateRetVoid();
}

llvm::BasicBlock* Emitter::newBlock() { return llvm::BasicBlock::Create(b_.getContext(), "", &function_); }

llvm::Type* Emitter::typeOf(DType dtype, int lanes) {
  llvm::Type* element = b_.getIntNTy(dtype == DType::Bool ? 1 : 8 * bytesOf(dtype));  // 16-bit floats too.
  if (isFloat(dtype) && !isHalf(dtype)) element = dtype == DType::F64 ? b_.getDoubleTy() : b_.getFloatTy();
  return lanes == 1 ? element : llvm::FixedVectorType::get(element, lanes);
}

llvm::Type* Emitter::storedType(DType dtype, int lanes) {
  return typeOf(dtype == DType::Bool ? DType::U8 : dtype, lanes);
}

Value* Emitter::operand(const Instruction& in, size_t i) {
  return i < in.operands.size() ? values_[in.operands[i]] : nullptr;
}

void Emitter::block(const std::vector<int>& ids) {
  for (const int id : ids) {
    const Instruction& in = program_.instructions[id];
    if (in.code == Code::Loop) {
      loop(id, in);
    } else if (in.code == Code::If) {
      branch(in);
    } else {
      values_[id] = instruction(in);
    }
  }
}

void Emitter::loop(int id, const Instruction& in) {
  llvm::BasicBlock* before = b_.GetInsertBlock();
  llvm::BasicBlock* body = newBlock();
  llvm::BasicBlock* after = newBlock();
  b_.CreateCondBr(b_.CreateICmpSLT(operand(in, 0), operand(in, 1)), body, after);
  b_.SetInsertPoint(body);
  llvm::PHINode* counter = b_.CreatePHI(operand(in, 0)->getType(), 2);
  counter->addIncoming(operand(in, 0), before);
  values_[id] = counter;
  block(in.body);
  Value* next = b_.CreateNSWAdd(counter, llvm::ConstantInt::get(counter->getType(), in.immediate));
  counter->addIncoming(next, b_.GetInsertBlock());
  b_.CreateCondBr(b_.CreateICmpSLT(next, operand(in, 1)), body, after);
  b_.SetInsertPoint(after);
}

void Emitter::branch(const Instruction& in) {
  llvm::BasicBlock* then = newBlock();
  llvm::BasicBlock* otherwise = newBlock();
  llvm::BasicBlock* after = newBlock();
  b_.CreateCondBr(operand(in, 0), then, otherwise);
  for (const auto& [target, ids] : {std::pair(then, &in.body), std::pair(otherwise, &in.otherwise)}) {
    b_.SetInsertPoint(target);
    block(*ids);
    b_.CreateBr(after);
  }
  b_.SetInsertPoint(after);
}

Value* Emitter::instruction(const Instruction& in) {
  llvm::Type* type = typeOf(in.dtype, in.lanes);
  Value* x = operand(in, 0);
  Value* y = operand(in, 1);
  switch (in.code) {
    case Code::Constant:
      if (isHalf(in.dtype)) return llvm::ConstantInt::get(type, in.value.bits(in.dtype));
      return isFloat(in.dtype) ? llvm::ConstantFP::get(type, in.value.real)
                               : llvm::ConstantInt::get(type, in.value.integer, isSigned(in.dtype));
    case Code::Splat: return b_.CreateVectorSplat(in.lanes, x);
    case Code::Compute: return compute(in);
    case Code::Quotient: return in.immediate != 0 ? b_.CreateUDiv(x, y) : floorQuotient(x, y);
    case Code::Bitcast: return b_.CreateBitCast(x, type);
    case Code::Variable: return llvm::IRBuilder<>(preamble_).CreateAlloca(type);
    case Code::Read: return b_.CreateLoad(llvm::cast<llvm::AllocaInst>(x)->getAllocatedType(), x);
    case Code::Assign: return b_.CreateStore(y, x);
    default: fail(SOL_INTERNAL, "a program has an instruction for another kind of device");
  }
}

// For negative x, floor(x / y) is ~(~x / y).
Value* Emitter::floorQuotient(Value* x, Value* y) {
  Value* sign = b_.CreateAShr(x, x->getType()->getScalarSizeInBits() - 1);
  return b_.CreateXor(b_.CreateUDiv(b_.CreateXor(x, sign), y), sign);
}

Value* Emitter::compute(const Instruction& in) {
  const DType from = program_.instructions[in.operands.back()].dtype;
  Value* x = operand(in, 0);
  switch (in.op) {
    case Op::Cast: return cast(x, from, in);
    case Op::Select: return b_.CreateSelect(x, operand(in, 1), operand(in, 2));
    case Op::Neg: return isFloat(from) ? b_.CreateFNeg(x) : b_.CreateNeg(x);
    case Op::Abs:
      if (isFloat(from)) return b_.CreateUnaryIntrinsic(Intrinsic::fabs, x);
      return binary(Op::Max, from, x, isSigned(from) ? b_.CreateNeg(x) : x);
    case Op::Not: return b_.CreateNot(x);
    case Op::Floor: return b_.CreateUnaryIntrinsic(Intrinsic::floor, x);
    case Op::Sqrt: return b_.CreateUnaryIntrinsic(Intrinsic::sqrt, x);
    default: return binary(in.op, from, x, operand(in, 1));
  }
}

Value* Emitter::cast(Value* x, DType from, const Instruction& in) {
  llvm::Type* type = typeOf(in.dtype, in.lanes);
  if (in.dtype == DType::Bool) {
    return b_.CreateNot(binary(Op::Equal, from, x, llvm::Constant::getNullValue(x->getType())));
  }
  if (isFloat(in.dtype) && isFloat(from)) return b_.CreateFPCast(x, type);
  if (isFloat(in.dtype)) return isSigned(from) ? b_.CreateSIToFP(x, type) : b_.CreateUIToFP(x, type);
  // A float out of range gives some integer, and never poison, which could reach an address.
  if (isFloat(from)) {
    llvm::Type* whole = typeOf(in.dtype == DType::U32 || bytesOf(in.dtype) == 8 ? DType::I64 : DType::I32, in.lanes);
    x = b_.CreateFreeze(in.dtype == DType::U64 ? b_.CreateFPToUI(x, whole) : b_.CreateFPToSI(x, whole));
  }
  return b_.CreateIntCast(x, type, isSigned(from));
}

Value* Emitter::binary(Op op, DType dtype, Value* x, Value* y) {
  const bool real = isFloat(dtype);
  switch (op) {
    case Op::Add: return real ? b_.CreateFAdd(x, y) : b_.CreateAdd(x, y);
    case Op::Sub: return real ? b_.CreateFSub(x, y) : b_.CreateSub(x, y);
    case Op::Mul: return real ? b_.CreateFMul(x, y) : b_.CreateMul(x, y);
    case Op::Div: return real ? b_.CreateFDiv(x, y) : isSigned(dtype) ? b_.CreateSDiv(x, y) : b_.CreateUDiv(x, y);
    case Op::Rem: return isSigned(dtype) ? b_.CreateSRem(x, y) : b_.CreateURem(x, y);
    case Op::ShiftLeft: return b_.CreateShl(x, y);
    case Op::ShiftRight: return isSigned(dtype) ? b_.CreateAShr(x, y) : b_.CreateLShr(x, y);
    case Op::And: return b_.CreateAnd(x, y);
    case Op::Or: return b_.CreateOr(x, y);
    case Op::Xor: return b_.CreateXor(x, y);
    case Op::Equal: return real ? b_.CreateFCmpOEQ(x, y) : b_.CreateICmpEQ(x, y);
    case Op::Less:
      if (dtype == DType::Bool) return b_.CreateAnd(b_.CreateNot(x), y);
      return real ? b_.CreateFCmpOLT(x, y) : isSigned(dtype) ? b_.CreateICmpSLT(x, y) : b_.CreateICmpULT(x, y);
    case Op::LessEqual: return real ? b_.CreateFCmpOLE(x, y) : b_.CreateNot(binary(Op::Less, dtype, y, x));
    case Op::Max:
    case Op::Min: {
      // A NaN in x survives the comparison. The test for one in y folds away when y is a constant.
      Value* picked =
          b_.CreateSelect(op == Op::Max ? binary(Op::Less, dtype, x, y) : binary(Op::Less, dtype, y, x), y, x);
      return real ? b_.CreateSelect(b_.CreateFCmpUNO(y, y), y, picked) : picked;
    }
    default: fail(SOL_INTERNAL, "{}: LLVM has no instruction for it", infoOf(op).name);
  }
}

}  // namespace sol::codegen
