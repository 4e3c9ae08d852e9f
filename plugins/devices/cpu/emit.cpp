// Loop IR to LLVM IR, one instruction at a time.
#include "plugins/devices/cpu/emit.h"

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/IntrinsicsAArch64.h>
#include <llvm/IR/IntrinsicsX86.h>
#include <llvm/IR/Module.h>

#include <map>
#include <numeric>

#include "sdk/error.h"

namespace sol::cpu {
namespace {

using ir::Op;
using ir::loop::Code;
using ir::loop::Instruction;
using llvm::Value;
namespace Intrinsic = llvm::Intrinsic;

class Emitter {
 public:
  Emitter(llvm::Function& function, const ir::loop::Program& program)
      : function_(function), program_(program), b_(function.getContext()), values_(program.instructions.size()) {}

  void run() {
    llvm::BasicBlock* entry = newBlock();
    llvm::BasicBlock* start = newBlock();
    b_.SetInsertPoint(entry);
    preamble_ = b_.CreateBr(start);
    b_.SetInsertPoint(start);
    block(program_.body);
    b_.CreateRetVoid();
  }

 private:
  llvm::BasicBlock* newBlock() { return llvm::BasicBlock::Create(b_.getContext(), "", &function_); }

  llvm::Type* typeOf(DType dtype, int lanes) {
    llvm::Type* element = b_.getIntNTy(dtype == DType::Bool ? 1 : 8 * bytesOf(dtype));  // 16-bit floats too.
    if (isFloat(dtype) && !isHalf(dtype)) element = dtype == DType::F64 ? b_.getDoubleTy() : b_.getFloatTy();
    return lanes == 1 ? element : llvm::FixedVectorType::get(element, lanes);
  }

  // Booleans are bits in registers, and bytes in memory.
  llvm::Type* storedType(DType dtype, int lanes) { return typeOf(dtype == DType::Bool ? DType::U8 : dtype, lanes); }

  Value* operand(const Instruction& in, size_t i) { return i < in.operands.size() ? values_[in.operands[i]] : nullptr; }

