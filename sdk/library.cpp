#include "sdk/library.h"

#include <dlfcn.h>

#include "sdk/reader.h"

namespace sol {
namespace {

template <class Table>
const Table& loadTable(const std::filesystem::path& path, const char* entry, size_t least = sizeof(Table)) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail(SOL_UNAVAILABLE, "cannot load a plugin: {}", dlerror());
  const auto function = reinterpret_cast<const Table* (*)()>(dlsym(library, entry));
  const Table* table = function == nullptr ? nullptr : function();
  if (table == nullptr) fail(SOL_INVALID, "the plugin {} has no table behind {}", path.string(), entry);
  if (table->header.abi_version != SOL_ABI_VERSION || table->header.struct_size < least) {
    fail(SOL_INVALID, "the plugin {} has ABI version {} and a table of {} bytes; this SOL needs version {} and {}",
         path.string(), table->header.abi_version, table->header.struct_size, SOL_ABI_VERSION, least);
  }
  return *table;
}

}  // namespace

const SolFrameworkPlugin& loadFramework(const std::filesystem::path& path) {
  return loadTable<SolFrameworkPlugin>(path, "sol_framework_plugin");
}

const SolReaderPlugin& loadReader(const std::filesystem::path& path) {
  return loadTable<SolReaderPlugin>(path, "sol_reader_plugin");
}

const SolCompilerPlugin& loadCompiler(const std::filesystem::path& path) {
  return loadTable<SolCompilerPlugin>(path, "sol_compiler_plugin");
}

const SolRuntimePlugin& loadRuntime(const std::filesystem::path& path) {
  return loadTable<SolRuntimePlugin>(path, "sol_runtime_plugin", offsetof(SolRuntimePlugin, measure));
}

}  // namespace sol
