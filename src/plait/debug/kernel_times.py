"""Compiles a graph again with a clock around each kernel."""

import ctypes
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from plait.compiler.cpu import emit_program
from plait.compiler.cpu.kernels.tiling import Kernel
from plait.compiler.cpu.pipeline import Compiled
from plait.compiler.cpu.target import host
from plait.compiler.llvm.expressions import Emitter
from plait.core.graph import Graph
from plait.core.handler import Device, Values
from plait.core.value import Value
from plait.devices.cpu.native import Native

# A builtin runs no bytecode, so no signal is handled, and lost, inside this call.
_clock = ctypes.CFUNCTYPE(ctypes.c_int64)(time.perf_counter_ns)
_START, _TOTAL, _CALLS = range(3)


class KernelTime(NamedTuple):
    number: int
    lines: tuple[str, ...]
    start: int
    """Of its first run. Times are in nanoseconds."""
    total: int
    calls: int


class _Writer(emit_program._Writer):
    def __init__(self, compiled: Compiled, threads: int) -> None:
        super().__init__(compiled.program, host(), threads)
        self.numbers = {kernel: number for number, kernel in enumerate(compiled.kernels)}
        self.module.declarations["times"] = "@times = external global i64"

    def _launch(self, e: Emitter, kernel: Kernel) -> None:
        f = e.f
        start = f.call("i64", "clock_now")
        super()._launch(e, kernel)
        spent = f.sub(f.call("i64", "clock_now"), start)
        first, total, calls = (f.at("@times", 3 * self.numbers[kernel] + n, "i64") for n in (_START, _TOTAL, _CALLS))
        count = f.load("i64", calls)
        f.store("i64", f.select(f.compare("eq", count, 0), start, f.load("i64", first)), first)
        f.store("i64", f.add(f.load("i64", total), spent), total)
        f.store("i64", f.add(count, 1), calls)


class Timed(Native):
    """It is compiled when it is made, and for contiguous inputs, so that no call is charged for that."""

    def __init__(self, graph: Graph, device: Device) -> None:
        super().__init__(device, graph, {})
        build = super().compile()
        self._compiled = compiled = build.passes()
        self._table, self._lock = np.zeros((len(compiled.kernels) + 1, 3), np.int64), threading.RLock()
        compiled.emitted = _Writer(compiled, self.pool.threads).write()
        imports = {"times": self._table.ctypes.data, "clock_now": ctypes.cast(_clock, ctypes.c_void_p).value or 0}
        build.binary = compiled.binary()
        build.library = build.binary.code.link(imports)
        self._variant = self._caller(build)

    def measure(self, inputs: Sequence[Value]) -> tuple[Values, list[KernelTime]]:
        given: list[Any] = [x if x.payload.flags.c_contiguous else self.device.compact(x) for x in inputs]
        with self._lock:
            self._table[...] = 0
            results, rows = self._variant(*given), self._table.tolist()
        times = [
            KernelTime(n, tuple(dict.fromkeys(nest.stage.line for nest in kernel.nests if nest.stage.line)), *rows[n])
            for n, kernel in enumerate(self._compiled.kernels)
            if rows[n][_CALLS]
        ]
        return tuple(map(self.device.from_numpy, results)), times
