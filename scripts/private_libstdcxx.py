"""Gives a bundled libstdc++ a name and symbol versions of its own.

conda-forge's libraries need a newer libstdc++ than manylinux promises, so the wheel brings it. To
the loader and to auditwheel, a need for GLIBCXX_3.4.32 is one that the system's copy might have to
meet. After this no file has such a need, and a preloaded libstdc++ cannot stand in for ours.
"""

import io
import re
from collections.abc import Iterable
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.hash import ELFHashTable

# Each keeps its length, so nothing in a file moves.
RENAMED = {b"libstdc++.so": b"libkiln++.so", b"GLIBCXX_": b"KILNCXX_", b"CXXABI_": b"KILABI_"}
NAME = re.compile(rb"(?<=\0)(%b)([^\0]*)" % b"|".join(map(re.escape, RENAMED)))


def rename_in(files: Iterable[Path]) -> None:
    """`files` are the library and everything that links it."""
    for file in files:
        file.write_bytes(_renamed(file.read_bytes()))
        if file.name.startswith("libstdc++.so"):
            file.rename(file.with_name(file.name.replace("libstdc++", "libkiln++")))


def _renamed(original: bytes) -> bytes:
    elf, image = ELFFile(io.BytesIO(original)), bytearray(original)

    def replace(section_name: str, old: bytes, new: bytes) -> None:
        if (section := elf.get_section_by_name(section_name)) is not None:
            span = slice(section["sh_offset"], section["sh_offset"] + section["sh_size"])
            image[span] = image[span].replace(old, new)

    for start, rest in NAME.findall(elf.get_section_by_name(".dynstr").data()):
        old, new = start + rest, RENAMED[start] + rest
        replace(".dynstr", b"\0%b\0" % old, b"\0%b\0" % new)
        for versions in (".gnu.version_d", ".gnu.version_r"):
            replace(versions, _hash(old), _hash(new))
    return bytes(image)


def _hash(name: bytes) -> bytes:
    return int(ELFHashTable.elf_hash(name)).to_bytes(4, "little")
