// LLVM and lld, as libraries.
#pragma once

#include <llvm/Support/TargetSelect.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

namespace llvm {
class Module;
class TargetMachine;
}  // namespace llvm

namespace sol::codegen {

// In LLVM's words.
struct Processor {
  std::string triple;
  std::string name;
  std::string features;
};

// The loop IR is already vectorised, unrolled and hoisted, so a few passes do as well as -O2 in a fraction of its time.
inline constexpr const char* kUsualPasses =
    "function(sroa,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,loop-mssa(licm),adce)";

// Its target must have been registered.
class Machine {
 public:
  explicit Machine(const Processor& processor);
  ~Machine();

  void adopt(llvm::Module& module) const;
  // Verifies the module first.
  void optimize(llvm::Module& module, const char* passes) const;
  // These two consume the module: it cannot be compiled again.
  std::string object(llvm::Module& module) const { return write(module, true); }
  std::string assembly(llvm::Module& module) const { return write(module, false); }

 private:
  std::string write(llvm::Module& module, bool binary) const;

  std::unique_ptr<llvm::TargetMachine> machine_;
};

// Registers one of LLVM's targets, by its name in llvm/Support/TargetSelect.h.
#define SOL_REGISTER_TARGET(name)                                                                        \
  (LLVMInitialize##name##TargetInfo(), LLVMInitialize##name##Target(), LLVMInitialize##name##TargetMC(), \
   LLVMInitialize##name##AsmPrinter())
// Registers LLVM's targets for x86-64 and AArch64.
void registerProcessors();

// For what LLVM takes only as from a command line. It holds for the whole process.
void setOption(const char* option);
// Of the library that is loaded, which an upgrade of the system may change under a plugin.
std::string llvmVersion();

// A shared object that needs no other library.
std::string linkCode(std::string_view object);
// A shared object that runs as it is, without a loader: see runtime/host/code_object.h.
std::string linkFlatCode(std::span<const std::string_view> objects);

// An `ar` archive of the objects, without a symbol index.
std::string archiveOf(std::span<const std::string_view> objects);
// Returns what lld makes of these options and files.
std::string runLinker(const std::vector<std::string>& words);

}  // namespace sol::codegen
