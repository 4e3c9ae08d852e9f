#include "plugins/devices/llvm/machine.h"

#include <llvm-c/Core.h>
#include <llvm-c/Support.h>
#include <llvm-c/Transforms/PassBuilder.h>
#include <llvm/CodeGen/MachineFunction.h>
#include <llvm/CodeGen/MachineModuleInfo.h>
#include <llvm/Config/llvm-config.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Target/TargetMachine.h>

#include <deque>

#include "sdk/error.h"

namespace sol::codegen {
namespace {

// LLVM 22's SPIR-V writer remembers its labels' ids from module to module, by the address of their MachineFunction. A
// later function at the same address would get those ids, and be invalid. So each address is kept for good, which costs
// a few kilobytes.
class PassesWithOwnAddresses : public llvm::legacy::PassManager {
 public:
  void add(llvm::Pass* pass) override {
    if (pass->getPassID() == &llvm::MachineModuleInfoWrapperPass::ID)
      owner_ = static_cast<llvm::MachineModuleInfoWrapperPass*>(pass);
    if (pass->getPassName() == "Free MachineFunction") {
      delete pass;
    } else {
      PassManager::add(pass);
    }
  }

  void keepAddresses(const llvm::Module& module) const {
    static auto* const kept = new std::deque<llvm::MachineModuleInfo>;
    const llvm::MachineModuleInfo& all = kept->emplace_back(std::move(owner_->getMMI()));
    for (const llvm::Function& function : module) {
      if (llvm::MachineFunction* code = all.getMachineFunction(function)) std::destroy_at(code);
    }
  }

 private:
  llvm::MachineModuleInfoWrapperPass* owner_ = nullptr;
};

}  // namespace

Machine::Machine(const Processor& processor) {
  const llvm::Triple triple(processor.triple);
  std::string error;
  const llvm::Target* target = llvm::TargetRegistry::lookupTarget(triple, error);
  if (target == nullptr) fail(SOL_UNAVAILABLE, "LLVM has no target for {}: {}", processor.triple, error);
  machine_.reset(target->createTargetMachine(triple, processor.name, processor.features, {}, llvm::Reloc::PIC_,
                                             std::nullopt, llvm::CodeGenOptLevel::Default));
}

Machine::~Machine() = default;

void Machine::adopt(llvm::Module& module) const {
  module.setTargetTriple(machine_->getTargetTriple());
  module.setDataLayout(machine_->createDataLayout());
}

void Machine::optimize(llvm::Module& module, const char* passes) const {
  std::string complaint;
  if (llvm::raw_string_ostream stream(complaint); llvm::verifyModule(module, &stream))
    fail(SOL_INTERNAL, "the plugin made invalid LLVM IR: {}", complaint);
  LLVMPassBuilderOptionsRef options = LLVMCreatePassBuilderOptions();
  LLVMErrorRef error =
      LLVMRunPasses(llvm::wrap(&module), passes, reinterpret_cast<LLVMTargetMachineRef>(machine_.get()), options);
  LLVMDisposePassBuilderOptions(options);
  if (error != nullptr) fail(SOL_INTERNAL, "LLVM refused its passes: {}", llvm::toString(llvm::unwrap(error)));
}

std::string Machine::write(llvm::Module& module, bool binary) const {
  llvm::SmallString<0> bytes;
  llvm::raw_svector_ostream stream(bytes);
  llvm::legacy::PassManager usual;
  PassesWithOwnAddresses careful;
  llvm::legacy::PassManager& passes = machine_->getTargetTriple().isSPIRV() ? careful : usual;
  if (machine_->addPassesToEmitFile(passes, stream, nullptr,
                                    binary ? llvm::CodeGenFileType::ObjectFile : llvm::CodeGenFileType::AssemblyFile))
    fail(SOL_INTERNAL, "LLVM cannot write code for {}", machine_->getTargetTriple().str());
  passes.run(module);
  if (&passes == &careful) careful.keepAddresses(module);
  return std::string(bytes);
}

void registerProcessors() {
  [[maybe_unused]] static const bool registered = (SOL_REGISTER_TARGET(X86), SOL_REGISTER_TARGET(AArch64), true);
}

void setOption(const char* option) {
  const std::array words{"sol", option};
  LLVMParseCommandLineOptions(words.size(), words.data(), nullptr);
}

std::string llvmVersion() {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned patch = 0;
  LLVMGetVersion(&major, &minor, &patch);
  return fmt::format("{}.{}.{}", major, minor, patch);
}

}  // namespace sol::codegen
