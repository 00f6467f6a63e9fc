"""Links x86-64 ELF objects into this process, so that code from the disk cache runs without loading LLVM.

It knows only what our own code needs: text, constants, and relative references to those and to functions elsewhere.
"""

import ctypes
import mmap
import struct
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from plait.base.builtin import python_symbols

_MAGIC, _X86_64 = b"\x7fELF\x02\x01", b"\x3e\x00"
_BITS, _SYMBOLS, _RELOCATIONS = 1, 2, 4  # kinds of section
_WRITTEN, _LOADED = 1, 2  # their flags
_RELATIVE, _CALL = 2, 4  # R_X86_64_PC32 and R_X86_64_PLT32
_ADDRESSES = (9, 41, 42)  # R_X86_64_GOTPCREL and its two forms, which load the address of an import
_FAR_JUMP = b"\xff\x25\x00\x00\x00\x00"  # to the address that follows
_LINE = 64


class Unsupported(Exception):
    """These objects, or this system, need a full linker."""


class Mapped(NamedTuple):
    memory: mmap.mmap
    addresses: dict[str, int]


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Object:
    """Its sections are appended to the image. `places` has each symbol's offset there, or the name of an import."""

    def __init__(self, data: bytes, image: bytearray) -> None:
        if not data.startswith(_MAGIC) or data[18:20] != _X86_64:
            raise Unsupported
        start, size, count = struct.unpack_from("<Q10xHH", data, 40)
        self.data = data
        self.sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", data, start + n * size)) for n in range(count)]
        self.starts: dict[int, int] = {}
        for number, section in enumerate(self.sections):
            if section.flags & _LOADED:
                if section.kind != _BITS or section.flags & _WRITTEN or section.alignment > mmap.PAGESIZE:
                    raise Unsupported
                image += bytes(-len(image) % max(section.alignment, _LINE))
                self.starts[number] = len(image)
                image += self._contents(section)
        (table,) = [section for section in self.sections if section.kind == _SYMBOLS]
        names = self._contents(self.sections[table.link])
        self.places: list[int | str] = []
        self.defined: dict[str, int] = {}
        for at, info, home, value in struct.iter_unpack("<IBxHQ8x", self._contents(table)):
            name = names[at : names.index(0, at)].decode()
            self.places.append(self.starts[home] + value if home in self.starts else name)
            if home in self.starts and info >> 4:  # it is not local
                self.defined[name] = self.starts[home] + value

    def _contents(self, section: _Section) -> bytes:
        return self.data[section.offset : section.offset + section.size]

    def references(self) -> Iterator[tuple[int, int, int | str, int]]:
        """For each: its offset in the image, its kind, what it refers to, and what to add."""
        for section in self.sections:
            if section.kind == _RELOCATIONS and section.info in self.starts:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", self._contents(section)):
                    yield self.starts[section.info] + offset, kind, self.places[symbol], addend


def load(objects: Sequence[bytes], imports: Mapping[str, int]) -> Mapped:
    """The code stays in memory as long as the result does, and is never writable and executable at once."""
    if sys.platform != "linux":
        raise Unsupported
    image = bytearray()
    parsed = [_Object(data, image) for data in objects]
    defined = {name: place for each in parsed for name, place in each.defined.items()}
    known = dict(defined)
    for each in parsed:
        for offset, kind, place, addend in each.references():
            is_import = isinstance(place, str) and place not in defined
            if kind in _ADDRESSES and is_import:
                kind, addend = _CALL, addend + len(_FAR_JUMP)
            if kind == _CALL and isinstance(place, str) and place not in known:  # it may be over 2 GiB away
                image += bytes(-len(image) % 16)
                known[place] = len(image)
                image += _FAR_JUMP + struct.pack("<Q", imports.get(place) or _in_process(place))
            if kind not in (_RELATIVE, _CALL) or (kind != _CALL and is_import):
                raise Unsupported
            struct.pack_into("<i", image, offset, (known[place] if isinstance(place, str) else place) + addend - offset)
    memory = mmap.mmap(-1, len(image), mmap.MAP_PRIVATE)
    memory.write(image)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    if _protect()(start, len(image), mmap.PROT_READ | mmap.PROT_EXEC):
        raise Unsupported
    return Mapped(memory, {name: start + place for name, place in defined.items()})


def _in_process(name: str) -> int:
    try:
        return python_symbols(name)[name]
    except AttributeError:
        raise Unsupported from None


@cache
def _protect() -> Callable[[int, int, int], int]:
    return ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(_in_process("mprotect"))
