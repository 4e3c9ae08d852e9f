#include "runtime/host/code_object.h"

#include <elf.h>

#include "runtime/executor/failure.h"
#include "runtime/host/processor.h"

#ifdef __x86_64__
enum { MACHINE = EM_X86_64 };
#else
enum { MACHINE = EM_AARCH64 };
#endif

typedef struct Symbols {
  const Elf64_Sym* begin;
  const Elf64_Sym* end;
  const char* names;
} Symbols;

static Symbols symbols_of(SolBytes object) {
  const Elf64_Ehdr* header = (const Elf64_Ehdr*)object.data;
  for (int i = 0; object.size > 0 && i < header->e_shnum; ++i) {
    const Elf64_Shdr* sections = (const Elf64_Shdr*)(object.data + header->e_shoff);
    if (sections[i].sh_type != SHT_DYNSYM) continue;
    const Elf64_Sym* first = (const Elf64_Sym*)(object.data + sections[i].sh_offset);
    return (Symbols){first, (const Elf64_Sym*)((const char*)first + sections[i].sh_size),
                     object.data + sections[sections[i].sh_link].sh_offset};
  }
  return (Symbols){NULL, NULL, NULL};
}

SolStatus sol_code_check(SolBytes object, const SolSink* error) {
  if (object.size == 0) return SOL_OK;
  const Elf64_Ehdr* header = (const Elf64_Ehdr*)object.data;
  if (object.size < sizeof *header || memcmp(header->e_ident, ELFMAG, SELFMAG) != 0 ||
      header->e_shoff + header->e_shnum * sizeof(Elf64_Shdr) > object.size)
    return sol_fail(error, SOL_UNAVAILABLE, "cannot load the kernels: the code object is damaged");
  if (header->e_machine != MACHINE)
    return sol_fail(error, SOL_UNSUPPORTED, "the kernels are for another processor than this %s one",
                    sol_processor_family());
  const Symbols symbols = symbols_of(object);
  const size_t skipped = strlen(SOL_NEEDS_PREFIX);
  for (const Elf64_Sym* symbol = symbols.begin; symbol != symbols.end; ++symbol) {
    const char* name = symbols.names + symbol->st_name;
    if (strncmp(name, SOL_NEEDS_PREFIX, skipped) != 0 || sol_processor_has(name + skipped)) continue;
    const char* own = sol_processor_architecture();
    return sol_fail(error, SOL_UNSUPPORTED, "the kernels need %s, which this processor lacks; it is %s:%s",
                    name + skipped, sol_processor_family(), own ? own : "none");
  }
  return SOL_OK;
}

size_t sol_code_find(SolBytes object, const char* name, const char* suffix) {
  const Symbols symbols = symbols_of(object);
  const size_t length = strlen(name);
  for (const Elf64_Sym* symbol = symbols.begin; symbol != symbols.end; ++symbol) {
    const char* own = symbols.names + symbol->st_name;
    if (strncmp(own, name, length) == 0 && strcmp(own + length, suffix) == 0) return symbol->st_value;
  }
  return 0;
}
