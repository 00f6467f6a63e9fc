"""The passes from a graph of static shapes to PTX, in order."""

import dataclasses
from collections.abc import Mapping

from plait.base import dims, dtypes
from plait.base.cache import cached_property
from plait.base.errors import InvalidArgument
from plait.compiler import memory
from plait.compiler.complex import split_complex
from plait.compiler.gpu import ptx
from plait.compiler.gpu.emit import emit
from plait.compiler.gpu.fuse import fuse
from plait.compiler.gpu.kernels import Kernel
from plait.compiler.gpu.products import Product
from plait.compiler.gpu.rewrites import rewrite
from plait.compiler.gpu.schedule import Scheduler, Verdict
from plait.compiler.llvm.builder import Module
from plait.compiler.lower import lower
from plait.compiler.program import Buffer, Program, Step, all_steps
from plait.compiler.scans import lighten_scans
from plait.compiler.simplify import simplify
from plait.core.graph import Graph

TARGETS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90")
"""The driver compiles the last one's PTX for any later GPU."""

ALIGNMENT = 256
_SMALL_BYTES = 1 << 18


class Compiled:
    """A graph at each stage of compilation."""

    def __init__(self, graph: Graph, reusable: Mapping[int, int], target: str) -> None:
        if target not in TARGETS:
            raise InvalidArgument(f"there is no target {target!r}; the GPU targets are {', '.join(TARGETS)}")
        self.graph, self.target = simplify(lighten_scans(graph)), target
        if (real := split_complex(self.graph)) is not self.graph:
            self.graph = simplify(real)
        self.program = self._schedule(reusable)
        if not _overwrites_at_once(self.program):
            self.program = self._schedule({})
        self.program.verify()
        self.kernels = [step for step in all_steps(self.program.steps) if isinstance(step, Kernel | Product)]

    def _schedule(self, reusable: Mapping[int, int]) -> Program:
        lowered, self.mailbox = lower(rewrite(self.graph), reusable), Buffer("mailbox", 0, dtypes.int64)
        scheduler = Scheduler(self.mailbox)
        steps = fuse(scheduler.run(lowered.steps), set(lowered.outputs), scheduler.failed)
        return dataclasses.replace(lowered, steps=steps)

    @cached_property
    def arena(self) -> memory.Arena:
        """Steps that share memory cannot run side by side, so small buffers share none."""
        program = self.program
        alive = memory.lifetimes(program.steps, {*program.inputs, *program.outputs, self.mailbox})
        end = max((last for _, last in alive.values()), default=0)
        alive = {b: (0, end) if dims.estimate(b.nbytes) <= _SMALL_BYTES else span for b, span in alive.items()}
        return memory.plan(alive, {b: dims.ceil_divide(b.nbytes, ALIGNMENT) * ALIGNMENT for b in alive})

    @cached_property
    def emitted(self) -> tuple[Module, dict[Kernel, str]]:
        """The module, and each kernel's name in it. Kernels that differ only in their buffers share one."""
        module, names = Module(), {}
        known: dict[str, str] = {}
        for kernel in self.kernels:
            if isinstance(kernel, Kernel):
                function = emit(module, kernel)
                fresh = f"kernel{len(known)}"
                names[kernel] = known.setdefault(function.text(), fresh)
                function.header = function.header.replace("@kernel(", f"@{fresh}(")
                if names[kernel] != fresh:
                    module.functions.remove(function)
        return module, names

    @cached_property
    def source(self) -> str:
        """The LLVM IR."""
        return self.emitted[0].text("")

    @cached_property
    def code(self) -> str:
        return ptx.translate(self.source, self.target)


def _overwrites_at_once(program: Program) -> bool:
    """Whether the inputs change in the last launch, so that an interrupt finds all of them changed or none."""
    results = {buffer for buffer in program.outputs if buffer.overwrites}
    begun = False
    for step in program.steps:
        begun = begun or not results.isdisjoint(step.writes)
        if begun and not is_launch(step):
            return False
    return True


def is_launch(step: Step) -> bool:
    """Whether the host can queue it without waiting for the GPU."""
    return isinstance(step, Kernel | Product | Verdict)
