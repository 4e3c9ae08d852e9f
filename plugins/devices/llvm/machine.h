// LLVM and lld, as libraries.
#pragma once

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

// Its target must have been registered.
class Machine {
 public:
  explicit Machine(const Processor& processor);
  ~Machine();

  void adopt(llvm::Module& module) const;
  // Verifies the module first.
  void optimize(llvm::Module& module, const char* passes) const;
  // These two use the module up.
  std::string object(llvm::Module& module) const { return write(module, true); }
  std::string assembly(llvm::Module& module) const { return write(module, false); }

 private:
  std::string write(llvm::Module& module, bool binary) const;

  std::unique_ptr<llvm::TargetMachine> machine_;
};

// x86-64 and AArch64.
void registerProcessors();

// For what LLVM takes only as from a command line. It holds for the whole process.
void setOption(const char* option);
// Of the library that is loaded, which an upgrade of the system may change under a plugin.
std::string llvmVersion();

// A shared object that needs no other library.
std::string linkImage(std::span<const std::string_view> objects);
// One whose bytes run as they are: see kit/image.h.
std::string linkFlatImage(std::span<const std::string_view> objects);

// One file with all the objects, and without an index.
std::string archiveOf(std::span<const std::string_view> objects);
// Returns what lld makes of these options and files.
std::string runLinker(const std::vector<std::string>& words);

}  // namespace sol::codegen
