#include <lld/Common/Driver.h>
#include <llvm/Object/ELF.h>
#include <llvm/Support/raw_ostream.h>
#include <sys/mman.h>
#include <unistd.h>

#include "plugins/devices/llvm/machine.h"
#include "sdk/error.h"
#include "support/os/descriptor.h"

LLD_HAS_DRIVER(elf)

namespace sol::codegen {
namespace {

// They go in as an archive, because a file for each would run out of descriptors.
std::string linkShared(std::span<const std::string_view> objects, std::vector<std::string> words) {
  if (objects.empty()) return {};
  const Descriptor archive = sealedFile(archiveOf(objects));
  words.insert(words.end(),
               {"-shared", "--no-undefined", "--whole-archive", fmt::format("/proc/self/fd/{}", archive.get())});
  return runLinker(words);
}

}  // namespace

std::string archiveOf(std::span<const std::string_view> objects) {
  std::string archive = "!<arch>\n";
  for (size_t number = 0; const std::string_view object : objects) {
    archive += fmt::format("{:16}{:12}{:6}{:6}{:8}{:<10}`\n", fmt::format("k{}.o/", number++), "0", "0", "0", "644",
                           object.size());
    archive += object;
    if (object.size() % 2 != 0) archive += '\n';
  }
  return archive;
}

std::string linkCode(std::string_view object) { return linkShared(std::array{object}, {}); }

std::string linkFlatCode(std::span<const std::string_view> objects) {
  std::string binary = linkShared(objects, {"--no-rosegment"});
  if (binary.empty()) return binary;
  const auto file = llvm::cantFail(llvm::object::ELF64LEFile::create(binary));
  for (const auto& section : llvm::cantFail(file.sections())) {
    const bool elsewhere = (section.sh_flags & llvm::ELF::SHF_ALLOC) != 0 && section.sh_addr != section.sh_offset;
    if (section.sh_type == llvm::ELF::SHT_RELA || (elsewhere && section.sh_type == llvm::ELF::SHT_PROGBITS))
      fail(SOL_INTERNAL, "the kernels need a loader");
  }
  return binary;
}

std::string runLinker(const std::vector<std::string>& words) {
  std::vector<const char*> arguments{"ld.lld", "--threads=1", "-z", "noexecstack", "-o", "-"};
  for (const std::string& word : words) arguments.push_back(word.c_str());
  std::string complaint;
  llvm::raw_string_ostream errors(complaint);

  // lld writes to a folder or to descriptor 1, and a worker needs no folder. So descriptor 1 is a file for a moment.
  const Descriptor binary(memfd_create("kernels", MFD_CLOEXEC));
  const Descriptor standardOutput(dup(STDOUT_FILENO));
  if (!binary || !standardOutput || dup2(binary.get(), STDOUT_FILENO) < 0)
    failSystem("cannot take the linker's output");
  const int status = lld::lldMain(arguments, errors, errors, {{lld::Gnu, &lld::elf::link}}).retCode;
  llvm::outs().flush();
  dup2(standardOutput.get(), STDOUT_FILENO);
  std::string bytes = readWhole(binary);
  if (status != 0 || bytes.empty()) fail(SOL_INTERNAL, "linking failed: {}", complaint);
  return bytes;
}

}  // namespace sol::codegen
