// Loop IR for the Vector Engine. Scalars are LLVM's own, and vectors are as vectors.h has them.
#include "plugins/devices/ve/emit.h"

#include <llvm/IR/Module.h>
#include <llvm/TargetParser/Host.h>

#include "plugins/devices/llvm/emitter.h"
#include "plugins/devices/llvm/machine.h"
#include "plugins/devices/ve/spilling.h"
#include "plugins/devices/ve/vectors.h"

namespace sol::ve {
namespace {

using ir::Op;
using ir::loop::Code;
using ir::loop::Instruction;

class VeEmitter : public codegen::Emitter {
 public:
  VeEmitter(llvm::Function& function, const ir::loop::Function& program, bool emulated)
      : Emitter(function, program), v_(b_, emulated) {}

 private:
  const Instruction& source(const Instruction& in, size_t i) const { return program_.instructions[in.operands[i]]; }

  Value* instruction(const Instruction& in) override {
    const bool takesVector = (in.code == Code::Assign || in.code == Code::Horizontal) && source(in, 0).lanes > 1;
    if (in.code == Code::Prefetch) return nullptr;
    if (in.lanes == 1 && !takesVector) return scalar(in);
    v_.setLanes(takesVector ? source(in, 0).lanes : in.lanes);
    return vector(in);
  }

  Value* scalar(const Instruction& in) {
    llvm::Type* type = typeOf(in.dtype, 1);
    Value* x = operand(in, 0);
    // For scalars these would be calls, which keep no vector register.
    if (in.code == Code::Fma || (in.code == Code::Compute && (in.op == Op::Floor || in.op == Op::Sqrt))) {
      v_.setLanes(1);
      const auto lane = [&](size_t i) { return v_.splat(wordOf(operand(in, i), in.dtype)); };
      return firstLane(
          in.code == Code::Fma ? v_.fma(in.dtype, lane(0), lane(1), lane(2)) : v_.unary(in.op, in.dtype, lane(0)),
          in.dtype);
    }
    switch (in.code) {
      case Code::Symbol: return b_.CreateLoad(type, b_.CreateConstGEP1_64(type, function_.getArg(1), in.immediate));
      case Code::Task: return function_.getArg(2);
      case Code::Load: {
        Value* loaded = b_.CreateLoad(storedType(in.dtype, 1), address(in, x));
        return in.dtype == DType::Bool ? b_.CreateIsNotNull(loaded) : loaded;
      }
      case Code::Store:
        return b_.CreateStore(in.dtype == DType::Bool ? b_.CreateZExt(x, b_.getInt8Ty()) : x,
                              address(in, operand(in, 1)));
      default: return Emitter::instruction(in);
    }
  }

  Value* vector(const Instruction& in) {
    Value* x = operand(in, 0);
    Value* y = operand(in, 1);
    switch (in.code) {
      case Code::Splat: return v_.splat(wordOf(x, in.dtype));
      case Code::LaneNumbers: return v_.call("vseq_vl", {});
      case Code::Compute: return compute(in);
      case Code::Fma: return v_.fma(in.dtype, x, y, operand(in, 2));
      case Code::Quotient: {  // For negative x, floor(x / y) is ~(~x / y).
        if (in.immediate != 0) return v_.binary(Op::Div, DType::I64, x, y);
        Value* sign = v_.binary(Op::ShiftRight, DType::I64, x, v_.constant(63));
        return v_.binary(Op::Xor, DType::I64,
                         v_.binary(Op::Div, DType::I64, v_.binary(Op::Xor, DType::I64, x, sign), y), sign);
      }
      case Code::Bitcast: return v_.bitcast(x, source(in, 0).dtype, in.dtype);
      case Code::Horizontal: return horizontal(in, x);
      case Code::Zip: return zip(in, x, y);
      case Code::Load:
        return y == nullptr && bytesOf(in.dtype) >= 4
                   ? v_.call("vld" + part(in.dtype, true) + "_vssl", {b_.getInt64(stride(in)), address(in, x)})
                   : gather(in, strided(in, x), y);
      case Code::Gather: return gather(in, scattered(in, x, y), operand(in, 2));
      case Code::Store:
        if (bytesOf(in.dtype) < 4) return scatter(in, x, strided(in, y), operand(in, 2));
        return store("vst" + part(in.dtype, false) + "_vss", {x, b_.getInt64(bytesOf(in.dtype)), address(in, y)},
                     operand(in, 2));
      case Code::Scatter: return scatter(in, x, scattered(in, y, operand(in, 2)), operand(in, 3));
      case Code::Variable: return v_.newVariable(preamble_);
      case Code::Read: return v_.read(x);
      case Code::Assign: v_.assign(x, y); return nullptr;
      default: fail(SOL_INTERNAL, "a program has an instruction that the Vector Engine lacks");
    }
  }

