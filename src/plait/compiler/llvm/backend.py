"""All that calls LLVM. Importing this loads it, which a process that finds its code on disk never does."""

import ctypes
import itertools
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, cast

import llvmlite.binding as llvm

from plait.base.forking import hold_during_fork
from plait.compiler.llvm.jit import Job

_LIBRARIES_FOR_A_LINKER = 64
_MODULES_FOR_A_BUILDER = 256
_TEXT_FOR_A_THREAD = 20_000  # some 20 ms of work

_lock = threading.RLock()
_names = itertools.count()
_idle: dict[tuple[str, str, str, int], list["_Machine"]] = defaultdict(list)

hold_during_fork(lambda: _lock)
with suppress(AttributeError):  # llvmlite's own lock, which is no part of its interface
    _llvm_lock = llvm.ffi.lib._lock._lock
    hold_during_fork(lambda: _llvm_lock)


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
    helpers = [threading.Thread(target=work, name="plait-compiler") for _ in range(count - 1)]
    with _lock:
        try:
            with suppress(RuntimeError):  # no more threads can be started
                for thread in helpers:
                    thread.start()
            work()
        finally:
            waiting.clear()  # so that Ctrl-C need not wait for the rest
            for thread in helpers:
                if thread.is_alive():
                    thread.join()
    for result in results.values():
        if isinstance(result, Exception):
            raise result
    return [cast(bytes, results[job]) for job in jobs]


def _generate(job: Job) -> bytes:
    idle = _idle[job.triple, job.cpu, job.features, job.effort]
    try:
        machine = idle.pop()
    except IndexError:
        machine = _Machine(job)
    code = machine.translate(job)
    idle.append(machine)
    return code


class _Machine:
    """LLVM's code generator for jobs like this one. It serves one thread at a time."""

    def __init__(self, job: Job) -> None:
        if job.triple == llvm.get_process_triple():
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
        else:
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        self._machine = llvm.Target.from_triple(job.triple).create_target_machine(
            job.cpu, job.features, opt=int(job.effort), reloc="pic", codemodel="small", jit=True
        )
        self._count = itertools.count()

    def translate(self, job: Job) -> bytes:
        """The IR is already scheduled, so only stack slots need a pass of their own."""
        if next(self._count) % _MODULES_FOR_A_BUILDER == 0:  # each use slows a builder, and each new one leaks
            self._builder = llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options(speed_level=1))
        with llvm.create_context() as context, llvm.parse_assembly(job.ir, context) as module:
            module.triple, module.data_layout = job.triple, str(self._machine.target_data)
            module.verify()
            with llvm.create_new_module_pass_manager() as passes:
                passes.add_sroa_pass()
                passes.add_simplify_cfg_pass()
                passes.run(module, self._builder)
            return self._machine.emit_assembly(module).encode() if job.is_assembly else self._emit_object(module)

    def _emit_object(self, module: Any) -> bytes:
        """Without llvmlite's one lock, where it lets us. LLVM needs none for a context and a machine of one's own."""
        try:
            emit, start, size, dispose = _emitting_functions()
        except AttributeError:
            return self._machine.emit_object(module)
        with llvm.ffi.OutputString() as error:
            if not (buffer := emit(self._machine, module, 1, error)):
                raise RuntimeError(str(error))
        try:
            return ctypes.string_at(start(buffer), size(buffer))
        finally:
            dispose(buffer)


def _emitting_functions() -> tuple[Any, Any, Any, Any]:
    """They are private to llvmlite, so a later release may lack them."""
    lib = llvm.ffi.lib
    unlocked = lib.LLVMPY_TargetMachineEmitToMemory._cfn
    return unlocked, lib.LLVMPY_GetBufferStart, lib.LLVMPY_GetBufferSize, lib.LLVMPY_DisposeMemoryBuffer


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
