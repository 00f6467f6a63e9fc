"""All that calls LLVM. Importing this loads it, which a process that finds its code on disk never does."""

import ctypes
import itertools
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache
from typing import Any, cast

import llvmlite.binding as llvm

from plait.base.forking import hold_during_fork
from plait.compiler.llvm.jit import Job

_LIBRARIES_FOR_A_LINKER = 64
_TEXT_FOR_A_THREAD = 20_000  # some 20 ms of work

_lock = threading.RLock()
_names = itertools.count()
_idle: dict[tuple[str, str, str, int], list[tuple[Any, Any]]] = defaultdict(list)
"""Machines and their pass builders. Each serves one thread at a time."""

hold_during_fork(lambda: _lock)
hold_during_fork(lambda: llvm.ffi.lib._lock._lock)


def host() -> tuple[str, str, str]:
    """This process's triple, processor and features."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems do not list them, and the name implies them
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def generate(jobs: Sequence[Job], threads: int) -> list[bytes]:
    """The caller works too, and the other threads last only for this call."""
    waiting = deque(sorted(jobs, key=lambda job: -job.cost))
    results: dict[Job, bytes | Exception] = {}

    def work() -> None:
        with suppress(IndexError):
            while job := waiting.popleft():
                try:
                    results[job] = _generate(job)
                except Exception as error:
                    results[job] = error

    count = min(threads, len(jobs), sum(job.cost for job in jobs) // _TEXT_FOR_A_THREAD)
    with _lock, ExitStack() as helpers:
        for _ in range(count - 1):
            with suppress(RuntimeError):  # no more threads can be started
                (thread := threading.Thread(target=work, name="plait-compiler")).start()
                helpers.callback(thread.join)
        helpers.callback(waiting.clear)  # so that Ctrl-C need not wait for the rest
        work()
    for result in results.values():
        if isinstance(result, Exception):
            raise result
    return [cast(bytes, results[job]) for job in jobs]


def _generate(job: Job) -> bytes:
    """The IR is already scheduled, so only stack slots need a pass of their own."""
    idle = _idle[job.triple, job.cpu, job.features, job.effort]
    try:
        machine, builder = idle.pop()
    except IndexError:
        machine, builder = _new_machine(job)
    with llvm.create_context() as context, llvm.parse_assembly(job.ir, context) as module:
        module.triple, module.data_layout = job.triple, str(machine.target_data)
        module.verify()
        with llvm.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, builder)
        code = _emit(machine, module, job.is_assembly)
    idle.append((machine, builder))
    return code


def _new_machine(job: Job) -> tuple[Any, Any]:
    if job.triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    target, effort = llvm.Target.from_triple(job.triple), int(job.effort)
    machine = target.create_target_machine(job.cpu, job.features, opt=effort, reloc="pic", codemodel="small", jit=True)
    return machine, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))


def _emit(machine: Any, module: Any, is_assembly: bool) -> bytes:
    """`machine.emit_object`, without llvmlite's one lock. LLVM needs none for a context and a machine of one's own."""
    lib = llvm.ffi.lib
    emit = getattr(locked := lib.LLVMPY_TargetMachineEmitToMemory, "_cfn", locked)
    with llvm.ffi.OutputString() as error:
        if not (buffer := emit(machine, module, int(not is_assembly), error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(lib.LLVMPY_GetBufferStart(buffer), lib.LLVMPY_GetBufferSize(buffer))
    finally:
        lib.LLVMPY_DisposeMemoryBuffer(buffer)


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
