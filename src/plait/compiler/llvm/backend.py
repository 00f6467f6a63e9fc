"""All that calls LLVM. Importing this loads it, which a process that finds its code on disk never does."""

import itertools
import threading
import weakref
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import llvmlite.binding as llvm

from plait.base.forking import hold_during_fork

_LIBRARIES_FOR_A_LINKER = 64

_lock = threading.RLock()
_names = itertools.count()

hold_during_fork(lambda: _lock)
hold_during_fork(lambda: llvm.ffi.lib._lock._lock)


def host() -> tuple[str, str, str]:
    """This process's triple, processor and features."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems do not list them, and the name implies them
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


@cache
def _machine(triple: str, cpu: str, features: str) -> Any:
    if triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small", jit=True)


def generate(ir: str, triple: str, cpu: str, features: str, assembly: bool) -> bytes:
    """The IR is already scheduled, so only stack slots need a pass of their own."""
    with _lock, llvm.create_context() as context, llvm.parse_assembly(ir, context) as module:
        target = _machine(triple, cpu, features)
        module.triple, module.data_layout = triple, str(target.target_data)
        module.verify()
        with llvm.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, _pass_builder(target))
        return target.emit_assembly(module).encode() if assembly else target.emit_object(module)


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


class Linked:
    """Objects linked by LLVM, on any platform. They stay in memory as long as this does."""

    def __init__(self, objects: Sequence[bytes], exports: Sequence[str], imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        with _lock:
            number = next(_names)
            linker = _linker(number // _LIBRARIES_FOR_A_LINKER)
            self._tracker = builder.link(linker, f"plait{number}")
        self._linker = linker
        weakref.finalize(self, _unload, self._tracker, linker).atexit = False
        self.addresses: dict[str, int] = {name: self._tracker[name] for name in exports}