  Value* compute(const Instruction& in) {
    const DType from = source(in, in.operands.size() - 1).dtype;
    if (in.op == Op::Cast) return v_.cast(operand(in, 0), from, in.dtype);
    if (in.op == Op::Select) return v_.select(operand(in, 0), operand(in, 1), operand(in, 2));
    return in.operands.size() == 1 ? v_.unary(in.op, from, operand(in, 0))
                                   : v_.binary(in.op, from, operand(in, 0), operand(in, 1));
  }

  Value* wordOf(Value* x, DType dtype) {
    if (dtype == DType::F64) return b_.CreateBitCast(x, b_.getInt64Ty());
    if (dtype == DType::F32)
      return b_.CreateShl(b_.CreateZExt(b_.CreateBitCast(x, b_.getInt32Ty()), b_.getInt64Ty()), 32);
    return b_.CreateIntCast(x, b_.getInt64Ty(), isSigned(dtype) && !isHalf(dtype));
  }

  Value* horizontal(const Instruction& in, Value* x) {
    for (int half = source(in, 0).lanes / 2; half > 0; half /= 2) {
      v_.setLanes(half);
      x = v_.binary(in.op, in.dtype, x, v_.call("vmv_vsvl", {b_.getInt32(half), x}));
    }
    return firstLane(x, in.dtype);
  }

  Value* firstLane(Value* x, DType dtype) {
    Value* word = v_.call("lvsl_svs", {x, b_.getInt32(0)});
    if (dtype == DType::F32) word = b_.CreateLShr(word, 32);
    llvm::Type* type = typeOf(dtype, 1);
    return b_.CreateBitCast(b_.CreateTrunc(word, b_.getIntNTy(type->getPrimitiveSizeInBits())), type);
  }

  // The address of a word in a stack buffer that holds three registers.
  Value* spareWord(Value* position) {
    if (spare_ == nullptr) spare_ = llvm::IRBuilder<>(preamble_).CreateAlloca(b_.getInt64Ty(), b_.getInt32(3 * kLanes));
    return b_.CreateGEP(b_.getInt64Ty(), spare_, position);
  }

  Value* zip(const Instruction& in, Value* x, Value* y) {
    v_.call("vst_vssl", {x, b_.getInt64(16), spareWord(b_.getInt64(0))});
    v_.call("vst_vssl", {y, b_.getInt64(16), spareWord(b_.getInt64(1))});
    return v_.call("vld_vssl", {b_.getInt64(8), spareWord(b_.getInt64(in.immediate * in.lanes))});
  }

  // Which part of a word an instruction for memory moves.
  static std::string part(DType dtype, bool loads) {
    if (bytesOf(dtype) == 8) return "";
    return dtype == DType::F32 ? "u" : !loads ? "l" : dtype == DType::I32 ? "lsx" : "lzx";
  }

  static int64_t stride(const Instruction& in) {
    return bytesOf(in.dtype) * (in.code == Code::Load && in.immediate == 2 ? 2 : 1);
  }

  Value* address(const Instruction& in, Value* offset) {
    Value* base = function_.getArg(3);
    if (in.buffer != ir::loop::kScratch) {
      llvm::IRBuilder<> early(preamble_);
      base = early.CreateLoad(b_.getPtrTy(), early.CreateConstGEP1_64(b_.getPtrTy(), function_.getArg(0), in.buffer));
    }
    return b_.CreateGEP(storedType(in.dtype, 1), base, offset);
  }

  // These two give each lane's address.
  Value* strided(const Instruction& in, Value* offset) { return scattered(in, offset, v_.call("vseq_vl", {})); }
  Value* scattered(const Instruction& in, Value* offset, Value* steps) {
    return v_.binary(Op::Add, DType::U64, v_.splat(b_.CreatePtrToInt(address(in, offset), b_.getInt64Ty())),
                     v_.binary(Op::Mul, DType::U64, steps, v_.constant(stride(in))));
  }

