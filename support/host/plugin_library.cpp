#include "support/host/plugin_library.h"

#include <dlfcn.h>

#include <algorithm>

#include "support/host/reader.h"

namespace sol {
namespace {

// The name of the first required entry that is missing. Null if there is none.
const char* firstGap(std::initializer_list<std::pair<const char*, bool>> entries) {
  const auto* gap = std::ranges::find(entries, false, &std::pair<const char*, bool>::second);
  return gap == entries.end() ? nullptr : gap->first;
}

#define SOL_ENTRY(name) {#name, table.name != nullptr}
const char* gapIn(const SolFrameworkPlugin& table) { return firstGap({SOL_ENTRY(parse)}); }
const char* gapIn(const SolReaderPlugin& table) { return firstGap({SOL_ENTRY(read)}); }
const char* gapIn(const SolCompilerPlugin& table) {
  return firstGap({SOL_ENTRY(describe), SOL_ENTRY(compile), SOL_ENTRY(link)});
}
const char* gapIn(const SolRuntimePlugin& table) {
  return firstGap({SOL_ENTRY(open), SOL_ENTRY(close), SOL_ENTRY(allocate), SOL_ENTRY(release), SOL_ENTRY(upload),
                   SOL_ENTRY(download), SOL_ENTRY(load), SOL_ENTRY(unload), SOL_ENTRY(find), SOL_ENTRY(launch),
                   SOL_ENTRY(finish)});
}
#undef SOL_ENTRY

template <class Table>
const Table& loadTable(const std::filesystem::path& path, const char* entry, size_t least = sizeof(Table)) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail(SOL_UNAVAILABLE, "cannot load a plugin: {}", dlerror());
  const auto function = reinterpret_cast<const Table* (*)()>(dlsym(library, entry));
  if (function == nullptr) fail(SOL_INVALID, "the plugin {} lacks the symbol {}", path.string(), entry);
  const Table* table = function();
  if (table == nullptr) fail(SOL_INVALID, "the plugin {} has no table behind {}", path.string(), entry);
  if (table->header.abi_version != SOL_ABI_VERSION || table->header.struct_size < least) {
    fail(SOL_INVALID, "the plugin {} has ABI version {} and a table of {} bytes; this SOL needs version {} and {}",
         path.string(), table->header.abi_version, table->header.struct_size, SOL_ABI_VERSION, least);
  }
  const bool named = table->header.name != nullptr && table->header.version != nullptr;
  if (const char* gap = named ? gapIn(*table) : "name or version")
    fail(SOL_INVALID, "the plugin {} has no {} in its table", path.string(), gap);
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
