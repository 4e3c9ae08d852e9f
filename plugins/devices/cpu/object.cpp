#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/IntrinsicInst.h>
#include <llvm/IR/Module.h>

#include "kit/image.h"
#include "plugins/devices/cpu/backend.h"
#include "plugins/devices/cpu/emit.h"
#include "plugins/devices/llvm/machine.h"

namespace sol::cpu {
namespace {

// The loop IR is already vectorised, unrolled and hoisted, so a few passes do as well as -O2 in a fraction of its time.
constexpr const char* kPasses =
    "function(sroa,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,loop-mssa(licm),adce)";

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

std::string compileObject(std::span<const Function> functions, const Isa& isa, bool pairsBFloat) {
  codegen::registerProcessors();
  const bool extended = pairsBFloat && !isa.withBFloat.empty();
  const codegen::Machine machine(
      {std::string(isa.triple), std::string(isa.processor), std::string(extended ? isa.withBFloat : isa.features)});
  llvm::LLVMContext context;
  llvm::Module module("kernel", context);
  machine.adopt(module);
  declareNeed(module, isa.needs);
  if (extended) declareNeed(module, kBFloat);
  for (const Function& function : functions) {
    llvm::Function* emitted = emitFunction(module, function.symbol, function.program);
    // Or LLVM splits 512-bit vectors in two.
    emitted->addFnAttr("prefer-vector-width", std::to_string(32 * isa.lanes));
    emitted->addFnAttr("min-legal-vector-width", std::to_string(32 * isa.lanes));
    if (isa.features == "+sve") emitted->addFnAttr(llvm::Attribute::getWithVScaleRangeArgs(context, isa.lanes / 4, 16));
  }
  machine.optimize(module, kPasses);
  if (isa.processor == "x86-64-v3") {
    for (llvm::Function& function : module) hideSplitMasks(function);
  }
  return machine.object(module);
}

}  // namespace sol::cpu
