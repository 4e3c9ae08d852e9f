// The CPU's part of the translation from loop IR to machine code: vectors, masks, the arguments of a SolEntry, and
// the ways around the faults of LLVM's x86 back end.
#include "plugins/devices/cpu/emit.h"

#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/IntrinsicInst.h>
#include <llvm/IR/Module.h>

#include "plugins/devices/cpu/dot_products.h"
#include "plugins/devices/llvm/emitter.h"
#include "plugins/devices/llvm/machine.h"
#include "runtime/host/code_object.h"

namespace sol::cpu {
namespace {

using ir::loop::Code;
using ir::loop::Instruction;
using llvm::Value;
namespace Intrinsic = llvm::Intrinsic;

class CpuEmitter : public codegen::Emitter {
 public:
  CpuEmitter(llvm::Function& function, const ir::loop::Function& program, const Isa& isa,
             std::vector<llvm::Function*> callees)
      : Emitter(function, program), isa_(isa), callees_(std::move(callees)) {}

 private:
  Value* instruction(const Instruction& in) override {
    llvm::Type* type = typeOf(in.dtype, in.lanes);
    Value* x = operand(in, 0);
    Value* y = operand(in, 1);
    switch (in.code) {
      case Code::Symbol: return b_.CreateLoad(type, b_.CreateConstGEP1_64(type, function_.getArg(1), in.immediate));
      case Code::Task: return function_.getArg(2);
      case Code::LaneNumbers: return b_.CreateStepVector(type);
      case Code::Fma: return multiplyAdd(in);
      case Code::Dot: return dotProduct(b_, isa_, static_cast<ir::loop::Factors>(in.immediate), x, y, operand(in, 2));
      case Code::Horizontal: return horizontal(in.op, in.dtype, x);
      case Code::Zip: return zip(x, y, in);
      case Code::Load:
      case Code::Gather: return load(in);
      case Code::Store:
      case Code::Scatter: return store(in);
      case Code::Prefetch:
        return b_.CreateIntrinsic(Intrinsic::prefetch, {b_.getPtrTy()},
                                  {address(in, x), b_.getInt32(0), b_.getInt32(2), b_.getInt32(1)});
      case Code::Compute: return arithmetic(in);
      case Code::Quotient: return quotient(in);
      case Code::Pointer: return address(in, x);
      case Code::Call: return call(in);
      default: return Emitter::instruction(in);
    }
  }

  // A float's maximum or minimum is one instruction, and a second one if the right operand may be NaN. Were that NaN
  // itself passed on, LLVM would merge the two selections into three instructions.
  Value* arithmetic(const Instruction& in) {
    if ((in.op != Op::Max && in.op != Op::Min) || !isFloat(in.dtype)) return Emitter::instruction(in);
    Value* x = operand(in, 0);
    Value* y = operand(in, 1);
    Value* picked = b_.CreateSelect(in.op == Op::Max ? b_.CreateFCmpOLT(x, y) : b_.CreateFCmpOLT(y, x), y, x);
    return b_.CreateSelect(b_.CreateFCmpUNO(y, y), llvm::ConstantFP::getNaN(y->getType()), picked);
  }

  // LLVM's strength reduction computes an address anew inside the innermost loop if it depends on a division by a
  // variable, which it dares not hoist. So it does not get to see where such a quotient comes from.
  Value* quotient(const Instruction& in) {
    Value* result = Emitter::instruction(in);
    return in.lanes > 1 || llvm::isa<llvm::Constant>(operand(in, 1)) ? result : opaque(result);
  }

  Value* opaque(Value* integer) {
    auto* identity = llvm::FunctionType::get(integer->getType(), {integer->getType()}, false);
    llvm::CallInst* same = b_.CreateCall(llvm::InlineAsm::get(identity, "", "=r,0", false), {integer});
    same->setDoesNotAccessMemory();
    same->setDoesNotThrow();
    same->addFnAttr(llvm::Attribute::WillReturn);
    return same;
  }

  // A callee is a SolEntry too, so its buffers and sizes go into arrays on the stack.
  Value* call(const Instruction& in) {
    const auto arrayOf = [&](llvm::Type* type) {
      Value* array = llvm::IRBuilder<>(preamble_).CreateAlloca(llvm::ArrayType::get(type, in.operands.size()));
      for (size_t i = 2, count = 0; i < in.operands.size(); ++i) {
        if (operand(in, i)->getType() == type)
          b_.CreateStore(operand(in, i), b_.CreateConstGEP1_64(type, array, count++));
      }
      return array;
    };
    return b_.CreateCall(callees_.at(in.immediate),
                         {arrayOf(b_.getPtrTy()), arrayOf(b_.getInt64Ty()), operand(in, 0), operand(in, 1)});
  }

