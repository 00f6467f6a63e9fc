"""The passes from a graph to native code, in order."""

import dataclasses
from collections.abc import Callable, Mapping

from plait.base.cache import cached_property
from plait.base.dims import Shape
from plait.compiler.complex import packed_strides, split_complex
from plait.compiler.cpu import emit_program, launcher, pool
from plait.compiler.cpu.fuse import fuse
from plait.compiler.cpu.nests import PARALLEL_CYCLES
from plait.compiler.cpu.schedule import schedule
from plait.compiler.cpu.target import host
from plait.compiler.cpu.tiling import Kernel
from plait.compiler.llvm.jit import Library
from plait.compiler.lower import lower
from plait.compiler.program import Loop, all_steps
from plait.compiler.simplify import simplify
from plait.core.graph import Graph


class Compiled:
    """A graph at each stage of compilation. Machine code is made when `launch` is first read."""

    def __init__(
        self, graph: Graph, threads: pool.Pool, reusable: Mapping[int, int] = {}, strides: Mapping[int, Shape] = {}
    ) -> None:
        self.graph, self._target, self._pool, self._is_strided = simplify(graph), host(), threads, bool(strides)
        if (real := split_complex(self.graph)) is not self.graph:
            self.graph, strides = simplify(real), packed_strides(graph, strides)
        lowered = lower(self.graph, reusable, strides, inlines=True)
        steps = fuse(schedule(lowered.steps, self._target), set(lowered.outputs), self._target, threads.threads)
        self.program = dataclasses.replace(lowered, steps=steps)
        self.program.verify()
        self.kernels = [step for step in all_steps(steps) if isinstance(step, Kernel)]
        self.emitted = emit_program.emit(self.program, self._target, threads.threads)

    @property
    def code(self) -> str:
        return self._target.source(self.emitted.module)

    @cached_property
    def library(self) -> Library:
        imports = self.emitted.imports | pool.routines() | launcher.routines()
        return self._target.link(self.emitted.module, ["entry"], imports)

    @cached_property
    def launch(self) -> Callable[..., bool]:
        """It may be called only while `library` is alive."""
        program = self.program
        if any(kernel.chunks != 1 for kernel in self.kernels):
            self._pool.start()
        is_open_ended = bool(program.symbols) or any(isinstance(step, Loop) for step in all_steps(program.steps))
        is_long = is_open_ended or emit_program.cycles_of(program.steps) > PARALLEL_CYCLES
        checked = 0 if self._is_strided else len(program.inputs)
        return launcher.launcher(self.library.addresses["entry"], self._pool.address, checked, is_long)
