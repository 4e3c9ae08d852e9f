// sol-pack: makes a deployed model's library, so that a user needs no compiler. It is a program because libsol links no
// LLVM, and it is no task of the daemon's because it reads what a client has made.
//
// usage: sol-pack object | static RUNTIME | shared RUNTIME SONAME
// It reads LLVM IR from standard input, and writes the file to standard output.
#include <llvm/AsmParser/Parser.h>
#include <llvm/IR/Module.h>
#include <llvm/ObjCopy/ConfigManager.h>
#include <llvm/ObjCopy/ObjCopy.h>
#include <llvm/Object/ArchiveWriter.h>
#include <llvm/Support/SourceMgr.h>
#include <unistd.h>

#include "plugins/devices/llvm/machine.h"
#include "sdk/error.h"
#include "support/os/descriptor.h"
#include "support/os/process.h"

namespace sol::codegen {
namespace {

template <class T>
T taken(llvm::Expected<T> result) {
  if (!result) fail(SOL_INTERNAL, "{}", llvm::toString(result.takeError()));
  return std::move(*result);
}

// The library must name the C library's files as dependencies, and a glibc before 2.34 has three. It is linked against
// empty stand-ins with their names.
std::string sharedLibrary(const Descriptor& object, const Descriptor& empty, const std::string& runtime,
                          const std::string& name) {
  // Its threads never end, so it must stay loaded.
  std::vector<std::string> words{
      "-shared", "-soname", name, "-z", "now", "-z", "nodelete", "-Bsymbolic", descriptorPath(object.get()), runtime};
  std::vector<Descriptor> standIns;
  for (const char* needed : {"libc.so.6", "libdl.so.2", "libpthread.so.0"}) {
    standIns.push_back(sealedFile(runLinker({"-shared", "-soname", needed, descriptorPath(empty.get())})));
    words.push_back(descriptorPath(standIns.back().get()));
  }
  return runLinker(words);
}

// One object in which the runtime's symbols are local, so that any two models link into one program.
std::string staticLibrary(const Descriptor& object, const std::string& runtime) {
  const std::string merged = runLinker({"-r", descriptorPath(object.get()), runtime});
  llvm::objcopy::ConfigManager settings;
  settings.ELF.LocalizeHidden = true;
  std::string closed;
  llvm::raw_string_ostream stream(closed);
  if (llvm::Error error =
          executeObjcopyOnBinary(settings, *taken(llvm::object::createBinary({merged, "model.o"})), stream))
    fail(SOL_INTERNAL, "{}", llvm::toString(std::move(error)));
  std::vector<llvm::NewArchiveMember> members;
  members.emplace_back(llvm::MemoryBufferRef(closed, "model.o"));
  return taken(writeArchiveToBuffer(members, llvm::SymtabWritingMode::NormalSymtab, llvm::object::Archive::K_GNU, true,
                                    false))
      ->getBuffer()
      .str();
}

std::string pack(const std::vector<std::string>& words) {
  registerProcessors();
  llvm::LLVMContext context;
  llvm::SMDiagnostic complaint;
  const auto module = llvm::parseAssemblyString(readWhole(Descriptor(dup(STDIN_FILENO))), complaint, context);
  if (!module) fail(SOL_INVALID, "line {}: {}", complaint.getLineNo(), complaint.getMessage().str());
  const Machine machine({module->getTargetTriple().str()});
  machine.adopt(*module);
  std::string object = machine.object(*module);
  if (words.size() == 1) return object;
  if (words.size() == 2) return staticLibrary(sealedFile(object), words[1]);
  llvm::Module nothing("", context);
  machine.adopt(nothing);
  return sharedLibrary(sealedFile(object), sealedFile(machine.object(nothing)), words[1], words[2]);
}

}  // namespace
}  // namespace sol::codegen

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const std::vector<std::string> kinds{"object", "static", "shared"};
  if (words.empty() || words.size() > kinds.size() || words[0] != kinds[words.size() - 1]) {
    std::fputs("sol-pack is a part of sol.deploy and `solctl deploy`\n", stderr);
    return 2;
  }
  if (!sol::writeWhole(sol::Descriptor(dup(STDOUT_FILENO)), sol::codegen::pack(words)))
    sol::failSystem("cannot write the library");
  return 0;
} catch (...) {
  std::fprintf(stderr, "%s\n", sol::currentError().what());
  return 1;
}