  // Without an instruction for it, float64 has the exact product.
  Value* multiplyAdd(const Instruction& in) {
    llvm::Type* type = typeOf(in.dtype, in.lanes);
    if (in.immediate == 0 || isa_.processor != "x86-64-v2")
      return b_.CreateIntrinsic(Intrinsic::fmuladd, {type}, {operand(in, 0), operand(in, 1), operand(in, 2)});
    const auto wide = [&](size_t i) { return b_.CreateFPExt(operand(in, i), typeOf(DType::F64, in.lanes)); };
    Value* const factor = wide(0);
    Value* const product = b_.CreateFMul(factor, wide(1));
    return b_.CreateFPTrunc(b_.CreateFAdd(product, wide(2)), type);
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
    Value* one = opaque(b_.getInt32(1));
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

  const Isa& isa_;
  const std::vector<llvm::Function*> callees_;
  std::map<int, Value*> buffers_;
};

llvm::Function* addFunction(llvm::Module& module, const std::string& symbol, const ir::loop::Function& program,
                            const Isa& isa) {
  std::vector<llvm::Function*> callees;
  for (const ir::loop::Function& callee : program.callees) {
    callees.push_back(addFunction(module, fmt::format("{}_{}", symbol, callees.size()), callee, isa));
    callees.back()->setLinkage(llvm::Function::InternalLinkage);
  }
  llvm::Function* emitted = codegen::addEntry(module, symbol);
  CpuEmitter(*emitted, program, isa, std::move(callees)).run();
  // Or LLVM splits 512-bit vectors in two.
  emitted->addFnAttr("prefer-vector-width", std::to_string(32 * isa.lanes));
  emitted->addFnAttr("min-legal-vector-width", std::to_string(32 * isa.lanes));
  if (isa.features == "+sve")
    emitted->addFnAttr(llvm::Attribute::getWithVScaleRangeArgs(module.getContext(), isa.lanes / 4, 16));
  return emitted;
}

bool hasIntegerDots(const ir::loop::Function& program) {
  return std::ranges::any_of(program.instructions,
                             [](const Instruction& in) { return in.code == Code::Dot && !isFloat(in.dtype); });
}

void declareNeed(llvm::Module& module, std::string_view feature) {
  llvm::IRBuilder<> b(module.getContext());
  auto* mark = llvm::cast<llvm::GlobalVariable>(
      module.getOrInsertGlobal(SOL_NEEDS_PREFIX + std::string(feature), b.getInt8Ty()));
  mark->setInitializer(b.getInt8(1));
  mark->setConstant(true);
  mark->setLinkage(llvm::GlobalValue::WeakAnyLinkage);
}

// For AVX2, LLVM 22 splits a masked access that is wider than a register. If it then finds a part of a variable mask to
// be all false, it accesses that part with no mask at all. So each such mask gains a term that LLVM cannot know is
// false.
void hideSplitMasks(llvm::Function& function) {
  constexpr unsigned kRegisterBits = 256;
  const auto isMask = [](const llvm::Value* x) {
    return x->getType()->isIntOrIntVectorTy(1) && !llvm::isa<llvm::Constant>(x);
  };
  for (llvm::Instruction& instruction : llvm::instructions(function)) {
    auto* access = llvm::dyn_cast<llvm::IntrinsicInst>(&instruction);
    if (access == nullptr || !access->getCalledFunction()->getName().starts_with("llvm.masked.")) continue;
    const llvm::Value* data = access->getType()->isVoidTy() ? access->getArgOperand(0) : access;
    if (data->getType()->getPrimitiveSizeInBits() <= kRegisterBits) continue;
    for (llvm::Use& operand : access->args()) {
      if (!isMask(operand)) continue;
      llvm::IRBuilder<> b(access);
      llvm::Value* never = b.CreateIsNeg(function.getArg(2));  // The task's number.
      const auto lanes = llvm::cast<llvm::VectorType>(operand->getType())->getElementCount();
      operand.set(b.CreateOr(operand, b.CreateVectorSplat(lanes, never)));
    }
  }
}

}  // namespace

std::string compileObject(std::span<const Entry> functions, const Machine& target) {
  const Isa& isa = target.isa;
  codegen::registerProcessors();
  const bool extended = target.pairsBFloat && !isa.withBFloat.empty();
  std::string features(extended ? isa.withBFloat : isa.features);
  const bool multipliesBytes = target.bytes != nullptr && hasIntegerDots(functions.front().program);
  if (multipliesBytes) features += fmt::format(",{}", target.bytes->features);
  const codegen::Machine machine({std::string(isa.triple), std::string(isa.processor), features});
  llvm::LLVMContext context;
  llvm::Module module("kernel", context);
  machine.adopt(module);
  declareNeed(module, isa.needs);
  if (extended) declareNeed(module, kBFloat);
  if (multipliesBytes) declareNeed(module, target.bytes->name);
  for (const Entry& function : functions) addFunction(module, function.symbol, function.program, isa);
  machine.optimize(module, codegen::kUsualPasses);
  if (isa.processor == "x86-64-v3") {
    for (llvm::Function& function : module) hideSplitMasks(function);
  }
  return machine.object(module);
}

}  // namespace sol::cpu
