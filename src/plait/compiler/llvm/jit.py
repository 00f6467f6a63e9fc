"""Turns IR into machine code and links it into this process. LLVM is loaded only for what the disk cache lacks."""

import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import llvmlite
from msgspec import Struct

from plait.base.builtin import keep_forever
from plait.base.cache import cached_property
from plait.compiler.llvm import disk_cache, elf

loaded: "weakref.WeakSet[Library]" = weakref.WeakSet()


def translate(ir: str, triple: str, cpu: str, features: str = "", assembly: bool = False) -> bytes:
    """An object file, or assembly text."""

    def make() -> bytes:
        from plait.compiler.llvm import backend

        return backend.generate(ir, triple, cpu, features, assembly)

    return disk_cache.cached("\n".join([llvmlite.__version__, triple, cpu, features, str(assembly), ir]), make)


class Code(Struct, frozen=True, array_like=True):
    """Machine code that any process can link. It may call what the `shared` code exports, and Python's C API."""

    objects: tuple[bytes, ...]
    exports: tuple[str, ...]
    shared: tuple["Code", ...]

    def link(self, imports: Mapping[str, int] = {}) -> "Library":
        routines = {name: address for code in self.shared for name, address in _linked_once(code).items()}
        return Library(self.objects, self.exports, {**routines, **imports})


class Unit:
    """IR that is translated when its code is first needed. `imports` has the unit of each routine that it calls."""

    def __init__(
        self, ir: str, machine: tuple[str, str, str], exports: Sequence[str], imports: "Mapping[str, Unit]"
    ) -> None:
        self._ir, self._machine, self._exports = ir, machine, tuple(exports)
        self._shared = list(dict.fromkeys(imports.values()))

    @cached_property
    def code(self) -> Code:
        return Code((translate(self._ir, *self._machine),), self._exports, tuple(unit.code for unit in self._shared))

    def address(self, name: str) -> int:
        """Of a routine that programs share."""
        return _linked_once(self.code)[name]


@cache
def _linked_once(code: Code) -> dict[str, int]:
    return code.link().keep_forever().addresses


class Library:
    """Linked code, which stays in memory as long as this object does."""

    def __init__(self, objects: Sequence[bytes], exports: Sequence[str], imports: Mapping[str, int]) -> None:
        try:
            self._linked: Any = elf.load(objects, imports)
        except elf.Unsupported:
            from plait.compiler.llvm import backend

            self._linked = backend.Linked(objects, exports, imports)
        self.addresses = {name: self._linked.addresses[name] for name in exports}
        self.size, self.is_shared = sum(map(len, objects)), False
        loaded.add(self)

    def keep_forever(self) -> "Library":
        keep_forever(self)  # pool threads may still be in its code while the interpreter exits
        self.is_shared = True
        return self