  void block(const std::vector<int>& ids) {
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

  void loop(int id, const Instruction& in) {
    llvm::BasicBlock* before = b_.GetInsertBlock();
    llvm::BasicBlock* body = newBlock();
    llvm::BasicBlock* after = newBlock();
    b_.CreateCondBr(b_.CreateICmpSLT(operand(in, 0), operand(in, 1)), body, after);
    b_.SetInsertPoint(body);
    llvm::PHINode* counter = b_.CreatePHI(b_.getInt64Ty(), 2);
    counter->addIncoming(operand(in, 0), before);
    values_[id] = counter;
    block(in.body);
    Value* next = b_.CreateNSWAdd(counter, b_.getInt64(in.immediate));
    counter->addIncoming(next, b_.GetInsertBlock());
    b_.CreateCondBr(b_.CreateICmpSLT(next, operand(in, 1)), body, after);
    b_.SetInsertPoint(after);
  }

  void branch(const Instruction& in) {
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

  Value* instruction(const Instruction& in) {
    llvm::Type* type = typeOf(in.dtype, in.lanes);
    Value* x = operand(in, 0);
    Value* y = operand(in, 1);
    switch (in.code) {
      case Code::Constant:
        if (isHalf(in.dtype)) return llvm::ConstantInt::get(type, in.value.bits(in.dtype));
        return isFloat(in.dtype) ? llvm::ConstantFP::get(type, in.value.real)
                                 : llvm::ConstantInt::get(type, in.value.integer, isSigned(in.dtype));
      case Code::Symbol: return b_.CreateLoad(type, b_.CreateConstGEP1_64(type, function_.getArg(1), in.immediate));
      case Code::Task: return function_.getArg(2);
      case Code::LaneNumbers: return b_.CreateStepVector(type);
      case Code::Splat: return b_.CreateVectorSplat(in.lanes, x);
      case Code::Compute: return compute(in);
      case Code::Fma: return b_.CreateIntrinsic(Intrinsic::fmuladd, {type}, {x, y, operand(in, 2)});
      case Code::Dot: return dot(x, y, operand(in, 2), in.lanes);
      case Code::Quotient: return in.immediate != 0 ? b_.CreateUDiv(x, y) : floorQuotient(x, y);
      case Code::Bitcast: return b_.CreateBitCast(x, type);
      case Code::Horizontal: return horizontal(in.op, in.dtype, x);
      case Code::Zip: return zip(x, y, in);
      case Code::Load:
      case Code::Gather: return load(in);
      case Code::Store:
      case Code::Scatter: return store(in);
      case Code::Prefetch:
        return b_.CreateIntrinsic(Intrinsic::prefetch, {b_.getPtrTy()},
                                  {address(in, x), b_.getInt32(0), b_.getInt32(2), b_.getInt32(1)});
      case Code::Variable: return llvm::IRBuilder<>(preamble_).CreateAlloca(type);
      case Code::Read: return b_.CreateLoad(type, x);
      case Code::Assign: return b_.CreateStore(y, x);
      default: fail(SOL_INTERNAL, "the CPU emitter met an unknown instruction");
    }
  }

  // Only AVX-512 and NEON have it.
  Value* dot(Value* x, Value* y, Value* sum, int lanes) {
    llvm::Type* pairs = llvm::FixedVectorType::get(b_.getBFloatTy(), 2 * lanes);
    const std::array operands{sum, b_.CreateBitCast(x, pairs), b_.CreateBitCast(y, pairs)};
    return lanes == 16 ? b_.CreateIntrinsic(Intrinsic::x86_avx512bf16_dpbf16ps_512, {}, operands)
                       : b_.CreateIntrinsic(Intrinsic::aarch64_neon_bfdot, {sum->getType(), pairs}, operands);
  }

  // For negative x, floor(x / y) is ~(~x / y).
  Value* floorQuotient(Value* x, Value* y) {
    Value* sign = b_.CreateAShr(x, x->getType()->getScalarSizeInBits() - 1);
    return b_.CreateXor(b_.CreateUDiv(b_.CreateXor(x, sign), y), sign);
  }

  Value* compute(const Instruction& in) {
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

  Value* cast(Value* x, DType from, const Instruction& in) {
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

  Value* binary(Op op, DType dtype, Value* x, Value* y) {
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
        return real ? b_.CreateFCmpOLT(x, y) : isSigned(dtype) ? b_.CreateICmpSLT(x, y) : b_.CreateICmpULT(x, y);
      case Op::LessEqual: return real ? b_.CreateFCmpOLE(x, y) : b_.CreateNot(binary(Op::Less, dtype, y, x));
      case Op::Max:
      case Op::Min: {
        // A NaN in x survives the comparison. The test for one in y folds away when y is a constant.
        Value* picked =
            b_.CreateSelect(op == Op::Max ? binary(Op::Less, dtype, x, y) : binary(Op::Less, dtype, y, x), y, x);
        return real ? b_.CreateSelect(b_.CreateFCmpUNO(y, y), y, picked) : picked;
      }
      default: fail(SOL_INTERNAL, "{}: the CPU emitter has no instruction for it", infoOf(op).name);
    }
  }

  // Every `step`th of `count` lanes, from `first`.
  Value* lanesOf(Value* x, int first, int count, int step) {
    llvm::SmallVector<int> picks;
    for (int i = 0; i < count; ++i) picks.push_back(first + i * step);
    return b_.CreateShuffleVector(x, picks);
  }

  Value* zip(Value* x, Value* y, const Instruction& in) {
    llvm::SmallVector<int> picks;
    for (int i = 0; i < in.lanes; ++i)
      picks.push_back((static_cast<int>(in.immediate) * in.lanes + i) / 2 + i % 2 * in.lanes);
    return b_.CreateShuffleVector(x, y, picks);
  }

  Value* horizontal(Op op, DType dtype, Value* x) {
    if (op == Op::And) return b_.CreateAndReduce(x);
    for (auto half = static_cast<int>(llvm::cast<llvm::FixedVectorType>(x->getType())->getNumElements() / 2); half > 0;
         half /= 2) {
      Value* low = lanesOf(x, 0, half, 1);
      x = binary(op, dtype, low, lanesOf(x, half, half, 1));
    }
    return b_.CreateExtractElement(x, uint64_t{0});
  }

  Value* address(const Instruction& in, Value* offset, Value* laneOffsets = nullptr) {
    Value*& base = buffers_[in.buffer];
    if (base == nullptr && in.buffer == ir::loop::kScratch) base = function_.getArg(3);
    if (base == nullptr) {
      llvm::IRBuilder<> early(preamble_);
      base = early.CreateLoad(b_.getPtrTy(), early.CreateConstGEP1_64(b_.getPtrTy(), function_.getArg(0), in.buffer));
    }
    Value* pointer = b_.CreateGEP(storedType(in.dtype, 1), base, offset);
    return laneOffsets == nullptr ? pointer : b_.CreateGEP(storedType(in.dtype, 1), pointer, laneOffsets);
  }

  // Reads twice the lanes and keeps the even ones. The odd ones are masked, because the last may be past the buffer.
  Value* loadEveryOther(const Instruction& in, Value* mask) {
    if (mask == nullptr) mask = llvm::Constant::getAllOnesValue(typeOf(DType::Bool, in.lanes));
    llvm::SmallVector<int> spread;
    for (int i = 0; i < in.lanes; ++i) spread.append({i, in.lanes});
    mask = b_.CreateShuffleVector(mask, llvm::Constant::getNullValue(mask->getType()), spread);
    llvm::Type* wide = storedType(in.dtype, 2 * in.lanes);
    Value* both = b_.CreateMaskedLoad(wide, address(in, operand(in, 0)), llvm::Align(bytesOf(in.dtype)), mask,
                                      llvm::Constant::getNullValue(wide));
    return lanesOf(both, 0, in.lanes, 2);
  }

  Value* load(const Instruction& in) {
    llvm::Type* type = storedType(in.dtype, in.lanes);
    const llvm::Align alignment(bytesOf(in.dtype));
    Value* zero = llvm::Constant::getNullValue(type);
    Value* loaded = nullptr;
    if (in.code == Code::Gather) {
      loaded =
          b_.CreateMaskedGather(type, address(in, operand(in, 0), operand(in, 1)), alignment, operand(in, 2), zero);
    } else if (in.immediate == 2) {
      loaded = loadEveryOther(in, operand(in, 1));
    } else if (Value* mask = operand(in, 1)) {
      loaded = b_.CreateMaskedLoad(type, address(in, operand(in, 0)), alignment, mask, zero);
    } else {
      llvm::LoadInst* plain = b_.CreateAlignedLoad(type, address(in, operand(in, 0)), alignment);
      if (in.buffer != ir::loop::kScratch && in.buffer < program_.inputs) {
        plain->setMetadata(llvm::LLVMContext::MD_invariant_load, llvm::MDNode::get(b_.getContext(), {}));
      }
      loaded = plain;
    }
    return in.dtype == DType::Bool ? b_.CreateICmpNE(loaded, zero) : loaded;
  }

  // For AVX-512, LLVM 22 turns a truncating store with a constant mask of one lane into a store of the wide element.
  Value* concealed(Value* mask) {
    auto* identity = llvm::FunctionType::get(b_.getInt32Ty(), {b_.getInt32Ty()}, false);
    llvm::CallInst* one = b_.CreateCall(llvm::InlineAsm::get(identity, "", "=r,0", false), {b_.getInt32(1)});
    one->setDoesNotAccessMemory();
    return b_.CreateSelect(b_.CreateIsNotNull(one), mask, llvm::Constant::getNullValue(mask->getType()));
  }

  Value* store(const Instruction& in) {
    Value* data =
        in.dtype == DType::Bool ? b_.CreateZExt(operand(in, 0), storedType(in.dtype, in.lanes)) : operand(in, 0);
    const llvm::Align alignment(bytesOf(in.dtype));
    if (in.code == Code::Scatter) {
      return b_.CreateMaskedScatter(data, address(in, operand(in, 1), operand(in, 2)), alignment, operand(in, 3));
    }
    if (Value* mask = operand(in, 2)) {
      return b_.CreateMaskedStore(data, address(in, operand(in, 1)), alignment,
                                  bytesOf(in.dtype) < 4 ? concealed(mask) : mask);
    }
    return b_.CreateAlignedStore(data, address(in, operand(in, 1)), alignment);
  }

  llvm::Function& function_;
  const ir::loop::Program& program_;
  llvm::IRBuilder<> b_;
  llvm::Instruction* preamble_ = nullptr;  // Variables and buffer addresses go before it.
  std::vector<Value*> values_;
  std::map<int, Value*> buffers_;
};

}  // namespace

llvm::Function* emitFunction(llvm::Module& module, const std::string& symbol, const ir::loop::Program& program) {
  llvm::IRBuilder<> types(module.getContext());
  auto* type = llvm::FunctionType::get(
      types.getVoidTy(), {types.getPtrTy(), types.getPtrTy(), types.getInt64Ty(), types.getPtrTy()}, false);
  llvm::Function* function = llvm::Function::Create(type, llvm::Function::ExternalLinkage, symbol, module);
  function->addFnAttr(llvm::Attribute::NoUnwind);
  Emitter(*function, program).run();
  return function;
}

}  // namespace sol::cpu
