"""The passes from a graph to native code, in order."""

import dataclasses
from collections.abc import Mapping

from plait.base.cache import cached_property
from plait.base.dims import Shape
from plait.compiler.complex import packed_strides, split_complex
from plait.compiler.cpu import emit_program, launcher, pool
from plait.compiler.cpu.binary import Binary, Size, label
from plait.compiler.cpu.kernels.bands import find_bands
from plait.compiler.cpu.kernels.fuse import fuse
from plait.compiler.cpu.kernels.slices import slice_batches
from plait.compiler.cpu.kernels.tiling import Kernel
from plait.compiler.cpu.nests import PARALLEL_CYCLES
from plait.compiler.cpu.schedule import schedule
from plait.compiler.cpu.target import host
from plait.compiler.expand import expand_calls
from plait.compiler.lower import lower
from plait.compiler.program import Loop, Program, all_steps
from plait.compiler.scans import lighten_scans
from plait.compiler.simplify import simplify
from plait.core.graph import Graph


class Compiled:
    """A graph at each stage of compilation. Those after lowering are made when they are first read."""

    def __init__(
        self, graph: Graph, threads: int, reusable: Mapping[int, int] = {}, strides: Mapping[int, Shape] = {}
    ) -> None:
        self.graph, self._target, self._threads = simplify(lighten_scans(graph)), host(), threads
        if (real := split_complex(expand_calls(self.graph))) is not self.graph:
            self.graph, strides = simplify(real), packed_strides(graph, strides)
        self.lowered = lower(self.graph, reusable, strides, inlines=True)

    @cached_property
    def program(self) -> Program:
        lowered, kept = self.lowered, set(self.lowered.outputs)
        steps = schedule(slice_batches(lowered.steps, kept, self._target), self._target)
        steps = fuse(find_bands(steps, kept), kept, self._target, self._threads)
        program = dataclasses.replace(lowered, steps=steps)
        program.verify()
        assert program.host_steps == lowered.host_steps, "cached code finds them again by lowering alone"
        return program

    @cached_property
    def kernels(self) -> list[Kernel]:
        return [step for step in all_steps(self.program.steps) if isinstance(step, Kernel)]

    @cached_property
    def emitted(self) -> emit_program.Emitted:
        return emit_program.emit(self.program, self._target, self._threads)

    @property
    def code(self) -> str:
        return self._target.source(self.emitted.module)

    def binary(self) -> Binary:
        program, emitted = self.program, self.emitted
        imports = emitted.imports | pool.routines() | launcher.routines()
        is_open_ended = bool(program.symbols) or any(isinstance(step, Loop) for step in all_steps(program.steps))
        positions = {buffer: n for n, buffer in enumerate(program.inputs)}
        return Binary(
            self._target.unit(emitted.module, ["entry"], imports, emitted.hasty).code(self._threads),
            tuple(map(label, program.symbols)),
            size if isinstance(size := emitted.arena_bytes, int) else Size.of(size),
            tuple(positions[buffer.overwrites] if buffer.overwrites else None for buffer in program.outputs),
            is_parallel=any(kernel.chunks != 1 for kernel in self.kernels),
            is_long=is_open_ended or emit_program.cycles_of(program.steps) > PARALLEL_CYCLES,
        )