  // Only a gather takes a mask, and none takes less than four bytes. So a narrower element is cut from its four.
  Value* gather(const Instruction& in, Value* addresses, Value* condition) {
    const bool narrow = bytesOf(in.dtype) < 4;
    Value* within = narrow ? v_.binary(Op::And, DType::U64, addresses, v_.constant(3)) : nullptr;
    // The zeros say that the addresses may be anywhere.
    std::vector<Value*> operands{narrow ? v_.binary(Op::Xor, DType::U64, addresses, within) : addresses, b_.getInt64(0),
                                 b_.getInt64(0)};
    if (condition != nullptr) operands.insert(operands.end(), {v_.maskOf(condition), v_.constant(0)});
    Value* words = v_.call("vgt" + part(in.dtype, true) + (condition != nullptr ? "_vvssmvl" : "_vvssl"), operands);
    if (!narrow) return words;
    words = v_.binary(Op::ShiftRight, DType::U64, words, v_.binary(Op::Mul, DType::U64, within, v_.constant(8)));
    return in.dtype == DType::Bool ? v_.cast(v_.extended(words, DType::U8), DType::U8, DType::Bool)
                                   : v_.extended(words, in.dtype);
  }

  Value* store(const std::string& instruction, std::vector<Value*> operands, Value* condition) {
    if (condition != nullptr) operands.push_back(v_.maskOf(condition));
    return v_.call(instruction + (condition != nullptr ? "ml" : "l"), operands);
  }

  // Narrow elements are stored one by one.
  Value* scatter(const Instruction& in, Value* x, Value* addresses, Value* condition) {
    if (bytesOf(in.dtype) >= 4)
      return store("vsc" + part(in.dtype, false) + "_vvss", {x, addresses, b_.getInt64(0), b_.getInt64(0)}, condition);
    const std::array registers{x, addresses, condition != nullptr ? condition : v_.constant(1)};
    for (size_t i = 0; i < registers.size(); ++i)
      v_.call("vst_vssl", {registers[i], b_.getInt64(8), spareWord(b_.getInt64(i * kLanes))});
    llvm::BasicBlock* before = b_.GetInsertBlock();
    const auto block = [&] { return llvm::BasicBlock::Create(b_.getContext(), "", &function_); };
    const auto [test, write, next, after] = std::array{block(), block(), block(), block()};
    b_.CreateBr(test);
    b_.SetInsertPoint(test);
    llvm::PHINode* lane = b_.CreatePHI(b_.getInt64Ty(), 2);
    const auto word = [&](int64_t i) {
      return b_.CreateLoad(b_.getInt64Ty(), spareWord(b_.CreateAdd(lane, b_.getInt64(i * kLanes))));
    };
    b_.CreateCondBr(b_.CreateIsNotNull(word(2)), write, next);
    b_.SetInsertPoint(write);
    b_.CreateStore(b_.CreateTrunc(word(0), storedType(in.dtype, 1)), b_.CreateIntToPtr(word(1), b_.getPtrTy()));
    b_.CreateBr(next);
    b_.SetInsertPoint(next);
    Value* following = b_.CreateAdd(lane, b_.getInt64(1));
    lane->addIncoming(b_.getInt64(0), before);
    lane->addIncoming(following, next);
    b_.CreateCondBr(b_.CreateICmpSLT(following, b_.getInt64(in.lanes)), test, after);
    b_.SetInsertPoint(after);
    return nullptr;
  }

  Vectors v_;
  Value* spare_ = nullptr;
};

void registerTarget() {
  SOL_REGISTER_TARGET(VE);
  codegen::registerProcessors();
  // Each of these would keep more vectors alive than spillVectors() has counted.
  for (const char* option : {"-disable-machine-licm", "-disable-machine-cse", "-disable-machine-sink", "-disable-cgp",
                             "-enable-misched=false", "-pre-RA-sched=source"})
    codegen::setOption(option);
}

}  // namespace

std::string compileObject(std::span<const cpu::Entry> functions, bool emulated) {
  [[maybe_unused]] static const bool registered = (registerTarget(), true);
  const codegen::Machine machine(emulated ? codegen::Processor{llvm::sys::getProcessTriple()}
                                          : codegen::Processor{"ve-unknown-linux-gnu", "", "+vpu"});
  llvm::LLVMContext context;
  llvm::Module module("kernel", context);
  machine.adopt(module);
  for (const auto& [symbol, program] : functions) {
    llvm::Function* function = codegen::addEntry(module, symbol);
    if (emulated) function->addFnAttr(llvm::Attribute::OptimizeNone);
    if (emulated) function->addFnAttr(llvm::Attribute::NoInline);
    VeEmitter(*function, program, emulated).run();
  }
  machine.optimize(module, emulated ? "verify" : "function(sroa,early-cse,simplifycfg,adce)");
  for (llvm::Function& function : module) {
    if (!emulated && !function.isDeclaration()) spillVectors(function);
  }
  return machine.object(module);
}

}  // namespace sol::ve
