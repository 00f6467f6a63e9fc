"""Turns IR into machine code and links it into this process. LLVM is loaded only for what the disk cache lacks."""

import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import llvmlite
from msgspec import Struct

from plait.base.builtin import keep_forever
from plait.compiler.llvm import disk_cache, elf
from plait.compiler.llvm.pieces import Effort

loaded: "weakref.WeakSet[Library]" = weakref.WeakSet()


class Job(NamedTuple):
    triple: str
    cpu: str
    features: str
    ir: str
    effort: Effort = Effort.FULL
    is_assembly: bool = False

    @property
    def cost(self) -> int:
        return len(self.ir) // (5 if self.effort is Effort.HASTY else 1)

    @property
    def key(self) -> str:
        return "\n".join(map(str, (llvmlite.__version__, *self)))


def translate(ir: str, triple: str, cpu: str, features: str = "", assembly: bool = False) -> bytes:
    """An object file, or assembly text."""
    job = Job(triple, cpu, features, ir, is_assembly=assembly)
    return _translate_all([job], 1)[job]


def _translate_all(jobs: Sequence[Job], threads: int) -> dict[Job, bytes]:
    found = {job: code for job in jobs if (code := disk_cache.read(job.key)) is not None}
    if missing := [job for job in jobs if job not in found]:
        from plait.compiler.llvm import backend

        for job, code in zip(missing, backend.generate(missing, threads), strict=True):
            disk_cache.write(job.key, code)
            found[job] = code
    return found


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

    def __init__(self, jobs: Sequence[Job], exports: Sequence[str], imports: "Mapping[str, Unit]") -> None:
        self._jobs, self._exports, self._shared = jobs, tuple(exports), list(dict.fromkeys(imports.values()))
        self._code: Code | None = None

    def code(self, threads: int = 1) -> Code:
        return self._code or self._assemble(_translate_all(list(dict.fromkeys(self._needed())), threads))

    def _needed(self) -> list[Job]:
        return [] if self._code else [*self._jobs, *[job for unit in self._shared for job in unit._needed()]]

    def _assemble(self, objects: Mapping[Job, bytes]) -> Code:
        if self._code is None:
            shared = tuple(unit._assemble(objects) for unit in self._shared)
            self._code = Code(tuple(objects[job] for job in self._jobs), self._exports, shared)
        return self._code

    def address(self, name: str) -> int:
        """Of a routine that programs share."""
        return _linked_once(self.code())[name]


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
