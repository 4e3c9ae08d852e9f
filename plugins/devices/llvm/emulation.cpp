// Compiles a GPU's LLVM module for the host. It is the module that the GPU would get, so tests that run it cover the
// vendor's library of functions and LLVM's passes.
#include "plugins/devices/llvm/emulation.h"

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/Module.h>
#include <llvm/TargetParser/Host.h>

#include "plugins/devices/llvm/simt.h"

namespace sol::codegen {
namespace {

using llvm::Constant;
using llvm::Value;

constexpr int kMostOperands = 16;

Processor host() {
  [[maybe_unused]] static const bool failed =
      llvm::InitializeNativeTarget() || llvm::InitializeNativeTargetAsmPrinter();
  std::vector<std::string> features;
  for (const auto& feature : llvm::sys::getHostCPUFeatures())
    features.push_back((feature.second ? "+" : "-") + feature.first().str());
  std::ranges::sort(features);
  return {llvm::sys::getProcessTriple(), "", fmt::format("{}", fmt::join(features, ","))};
}

class Converter {
 public:
  explicit Converter(llvm::Module& module)
      : module_(module), kernel_(*module.getFunction("run")), b_(module.getContext()) {}

  void convert(const gpu::Limits& needs) {
    kernel_.setCallingConv(llvm::CallingConv::C);
    kernel_.setAttributes({});
    kernel_.clearMetadata();
    kernel_.setLinkage(llvm::Function::InternalLinkage);
    Constant* shared = listOfShared();
    Constant* instructions = divertInstructions();
    const auto addresses =
        std::ranges::count_if(kernel_.args(), [](const auto& x) { return x.getType()->isPointerTy(); });
    add(llvm::ConstantStruct::getAnon({addThread(), instructions, shared, b_.getInt64(addresses),
                                       b_.getInt64(kernel_.arg_size() - addresses), b_.getInt64(needs.threads)}),
        "program")
        ->setLinkage(llvm::GlobalValue::ExternalLinkage);
  }

 private:
  llvm::GlobalVariable* add(Constant* value, const char* name = "") {
    return new llvm::GlobalVariable(module_, value->getType(), false, llvm::GlobalValue::InternalLinkage, value, name);
  }

  llvm::GlobalVariable* addList(std::vector<Constant*> pairs) {
    pairs.insert(pairs.end(), 2, b_.getInt64(0));
    return add(llvm::ConstantStruct::getAnon(pairs));
  }

  Constant* listOfShared() {
    std::vector<Constant*> arrays;
    for (llvm::GlobalVariable& array : module_.globals())
      arrays.insert(arrays.end(),
                    {&array, b_.getInt64(module_.getDataLayout().getTypeAllocSize(array.getValueType()))});
    return addList(arrays);
  }

  Constant* divertInstructions() {
    std::vector<llvm::Function*> foreign;
    std::vector<Constant*> entries;
    for (llvm::Function& function : module_) {
      if (!function.isDeclaration() || (function.isIntrinsic() && !function.isTargetIntrinsic())) continue;
      foreign.push_back(&function);
      entries.insert(entries.end(),
                     {add(llvm::ConstantDataArray::getString(b_.getContext(), function.getName())), b_.getInt64(0)});
    }
    Constant* list = addList(entries);
    b_.SetInsertPointPastAllocas(&kernel_);
    llvm::Type* slot = llvm::ArrayType::get(b_.getInt8Ty(), sizeof(emulation::Register));
    llvm::AllocaInst* registers = b_.CreateAlloca(llvm::ArrayType::get(slot, 1 + kMostOperands));
    registers->setAlignment(llvm::Align(alignof(emulation::Register)));
    auto* type = llvm::FunctionType::get(b_.getVoidTy(), {b_.getPtrTy(), b_.getPtrTy(), b_.getPtrTy()}, false);
    for (size_t i = 0; i < foreign.size(); ++i) {
      while (!foreign[i]->use_empty()) {
        auto* call = llvm::cast<llvm::CallInst>(foreign[i]->user_back());
        b_.SetInsertPoint(call);
        for (unsigned k = 0; k < call->arg_size(); ++k)
          b_.CreateStore(call->getArgOperand(k), b_.CreateConstGEP1_32(slot, registers, k + 1));
        Value* run = b_.CreateLoad(b_.getPtrTy(), b_.CreateConstGEP1_64(b_.getPtrTy(), list, 2 * i + 1));
        b_.CreateCall(
            type, run,
            {b_.CreateConstGEP1_64(b_.getPtrTy(), list, 2 * i), registers, b_.CreateConstGEP1_32(slot, registers, 1)});
        if (!call->getType()->isVoidTy()) call->replaceAllUsesWith(b_.CreateLoad(call->getType(), registers));
        call->eraseFromParent();
      }
      foreign[i]->eraseFromParent();
    }
    return list;
  }

  Constant* addThread() {
    llvm::Function* thread = llvm::Function::Create(llvm::FunctionType::get(b_.getVoidTy(), {b_.getPtrTy()}, false),
                                                    llvm::Function::InternalLinkage, "start", module_);
    b_.SetInsertPoint(llvm::BasicBlock::Create(b_.getContext(), "", thread));
    std::vector<Value*> arguments;
    for (const llvm::Argument& parameter : kernel_.args()) {
      Value* place = b_.CreateConstGEP1_64(b_.getPtrTy(), thread->getArg(0), parameter.getArgNo());
      arguments.push_back(b_.CreateLoad(parameter.getType(), b_.CreateLoad(b_.getPtrTy(), place)));
    }
    b_.CreateCall(&kernel_, arguments);
    b_.CreateRetVoid();
    return thread;
  }

  llvm::Module& module_;
  llvm::Function& kernel_;
  llvm::IRBuilder<> b_;
};

}  // namespace

std::string emulated(llvm::Module& module, const gpu::Limits& needs) {
  const Machine machine(host());
  machine.adopt(module);
  Converter(module).convert(needs);
  machine.optimize(module, "globaldce");
  return linkCode(machine.object(module));
}

}  // namespace sol::codegen
