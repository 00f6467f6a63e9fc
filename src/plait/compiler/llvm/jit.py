"""Turns IR into machine code and links it into this process."""

import itertools
import threading
import weakref
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from plait.base.forking import hold_during_fork
from plait.compiler.llvm import disk_cache

_LIBRARIES_FOR_A_LINKER = 64

_lock = threading.RLock()
_names = itertools.count()
loaded: "weakref.WeakSet[Library]" = weakref.WeakSet()

hold_during_fork(lambda: _lock)
hold_during_fork(lambda: llvm.ffi.lib._lock._lock)


@cache
def machine(triple: str, cpu: str, features: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small", jit=True)


def translate(ir: str, triple: str, cpu: str, features: str = "", assembly: bool = False) -> bytes:
    """An object file, or assembly text. The IR is already scheduled, so only stack slots need a pass of their own."""

    def make() -> bytes:
        with _lock, llvm.create_context() as context, llvm.parse_assembly(ir, context) as module:
            target = machine(triple, cpu, features)
            module.triple, module.data_layout = triple, str(target.target_data)
            module.verify()
            with llvm.create_new_module_pass_manager() as passes:
                passes.add_sroa_pass()
                passes.add_simplify_cfg_pass()
                passes.run(module, _pass_builder(target))
            return target.emit_assembly(module).encode() if assembly else target.emit_object(module)

    return disk_cache.cached("\n".join([llvmlite.__version__, triple, cpu, features, str(assembly), ir]), make)


@cache
def _pass_builder(target: Any) -> Any:
    return llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=1))


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """A linker keeps some memory for each library that it has ever linked, so each serves only a few."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


def _unload(tracker: Any, linker: Any) -> None:
    """The linker is passed so that it outlives the tracker."""
    tracker.close()


class Library:
    """Linked code, which stays in memory as long as this object does."""

    def __init__(self, code: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        with _lock:
            number = next(_names)
            self._linker = _linker(number // _LIBRARIES_FOR_A_LINKER)
            self._tracker = builder.link(self._linker, f"plait{number}")
        weakref.finalize(self, _unload, self._tracker, self._linker).atexit = False
        self.addresses: dict[str, int] = {name: self._tracker[name] for name in exports}
        self.size, self.is_shared = len(code), False
        loaded.add(self)

    def keep_forever(self) -> "Library":
        self._tracker.detach()
        self._linker._owned = True  # never freed: pool threads may still be in its code while the interpreter exits
        self.is_shared = True
        return self
