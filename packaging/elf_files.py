"""Edits of a wheel's programs and libraries, so that they need less of the machine that they run on."""

import re
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile
from elftools.elf.hash import ELFHashTable

CXX_LIBRARY = "libstdc++.so.6"
PRIVATE_CXX_LIBRARY = "libstdc++-sol.so.6"
# Each is as long as the name that it replaces, so that nothing moves in the file.
_PRIVATE_VERSIONS = {"GLIBCXX_": "SOL_CXX_", "CXXABI_": "SOLABI_"}
_WEAK, _UNIQUE = 2, 10  # Bindings of a symbol.
# Offsets in ELF64's records: of st_info in a symbol, of vd_hash in a Verdef, and of vna_hash in a Vernaux.
_SYMBOL_INFO, _DEFINITION_HASH, _NEED_HASH = 4, 8, 0


def patchelf(*words: str | Path) -> str:
    return subprocess.check_output(["patchelf", *words], text=True)


def is_native(file: Path) -> bool:
    """Whether it is a program or a shared library for this machine."""
    with file.open("rb") as theirs, Path("/proc/self/exe").open("rb") as ours:
        header, own = theirs.read(20), ours.read(20)
    return header[:4] == own[:4] and header[18:] == own[18:] and header[16] in (2, 3)


def libraries_of(file: Path) -> dict[str, Path]:
    """All that the loader would give it, by their sonames."""
    listing = subprocess.run(["ldd", file], capture_output=True, text=True, check=False).stdout
    return {name: Path(path) for name, path in re.findall(r"(\S+) => (/.*) \(0x", listing)}


def _symbols(elf: Any) -> Iterator[tuple[int, Any]]:
    """Each dynamic symbol, with the position of its st_info in the file."""
    table = elf.get_section_by_name(".dynsym")
    for number, symbol in enumerate(table.iter_symbols()):
        yield table["sh_offset"] + number * table["sh_entsize"] + _SYMBOL_INFO, symbol


def _weaken(contents: bytearray, position: int) -> None:
    contents[position] = _WEAK << 4 | contents[position] & 0xF


def _versions(elf: Any) -> Iterator[tuple[str, int, int]]:
    """Each symbol version that it defines or needs: the name, its offset among the strings, and where its hash lies."""
    if definitions := elf.get_section_by_name(".gnu.version_d"):
        position = definitions["sh_offset"]
        for definition, names in definitions.iter_versions():
            own = next(names)
            yield own.name, own["vda_name"], position + _DEFINITION_HASH
            position += definition["vd_next"]
    if needs := elf.get_section_by_name(".gnu.version_r"):
        position = needs["sh_offset"]
        for library, names in needs.iter_versions():
            place = position + library["vn_aux"]
            for need in names:
                yield need.name, need["vna_name"], place + _NEED_HASH
                place += need["vna_next"]
            position += library["vn_next"]


def use_private_cxx_library(file: Path) -> None:
    """Ties a file to the wheel's own copy of the C++ library, or makes that copy of the library itself.

    SOL needs a newer one than RHEL 8 has, in a process where PyTorch has loaded the system's. The loader binds a symbol
    to any library that has its name and version, so another file name alone would mix the two. With versions of its
    own, the copy serves only SOL, and SOL uses only the copy.
    """
    contents = bytearray(file.read_bytes())
    with file.open("rb") as stream:
        elf: Any = ELFFile(stream)
        strings = elf.get_section_by_name(".dynstr")["sh_offset"]
        for name, offset, hash_position in _versions(elf):
            for public, private in _PRIVATE_VERSIONS.items():
                if name.startswith(public):
                    renamed = name.replace(public, private).encode()
                    contents[strings + offset : strings + offset + len(renamed)] = renamed
                    struct.pack_into("<I", contents, hash_position, ELFHashTable.elf_hash(renamed))
        # A unique symbol, as each of a locale's facets has, is one for the whole process, whatever its version.
        for position, _ in _symbols(elf) if file.name == PRIVATE_CXX_LIBRARY else ():
            if contents[position] >> 4 == _UNIQUE:
                _weaken(contents, position)
    file.write_bytes(contents)
    if file.name == PRIVATE_CXX_LIBRARY:
        patchelf("--set-soname", PRIVATE_CXX_LIBRARY, file)
    else:
        patchelf("--replace-needed", CXX_LIBRARY, PRIVATE_CXX_LIBRARY, file)


def drop_library(file: Path, soname: str, library: Path) -> None:
    """For a library that it never calls in SOL's use. The symbols become weak, so that the loader does without them."""
    with library.open("rb") as stream:
        defined = {symbol.name for _, symbol in _symbols(ELFFile(stream)) if symbol["st_shndx"] != "SHN_UNDEF"}
    contents = bytearray(file.read_bytes())
    with file.open("rb") as stream:
        for position, symbol in _symbols(ELFFile(stream)):
            if symbol["st_shndx"] == "SHN_UNDEF" and symbol.name in defined:
                _weaken(contents, position)
    file.write_bytes(contents)
    patchelf("--remove-needed", soname, file)
