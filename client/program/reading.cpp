// Programs from a framework's own files, through its plugin's reader.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "client/program/program.h"
#include "support/host/reader.h"
#include "support/os/descriptor.h"

namespace sol::program {

std::shared_ptr<Program> Program::read(const std::string& framework, std::string_view bytes, const char* path,
                                       Lacking lacking) {
  using Memory = std::vector<std::shared_ptr<char>>;
  Memory memory;
  const SolStorage storage{sizeof(SolStorage), &memory, [](void* all, size_t count) -> void* {
                             return static_cast<Memory*>(all)->emplace_back(allocate(count)).get();
                           }};
  const SolReaderPlugin& reader = loadReader(pluginPath(fmt::format("sol_reader_{}.so", framework)));
  const std::string json = callPlugin(reader.read, borrow(bytes), path, &storage);
  return parse(framework, json, memory, lacking);
}

std::shared_ptr<Program> Program::open(const std::string& framework, const std::filesystem::path& path,
                                       Lacking lacking) try {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat about{};
  if (!file || fstat(file.get(), &about) != 0) fail(SOL_INVALID, "{}", std::generic_category().message(errno));
  if (!S_ISREG(about.st_mode)) fail(SOL_INVALID, "it is {}", S_ISDIR(about.st_mode) ? "a folder" : "not a file");
  const size_t size = about.st_size;
  void* const start = mmap(nullptr, size + 1, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (start == MAP_FAILED) failSystem("cannot read it");
  const std::shared_ptr<void> mapping(start, [size](void* memory) { munmap(memory, size + 1); });
  std::shared_ptr<Program> program = read(framework, {static_cast<const char*>(start), size}, path.c_str(), lacking);
  program->name = path.filename();
  return program;
} catch (const Error& error) {
  fail(error.status(), "{}: {}", path.string(), error.what());
}

}  // namespace sol::program
