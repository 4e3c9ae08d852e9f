#include <lld/Common/Driver.h>
#include <llvm/Support/raw_ostream.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>

#include "plugins/devices/llvm/machine.h"
#include "sdk/descriptor.h"
#include "sdk/error.h"

LLD_HAS_DRIVER(elf)

namespace sol::codegen {
namespace {

// The objects as one archive without an index: a file for each would run out of descriptors.
std::string archiveOf(std::span<const std::string_view> objects) {
  std::string archive = "!<arch>\n";
  for (const std::string_view object : objects) {
    archive += fmt::format("{:16}{:12}{:6}{:6}{:8}{:<10}`\n", "kernel.o/", "0", "0", "0", "644", object.size());
    archive += object;
    if (object.size() % 2 != 0) archive += '\n';
  }
  return archive;
}

}  // namespace

std::string linkImage(std::span<const std::string_view> objects) {
  if (objects.empty()) return {};
  const Descriptor archive = sealedFile(archiveOf(objects));
  const std::string path = fmt::format("/proc/self/fd/{}", archive.get());
  const std::array arguments{"ld.lld", "-shared", "--no-undefined",  "--threads=1", "-z", "noexecstack",
                             "-o",     "-",       "--whole-archive", path.c_str()};
  std::string complaint;
  llvm::raw_string_ostream errors(complaint);

  // lld writes to a folder or to descriptor 1, and a worker needs no folder. So descriptor 1 is a file for a moment.
  const Descriptor image(memfd_create("image", MFD_CLOEXEC));
  const Descriptor standardOutput(dup(STDOUT_FILENO));
  if (!image || !standardOutput || dup2(image.get(), STDOUT_FILENO) < 0) failSystem("cannot take the linker's output");
  const int status = lld::lldMain(arguments, errors, errors, {{lld::Gnu, &lld::elf::link}}).retCode;
  llvm::outs().flush();
  dup2(standardOutput.get(), STDOUT_FILENO);
  std::string bytes = readWhole(image);
  if (status != 0 || bytes.empty()) fail(SOL_INTERNAL, "linking failed: {}", complaint);
  return bytes;
}

}  // namespace sol::codegen
